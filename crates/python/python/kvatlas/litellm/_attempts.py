"""The routes of the calls under way. A key in a call's metadata tells LiteLLM's later hooks which is theirs."""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from .._native import Route

_KEY = "kvatlas_attempt"
# LiteLLM does not tell when a caller abandons a stream.
_LONGEST_SECONDS = 600


def _field_of(call: Mapping[str, Any]) -> str:
    """On the routes where `metadata` is the client's and goes to the engine, LiteLLM keeps its own apart."""
    return "litellm_metadata" if call.get("litellm_metadata") else "metadata"


def _key_of(call: Mapping[str, Any]) -> str:
    return str((call.get(_field_of(call)) or {}).get(_KEY))


class Attempts:
    def __init__(self) -> None:
        self._open: dict[str, tuple[Route, ExitStack]] = {}

    def begin(self, call: dict[str, Any], route: Route) -> None:
        key, watches = uuid.uuid4().hex, ExitStack()
        call.setdefault(_field_of(call), {})[_KEY] = key
        self._open[key] = route, watches
        watches.callback(asyncio.get_running_loop().call_later(_LONGEST_SECONDS, self._end, key, False).cancel)

        # No hook hears of a call that is cancelled.
        def end_if_cancelled(task: asyncio.Task[Any]) -> None:
            if task.cancelled():
                self._end(key, True)

        if task := asyncio.current_task():
            task.add_done_callback(end_if_cancelled)
            watches.callback(task.remove_done_callback, end_if_cancelled)

    def route_of(self, call: Mapping[str, Any]) -> Route | None:
        return self._open.get(_key_of(call), (None,))[0]

    def end(self, call: Mapping[str, Any], *, failed: bool) -> None:
        self._end(_key_of(call), failed)

    def _end(self, key: str, failed: bool) -> None:
        if attempt := self._open.pop(key, None):
            route, watches = attempt
            watches.close()
            route.release(failed=failed)
