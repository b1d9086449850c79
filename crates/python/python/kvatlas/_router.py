"""Scoring and routing in process."""

import asyncio
import datetime
import os
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from typing import Any, Self, TypeVar, Unpack

from . import _native
from ._native import Route, Score
from ._query import Demand, Prompt, TokenIds, query

T = TypeVar("T")


class Router:
    """Follows the workers' caches on threads of its own. It may be shared between threads and event loops.

    A worker is its URL, or a dictionary with its `name` and its fields. The `settings` have the keys of the
    configuration file. This returns once the workers have answered or failed to, or after `start_timeout` seconds.
    """

    def __init__(
        self, workers: Iterable[str | Mapping[str, Any]] = (), *, start_timeout: float = 5, **settings: Any
    ) -> None:
        given = [workers] if isinstance(workers, str) else list(workers)
        addresses = [it for it in given if isinstance(it, str)]
        tables = [it for it in given if not isinstance(it, str)]
        self._native = _native.Router(_plain({"worker": addresses, "workers": tables, **settings}))
        self._native.settle(start_timeout)

    def score(self, model: str, token_ids: TokenIds | None = None, **prompt: Unpack[Prompt]) -> list[Score]:
        """The workers that have some of the prompt, the best first."""
        return self._native.score(query(model, token_ids, prompt, Prompt.__annotations__))

    def route(self, model: str, token_ids: TokenIds | None = None, **demand: Unpack[Demand]) -> Route:
        """Chooses a worker. Use the result in a `with` block that lasts as long as the request."""
        return self._native.route(query(model, token_ids, demand, Demand.__annotations__))

    async def score_async(self, model: str, token_ids: TokenIds | None = None, **prompt: Unpack[Prompt]) -> list[Score]:
        return await _result(self._native.start_score, query(model, token_ids, prompt, Prompt.__annotations__))

    def route_async(self, model: str, token_ids: TokenIds | None = None, **demand: Unpack[Demand]) -> "PendingRoute":
        """For `async with` or `await`. A request that is cancelled gives up its place in the queue."""
        return PendingRoute(_result(self._native.start_route, query(model, token_ids, demand, Demand.__annotations__)))

    def register(self, name: str, **fields: Any) -> None:
        """Adds or replaces a worker, without waiting for it."""
        self._native.register(name, _plain(fields))

    def remove(self, name: str) -> bool:
        """Returns whether there was such a worker."""
        return self._native.remove(name)

    def wait_for_workers(self, timeout: float = 5) -> bool:
        """Returns whether all have answered and caught up, or have failed to answer, within so many seconds."""
        return self._native.settle(timeout)

    def workers(self) -> list[dict[str, Any]]:
        """The rows of `GET /v1/workers`."""
        return self._native.workers()

    def findings(self) -> list[dict[str, Any]]:
        """What is wrong now, the worst first, as the status page would show it."""
        return self._native.findings()

    def close(self) -> None:
        """Stops following the workers, and finishes any capture and snapshot."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class PendingRoute(Coroutine[Any, Any, Route]):
    """A coroutine that can also be used in `async with`."""

    def __init__(self, routing: Coroutine[Any, Any, Route]) -> None:
        self._routing = routing

    def __await__(self) -> Generator[Any, None, Route]:
        return self._routing.__await__()

    def send(self, value: Any, /) -> Any:
        return self._routing.send(value)

    def throw(self, *error: Any) -> Any:
        return self._routing.throw(*error)

    def close(self) -> None:
        self._routing.close()

    async def __aenter__(self) -> Route:
        self._route = await self
        return self._route

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._route.release(failed=kind is not None)


def _plain(value: Any) -> Any:
    """As a configuration file would have it."""
    match value:
        case datetime.timedelta():
            return value.total_seconds()
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {key: _plain(item) for key, item in value.items() if item is not None}
        case list() | tuple():
            return [_plain(item) for item in value]
    return value


async def _result(
    start: Callable[[_native.Query, Callable[[T, BaseException | None], object]], _native.Task], asked: _native.Query
) -> T:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(result: T, error: BaseException | None) -> None:
        # A route that nobody takes is released as it is freed.
        if future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    task = start(asked, lambda result, error: loop.call_soon_threadsafe(settle, result, error))
    try:
        return await future
    finally:
        task.cancel()
