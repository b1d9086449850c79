"""The keyword arguments that say what is to be scored or routed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

from . import _native


class Array(Protocol):
    """A NumPy array, or its like."""

    def __array__(self) -> Any: ...


TokenIds = Sequence[int] | Array


class Prompt(TypedDict, total=False):
    """Give one of `messages`, `prompt` and `request`, unless you give `token_ids`."""

    messages: Sequence[Mapping[str, Any]]
    prompt: str
    # A whole request, for tools and whatever else its template reads. Without a `route` it is a chat or a completion.
    request: Mapping[str, Any]
    route: Literal["/v1/messages", "/v1/responses"]
    lora_name: str | None
    cache_salt: str | None
    # The names of the only workers to consider.
    workers: Sequence[str] | None


class Demand(Prompt, total=False):
    # The seconds for which the queue may hold it. By default it is routed at once.
    wait: float
    priority: int
    tenant: str
    # Whether `first_token` will be called. By default it is not, and the prefill's end is told from the events.
    stream: bool


def query(
    model: str, token_ids: TokenIds | None, given: Mapping[str, Any], allowed: Mapping[str, Any]
) -> _native.Query:
    if unknown := given.keys() - allowed.keys():
        raise TypeError(f"there is no argument {min(unknown)!r}; the arguments are {', '.join(allowed)}")
    texts = {key: given[key] for key in ("messages", "prompt", "request") if given.get(key) is not None}
    if len(texts) + (token_ids is not None) != 1:
        raise TypeError("give exactly one of token_ids, messages, prompt and request")
    options = {key: value for key, value in given.items() if key not in (*texts, "route") and value is not None}
    if token_ids is not None:
        return _native.Query(model, token_ids, None, **options)
    body = {**texts.get("request", texts), "model": model}
    if not (given.get("route") or body.keys() & {"messages", "prompt"}):
        raise ValueError("`request` has neither `messages` nor `prompt`")
    path = given.get("route") or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
    ids = body.pop("prompt") if path == "/v1/completions" and _has_ids(body["prompt"]) else None
    return _native.Query(model, ids, (path, json.dumps(body)), **options)


def _has_ids(prompt: Any) -> bool:
    return hasattr(prompt, "__array__") or (
        isinstance(prompt, Sequence) and any(isinstance(it, int) for it in prompt[:1])
    )
