"""Prints what `transformers` makes of texts and chats, as JSON Lines.

oracle.py tokenizers MODEL...   token ids
oracle.py templates             the text of each chat template that the `trl` package ships
"""

import copy
import json
import random
import sys
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

WORDS = ["Hello", " world", "  ", "\n", "\n\n", " 12345", "naïve", "東京", "🙂", "'ll", "\t", "e\u0301", "<", " "]
SCHEMA = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "description": "<b>Zürich</b> & 'more'", "enum": ["a", "b"]},
        "amount": {"type": "number", "description": "How much", "minimum": 1e-7, "default": 2.0},
        "more": {"type": "array", "description": "Others", "items": {"type": "boolean"}},
    },
    "required": ["zone"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tell it", "parameters": SCHEMA}}]
ARGUMENTS = {"zone": "it's é", "amount": 1.5, "more": [True, None], "deep": {"z": 1, "a": "x"}}
CALL = {"id": "abcdefghi", "index": 0, "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
TURNS: list[Json] = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Hi\n\nthere 東京"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello "},
    {"role": "user", "content": "Weather?"},
]
CALLED: list[Json] = [
    {"role": "assistant", "content": "", "reasoning_content": "ask", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"c": 21}', "tool_call_id": "abcdefghi"},
]
CHATS: list[Json] = [
    {"messages": TURNS[3:]},
    {"messages": TURNS, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": TURNS[1:3], "add_generation_prompt": False, "continue_final_message": True},
    {"messages": TURNS + CALLED, "tools": TOOLS},
]


def arguments(chat: Json) -> Json:
    given = {key: value for key, value in chat.items() if key not in ("messages", "chat_template_kwargs")}
    return {"add_generation_prompt": True, **given, **chat.get("chat_template_kwargs", {})}


def tokenizer_cases(model: str) -> Iterator[Json]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    rng = random.Random(1)
    parts = WORDS + tokenizer.all_special_tokens[:6]
    for number in range(150):
        request = {"prompt": "".join(rng.choices(parts, k=number % 30)), "add_special_tokens": number % 3 > 0}
        ids = tokenizer.encode(request["prompt"], add_special_tokens=request["add_special_tokens"])
        yield {"source": model, "request": request, "ids": ids}
    for chat in CHATS if tokenizer.chat_template else []:
        ids = tokenizer.apply_chat_template(chat["messages"], return_dict=False, **arguments(chat))
        yield {"source": model, "request": chat, "ids": ids}


def template_cases(path: Path) -> Iterator[Json]:
    for chat in CHATS:
        try:
            text = render_jinja_template(
                [copy.deepcopy(chat["messages"])],
                chat_template=path.read_text(),
                bos_token="<B>",
                eos_token="<E>",
                **arguments(chat),
            )[0][0]
        except Exception:  # noqa: BLE001, S112
            # The engine would refuse this chat, so its tokens do not matter.
            continue
        yield {"source": str(path), "request": chat, "text": text}


def main() -> None:
    if sys.argv[1] == "tokenizers":
        sources = map(tokenizer_cases, sys.argv[2:])
    else:
        folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
        sources = map(template_cases, sorted(folder.glob("*.jinja")))
    for cases in sources:
        for case in cases:
            print(json.dumps(case))


main()
