"""A callback with which LiteLLM's router and proxy choose a deployment by its cache and its load."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

import litellm
from litellm.exceptions import RateLimitError
from litellm.integrations.custom_logger import CustomLogger

from .._native import OverloadedError
from .._router import Router
from ._attempts import Attempts
from ._request import PROVIDER, engine_request, untried, workers_of

__all__ = ["PrefixRouting"]

_LOG = logging.getLogger("kvatlas")
# LiteLLM does not tell when a deployment is deleted. One that is cooling down is hidden for far less time.
_ABSENCE_SECONDS = 3600
_START_SECONDS = 2


class PrefixRouting(CustomLogger):
    """Routes each model group whose deployments are all `hosted_vllm/` with one model, and leaves the others to LiteLLM.

    The queue may hold a request for `wait` seconds. The `settings` are those of `kvatlas.Router`.
    """

    def __init__(self, *, wait: float = 0, **settings: Any) -> None:
        super().__init__()
        self.router = Router(**settings)
        self._wait, self._attempts = wait, Attempts()
        self._last_offered: dict[str, dict[str, float]] = {}

    async def async_filter_deployments(
        self,
        model: str,
        healthy_deployments: list[Any],
        messages: Any,
        request_kwargs: dict[str, Any] | None = None,
        parent_otel_span: Any = None,
    ) -> list[Any]:
        if request_kwargs is None or not workers_of(healthy_deployments)[1] or not self._is_last_filter():
            return healthy_deployments
        served, workers = workers_of(untried(healthy_deployments, request_kwargs))
        try:
            await self._follow(model, workers)
            request = engine_request(served, {**healthy_deployments[0]["litellm_params"], **request_kwargs})
            if request is None:
                return healthy_deployments
            request["workers"] = list(workers)
            route = await self.router.route_async(served, **request, wait=self._wait)
        except OverloadedError as error:
            raise RateLimitError(str(error), PROVIDER, model) from error
        except Exception as error:  # noqa: BLE001
            # The engine is the judge of a request. An error's own words may quote the prompt.
            _LOG.warning("LiteLLM chooses a deployment of %r by itself, because of %s", model, type(error).__name__)
            return healthy_deployments
        self._attempts.begin(route, request_kwargs)
        return workers[route.worker]

    def _is_last_filter(self) -> bool:
        """A later one, as for budgets or affinity, would have a single deployment left. So this moves behind them."""
        unchanged = CustomLogger.async_filter_deployments
        filters = [it for it in litellm.callbacks if getattr(type(it), unchanged.__name__, unchanged) is not unchanged]
        if self not in filters or isinstance(filters[-1], PrefixRouting):
            return True
        litellm.callbacks.sort(key=lambda it: it is self)
        return False

    async def _follow(self, group: str, urls: Collection[str]) -> None:
        now, before = time.monotonic(), self._followed()
        offered = {**self._last_offered.get(group, {}), **dict.fromkeys(urls, now)}
        self._last_offered[group] = {url: at for url, at in offered.items() if now - at < _ABSENCE_SECONDS}
        after = self._followed()
        for url in before - after:
            self.router.remove(url)
        for url in after - before:
            self.router.register(url, url=url)
        if after - before:
            await asyncio.to_thread(self.router.wait_for_workers, _START_SECONDS)

    def _followed(self) -> set[str]:
        return {url for offered in self._last_offered.values() for url in offered}

    async def async_pre_call_deployment_hook(self, kwargs: dict[str, Any], call_type: Any) -> dict[str, Any] | None:
        attempt = self._attempts.identify(kwargs)
        if attempt is None or attempt.route.rank is None:
            return None
        headers = {**(kwargs.get("extra_headers") or {}), "x-data-parallel-rank": str(attempt.route.rank)}
        return {**kwargs, "extra_headers": headers}

    async def async_post_call_success_deployment_hook(self, request_data: Any, response: Any, call_type: Any) -> None:
        if not request_data.get("stream"):
            self._attempts.end(request_data, failed=False, usage=getattr(response, "usage", None))

    async def async_log_success_event(self, kwargs: Any, response_obj: Any, start_time: Any, end_time: Any) -> None:
        """Only this hook hears of a stream's end, and of an answer from LiteLLM's own cache."""
        self._attempts.end(kwargs, failed=bool(kwargs.get("cache_hit")), usage=getattr(response_obj, "usage", None))

    async def async_post_call_failure_deployment_hook(
        self, request_data: Mapping[str, Any], exception: Exception, call_type: Any, fallback_depth: int | None = None
    ) -> None:
        self._attempts.end(request_data, failed=True)

    async def async_log_failure_event(self, kwargs: Any, response_obj: Any, start_time: Any, end_time: Any) -> None:
        """Only this hook hears of a stream that breaks."""
        self._attempts.end(kwargs, failed=True)
