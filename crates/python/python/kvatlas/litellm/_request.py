"""Where LiteLLM will send a call, and what it will send."""

from collections.abc import Mapping, Sequence
from typing import Any

from litellm.llms.anthropic.messages.adapters.transformation import AnthropicAdapter
from litellm.llms.hosted_vllm.chat.transformation import HostedVLLMChatConfig

from .._query import Prompt

PROVIDER = "hosted_vllm"
# LiteLLM may choose by these after the callbacks, and must then have all deployments to choose from.
_DISTINCTIONS = ("model", "order", "tags", "tag_regex", "region_name")
# LiteLLM rewrites the first of these, and passes the others on.
_MAPPED = ("tools", "tool_choice", "reasoning_effort", "thinking", "response_format")
_PASSED = (
    "add_generation_prompt",
    "add_special_tokens",
    "cache_salt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
)
_OF_MESSAGES = ("messages", "system", "tools", "tool_choice", "thinking", "max_tokens")
_OF_RESPONSES = ("input", "instructions", "tools", "tool_choice", "reasoning")


def workers_of(deployments: Sequence[Any]) -> tuple[str, dict[str, list[Any]]]:
    """The model, and the deployments at each engine's URL. There are none unless all are engines that are alike."""
    kinds = [[it["litellm_params"].get(key) for key in _DISTINCTIONS] for it in deployments]
    model, workers = "", dict[str, list[Any]]()
    for deployment, kind in zip(deployments, kinds):
        settings = deployment["litellm_params"]
        provider, _, model = settings["model"].partition("/")
        if provider != PROVIDER or not settings.get("api_base") or kind != kinds[0]:
            return "", {}
        workers.setdefault(settings["api_base"].rstrip("/").removesuffix("/v1"), []).append(deployment)
    return model, workers


def untried(deployments: Sequence[Any], call: Mapping[str, Any]) -> Sequence[Any]:
    """All, if the call has failed on each."""
    failed = {*call.get("_retry_skipped_deployment_ids", ()), *call.get("_excluded_deployment_ids", ())}
    return [it for it in deployments if it["model_info"]["id"] not in failed] or deployments


def _some(call: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: call[key] for key in keys if call.get(key) is not None}


def _is_openai_chat(call: Mapping[str, Any]) -> bool:
    return any("function" in it for it in call.get("tools") or ()) or any(
        it.get("role") not in ("user", "assistant") or "tool_calls" in it for it in call["messages"]
    )


def engine_request(model: str, call: Mapping[str, Any]) -> Prompt | None:
    """`None` for a call without a prompt that engines cache, and for one that must go where its response is stored."""
    more = {**_some(call, _PASSED), **(call.get("extra_body") or {})}
    # Calls to Anthropic's API and to the Responses API always have this field, and others seldom.
    is_other_api = "litellm_metadata" in call
    if "messages" in call:
        chat: Any = call
        if is_other_api and not _is_openai_chat(call):
            chat = AnthropicAdapter().translate_completion_input_params({**_some(call, _OF_MESSAGES), "model": model})
        config = HostedVLLMChatConfig()
        options = config.map_openai_params(_some(chat, _MAPPED), {}, model, drop_params=True)
        return {"request": {**config.transform_request(model, list(chat["messages"]), options, {}, {}), **more}}
    if is_other_api and "input" in call and not call.get("previous_response_id"):
        return {"request": {**_some(call, _OF_RESPONSES), **more}, "route": "/v1/responses"}
    return {"request": {"prompt": call["prompt"], **more}} if "prompt" in call else None
