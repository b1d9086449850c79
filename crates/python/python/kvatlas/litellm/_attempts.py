"""The routes of the calls under way."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from .._native import Route

# LiteLLM does not tell of every end, as when a caller abandons a stream.
_LONGEST_SECONDS = 600


class Attempt:
    def __init__(self, route: Route, is_stream: bool) -> None:
        self.route, self.is_stream, self.task = route, is_stream, asyncio.current_task()
        self.call_id: object = None
        self.at_end = ExitStack()
        self.at_end.callback(asyncio.get_running_loop().call_later(_LONGEST_SECONDS, self.end).cancel)
        if self.task:
            self.task.add_done_callback(self._end_with_task)
            self.at_end.callback(self.task.remove_done_callback, self._end_with_task)

    def _end_with_task(self, task: asyncio.Task[Any]) -> None:
        """No hook hears of a call that is cancelled. A stream may outlive the task that asked for it."""
        if task.cancelled() or not self.is_stream:
            self.end(failed=True)

    def end(self, *, failed: bool = False) -> None:
        self.at_end.close()
        self.route.release(failed=failed)


# A call has no id until its deployment has been chosen, so its context carries the attempt that far.
_LATEST = ContextVar[Attempt | None]("kvatlas_attempt", default=None)


class Attempts:
    def __init__(self) -> None:
        self._by_call: dict[object, Attempt] = {}

    def begin(self, route: Route, call: Mapping[str, Any]) -> None:
        attempt, earlier = Attempt(route, bool(call.get("stream"))), _LATEST.get()
        # A task makes one call at a time, so the earlier one has timed out if it is still open.
        if earlier and earlier.task is attempt.task and not earlier.is_stream:
            earlier.end(failed=True)
        _LATEST.set(attempt)

    def identify(self, call: Mapping[str, Any]) -> Attempt | None:
        """For a call that is about to be sent."""
        attempt = _LATEST.get()
        if attempt and attempt.call_id is None and str(call.get("api_base")).startswith(attempt.route.worker):
            attempt.call_id = call.get("litellm_call_id")
            # A client may choose the id, and use it twice.
            self.end(call, failed=False)
            self._by_call[attempt.call_id] = attempt
            attempt.at_end.callback(self._by_call.pop, attempt.call_id)
        return self._by_call.get(call.get("litellm_call_id"))

    def end(self, call: Mapping[str, Any], *, failed: bool, usage: Any = None) -> None:
        if attempt := self._by_call.get(call.get("litellm_call_id")):
            # Where the engine tells no hit, the lengths may be LiteLLM's own estimates.
            hit = getattr(getattr(usage, "prompt_tokens_details", None), "cached_tokens", None)
            if hit is not None and not failed:
                attempt.route.report_usage(
                    prompt_tokens=usage.prompt_tokens, cached_tokens=hit, completion_tokens=usage.completion_tokens
                )
            attempt.end(failed=failed)
