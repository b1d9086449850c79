"""Prints what the makers' own libraries make of random requests, as JSON Lines.

makers.py texts FOLDER   the ids of `tokenizers`, or of `tiktoken` for Kimi's kind of files
makers.py harmony DATE   the ids of OpenAI's harmony library, for chats with tools
"""

import base64
import json
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai_harmony as harmony  # type: ignore[import-untyped]
import tiktoken
from tokenizers import Tokenizer

Json = dict[str, Any]

PIECES = [*" \t\n\r\u00a0\u2003\u3000\x0b\x1c\x85\0/'.,-_", "  ", "\n\n", "'s", "'LL", "fooBar", "HTTP", "12345"]
PIECES += ["<|im_end|>", "<|end|>", "<|end_of_text|>", "e\u0301", "ſ", "İ", "发票", "👩‍🍳"]
# Latin, marks, Greek, Cyrillic, Arabic, Devanagari, Thai, signs, kana, Han, Hangul and emoji.
SCRIPTS = [(0x20, 0x24F), (0x300, 0x52F), (0x600, 0x6FF), (0x900, 0x97F), (0xE00, 0xE7F), (0x2000, 0x21FF)]
SCRIPTS += [(0x3040, 0x30FF), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0x1F600, 0x1F64F)]
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    r"[\p{Han}]+|"
    + f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def text(rng: random.Random, parts: int) -> str:
    def word() -> str:
        script = rng.choice(SCRIPTS)
        return "".join(chr(rng.randint(*script)) for _ in range(rng.randint(1, 6)))

    return "".join(
        rng.choice(PIECES) * rng.choice([1, 1, 1, 3]) if rng.random() < 0.7 else word() for _ in range(parts)
    )


def encoder(folder: Path) -> Callable[[str], list[int]]:
    if not (folder / "tiktoken.model").exists():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return lambda text: list(tokenizer.encode(text).ids)
    lines = map(str.split, (folder / "tiktoken.model").read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    specials = {"<|im_end|>": len(ranks) + 2}
    encoding = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    return lambda text: encoding.encode(text, allowed_special="all")


def text_cases(folder: Path) -> Iterator[Json]:
    encode, rng = encoder(folder), random.Random(1)
    long = [Path(__file__).read_text() * 20, "a" * 20_000, " " * 5000 + "a"]
    for prompt in long + [text(rng, number % 80) for number in range(1000)]:
        yield {"request": {"prompt": prompt}, "ids": encode(prompt)}


def schema(rng: random.Random, depth: int) -> Json:
    def some() -> list[Json]:
        return [schema(rng, depth - 1) for _ in range(rng.randrange(3) if depth else 0)]

    kinds = ["object", "object", "array", "string", "integer", "boolean", "null", ["integer", "null"], []]
    fields: Json = {
        "description": rng.choice(["one", "two\nlines"]),
        "title": "Title",
        "default": rng.choice(['a "b"', 1.5, None, {"a": [True]}]),
        "enum": rng.choice([[], ["a", 1, "b"], [1]]),
        "examples": rng.choice([[], ["a", 1]]),
        "nullable": True,
        "oneOf": some(),
    }
    chosen = {key: value for key, value in fields.items() if rng.random() < 0.3}
    chosen |= zip(["items"], some())
    return {"type": rng.choice(kinds), "properties": dict(zip("za", some())), "required": ["a"], **chosen}


def harmony_cases(date: str) -> Iterator[Json]:
    encoding, rng = harmony.load_harmony_encoding("HarmonyGptOss"), random.Random(1)
    for _ in range(500):
        function: Json = {"name": "f", "description": text(rng, 4), "parameters": schema(rng, 3) | {"type": "object"}}
        question = text(rng, 9)
        contents: list[tuple[harmony.Role, Any]] = [
            (harmony.Role.SYSTEM, harmony.SystemContent.new().with_conversation_start_date(date)),
            (
                harmony.Role.DEVELOPER,
                harmony.DeveloperContent.new().with_function_tools([harmony.ToolDescription.new(**function)]),
            ),
            (harmony.Role.USER, question),
        ]
        messages = [harmony.Message.from_role_and_content(*it) for it in contents]
        conversation = harmony.Conversation.from_messages(messages)
        request = {
            "messages": [{"role": "user", "content": question}],
            "tools": [{"type": "function", "function": function}],
        }
        yield {
            "request": request,
            "ids": encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT),
        }


for case in text_cases(Path(sys.argv[2])) if sys.argv[1] == "texts" else harmony_cases(sys.argv[2]):
    print(json.dumps(case))
