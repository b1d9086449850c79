from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, final

__all__ = [
    "Error",
    "Events",
    "OverloadedError",
    "Query",
    "Route",
    "Router",
    "Score",
    "Task",
    "UnavailableError",
    "UnknownModelError",
    "main",
]

class Error(Exception):
    """A request could not be scored or routed."""

class UnknownModelError(Error):
    """No worker serves the model, or none has told so yet."""

class UnavailableError(Error):
    """No worker can take the request now."""

class OverloadedError(Error):
    """The queue is full, or the request's wait has ended."""

@final
class Score:
    """How much of a prompt one rank of one worker has cached."""

    @property
    def worker(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def cached_tokens(self) -> int:
        """What the engine would report, or a lower bound if the state is `partial`."""
    @property
    def likely_tokens(self) -> int:
        """The same, or more where a longer hit is probable but cannot be promised."""
    @property
    def state(self) -> str: ...
    def keys(self) -> list[str]: ...
    def __getitem__(self, key: str, /) -> Any: ...

@final
class Route:
    """The worker that is to answer a request. The request counts as its load until the `with` block ends."""

    @property
    def worker(self) -> str: ...
    @property
    def url(self) -> str | None: ...
    @property
    def rank(self) -> int | None:
        """The value for the header `x-data-parallel-rank`, if the worker needs one."""
    @property
    def cached_tokens(self) -> int:
        """The hit that is predicted."""
    @property
    def prefill_worker(self) -> str | None:
        """The worker that is to compute the prompt, where the workers have roles."""
    @property
    def prefill_url(self) -> str | None: ...
    @property
    def fallback(self) -> str | None:
        """Why not all ids of a text were known."""
    def first_token(self) -> None:
        """Says that the prefill is over."""
    def report_usage(
        self,
        *,
        prompt_tokens: int | None = None,
        cached_tokens: int | None = None,
        completion_tokens: int | None = None,
    ) -> None:
        """Takes the figures of the answer's `usage`, to compare the hit with the prediction."""
    def release(self, *, failed: bool = False) -> None:
        """Ends the request, as the end of the `with` block does."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@final
class Query:
    def __new__(
        cls,
        model: str,
        ids: object,
        body: tuple[str, str] | None,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        workers: Sequence[str] | None = None,
        wait: float = ...,
        priority: int = 0,
        tenant: str = ...,
        stream: bool = False,
    ) -> Self: ...

@final
class Task:
    def cancel(self) -> None: ...

@final
class Router:
    def __new__(cls, settings: Mapping[str, Any]) -> Self: ...
    def settle(self, seconds: float) -> bool: ...
    def score(self, query: Query) -> list[Score]: ...
    def route(self, query: Query) -> Route: ...
    def start_score(self, query: Query, settle: Callable[[list[Score], BaseException | None], object]) -> Task: ...
    def start_route(self, query: Query, settle: Callable[[Route, BaseException | None], object]) -> Task: ...
    def register(self, name: str, fields: Mapping[str, Any]) -> None: ...
    def remove(self, name: str) -> bool: ...
    def workers(self) -> list[dict[str, Any]]: ...
    def findings(self) -> list[dict[str, Any]]: ...
    def close(self) -> None: ...

@final
class Events:
    def __new__(cls, path: str) -> Self: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> dict[str, Any]: ...

def main(arguments: list[str]) -> int: ...
