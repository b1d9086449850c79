"""Tool-using conversations by chat, responses and messages, with the makers' own client libraries."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import anthropic
import httpx2 as httpx
import openai

TOOL, PURPOSE = "count_stock", "Counts the things on one shelf."
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"shelf": {"type": "string", "enum": ["top", "middle", "bottom"]}},
    "required": ["shelf"],
    "additionalProperties": False,
}
CALL_TOKENS, REPLY_TOKENS = 48, 8


@dataclass
class Turn:
    prompt_tokens: int
    predicted: int
    delivered: int


@dataclass
class Task:
    url: str
    model: str
    system: str
    questions: list[str]

    def openai(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)


def predicted(response: httpx.Response) -> int:
    assert "x-kvatlas-fallback" not in response.headers, response.headers
    return int(response.headers["x-kvatlas-cached-tokens"])


def run_tool(arguments: Any) -> str:
    return f"The {arguments['shelf']} shelf has 7 jars."


def by_chat(task: Task) -> Iterator[Turn]:
    """Each question takes two turns: the model is made to call the tool, and then answers with its result."""
    client, history = task.openai(), [{"role": "system", "content": task.system}]
    tools = [
        {"type": "function", "function": {"name": TOOL, "description": PURPOSE, "parameters": SCHEMA, "strict": True}}
    ]

    def ask(choice: Any, tokens: int) -> tuple[Any, Turn]:
        options: Any = {"messages": history, "tools": tools, "tool_choice": choice, "max_tokens": tokens}
        raw = client.chat.completions.with_raw_response.create(model=task.model, temperature=0, **options)
        answer = raw.parse()
        details = answer.usage.prompt_tokens_details
        turn = Turn(answer.usage.prompt_tokens, predicted(raw.http_response), details.cached_tokens if details else 0)
        return answer.choices[0].message, turn

    for question in task.questions:
        history.append({"role": "user", "content": question})
        message, turn = ask({"type": "function", "function": {"name": TOOL}}, CALL_TOKENS)
        (call,) = message.tool_calls
        result = run_tool(json.loads(call.function.arguments))
        history += [message.to_dict(exclude_none=True), {"role": "tool", "tool_call_id": call.id, "content": result}]
        yield turn
        message, turn = ask("auto", REPLY_TOKENS)
        history.append({"role": "assistant", "content": message.content or ""})
        yield turn


def by_responses(task: Task) -> Iterator[Turn]:
    client = task.openai()
    history: list[Any] = []
    tools = [{"type": "function", "name": TOOL, "description": PURPOSE, "parameters": SCHEMA, "strict": True}]

    def ask(choice: Any, tokens: int) -> tuple[Any, Turn]:
        options: Any = {"input": history, "tools": tools, "tool_choice": choice, "max_output_tokens": tokens}
        stream = client.responses.create(
            model=task.model, instructions=task.system, temperature=0, store=False, stream=True, **options
        )
        *_, last = stream
        assert last.type in ("response.completed", "response.incomplete"), last
        usage = last.response.usage
        assert usage
        turn = Turn(usage.input_tokens, predicted(stream.response), usage.input_tokens_details.cached_tokens)
        return last.response, turn

    for question in task.questions:
        history.append({"role": "user", "content": question})
        response, turn = ask({"type": "function", "name": TOOL}, CALL_TOKENS)
        (call,) = (item for item in response.output if item.type == "function_call")
        result = run_tool(json.loads(call.arguments))
        history += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": result}]
        yield turn
        response, turn = ask("auto", REPLY_TOKENS)
        history.append({"role": "assistant", "content": response.output_text})
        yield turn


def by_messages(task: Task) -> Iterator[Turn]:
    client = anthropic.Anthropic(base_url=task.url, api_key="none", max_retries=0)
    history: list[Any] = []
    tools = [{"name": TOOL, "description": PURPOSE, "input_schema": SCHEMA, "strict": True}]

    def ask(choice: Any, tokens: int) -> tuple[Any, Turn]:
        options: Any = {"model": task.model, "system": task.system, "messages": history, "tools": tools}
        counted = client.messages.count_tokens(**options).input_tokens
        extra = {"temperature": 0}
        with client.messages.stream(max_tokens=tokens, tool_choice=choice, extra_body=extra, **options) as stream:
            message = stream.get_final_message()
        return message, Turn(counted, predicted(stream.response), message.usage.cache_read_input_tokens or 0)

    for question in task.questions:
        history.append({"role": "user", "content": question})
        message, turn = ask({"type": "tool", "name": TOOL}, CALL_TOKENS)
        (call,) = (block for block in message.content if block.type == "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": run_tool(call.input)}
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        yield turn
        message, turn = ask({"type": "auto"}, REPLY_TOKENS)
        history.append({"role": "assistant", "content": message.content})
        yield turn


ROUTES: dict[str, Callable[[Task], Iterator[Turn]]] = {
    "chat": by_chat,
    "responses": by_responses,
    "messages": by_messages,
}
