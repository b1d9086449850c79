"""Closed-loop users whose sessions outgrow real engines' caches, and what `simulate` makes of the same."""

import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

from harness import BINARY, run

USERS, SECONDS = 14, 300
BLOCK_TOKENS, FIRST_BLOCKS, LAST_BLOCKS, REPLY_TOKENS, PAUSE_SECONDS = 32, 18, 31, 4, 1.0


@dataclass
class Turn:
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    seconds: float


class Client:
    def __init__(self, url: str, model: str) -> None:
        self.api, self.model = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0), model

    def ask(self, prompt: list[int], reply_tokens: int) -> Turn:
        began, first_token, usage = time.monotonic(), None, None
        for chunk in self.api.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=reply_tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ):
            first_token, usage = first_token or time.monotonic() - began, chunk.usage
        assert first_token and usage, "the stream did not end"
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        return Turn(usage.prompt_tokens, cached or 0, first_token, time.monotonic() - began)


def fresh_tokens(chance: random.Random, blocks: int) -> list[int]:
    return [chance.randrange(100, 40_000) for _ in range(blocks * BLOCK_TOKENS + 1)]


def session(chance: random.Random) -> list[dict[str, Any]]:
    """Each turn adds a block."""
    return [
        {
            "in": blocks * BLOCK_TOKENS + 1,
            "out": REPLY_TOKENS,
            "hash_ids": list(range(blocks)),
            "think_time": chance.expovariate(1 / PAUSE_SECONDS) if blocks > FIRST_BLOCKS else 0,
        }
        for blocks in range(FIRST_BLOCKS, LAST_BLOCKS + 1)
    ]


def play(client: Client) -> list[Turn]:
    """The turns that end in time. A user's work is the same in every run."""
    ended, turns = threading.Event(), []

    def user(number: int) -> None:
        chance = random.Random(number)
        ended.wait(chance.random() * SECONDS / 10)
        while True:
            tokens = fresh_tokens(chance, LAST_BLOCKS)
            for request in session(chance):
                if ended.wait(request["think_time"]):
                    return
                turns.append(client.ask(tokens[: request["in"]], request["out"]))

    with ThreadPoolExecutor(USERS) as pool:
        users = [pool.submit(user, number) for number in range(USERS)]
        time.sleep(SECONDS)
        in_time = list(turns)
        ended.set()
        for it in users:
            it.result()
    return in_time


def speeds(engines: list[Client]) -> list[str]:
    """The flags of `simulate`, measured with all engines at work together."""
    chance = random.Random(-1)

    def at_once(each: int, blocks: int, reply_tokens: int) -> list[Turn]:
        work = [(engine, fresh_tokens(chance, blocks)) for engine in engines for _ in range(each)]
        with ThreadPoolExecutor(len(work)) as pool:
            return list(pool.map(lambda it: it[0].ask(it[1], reply_tokens), work))

    prefills = [turn for _ in range(3) for turn in at_once(1, 24, 1)]
    rate = statistics.median(it.prompt_tokens / it.first_token_seconds for it in prefills)
    alone, in_threes = (
        statistics.median((it.seconds - it.first_token_seconds) / 40 for it in at_once(each, 0, 41)) for each in (1, 3)
    )
    slowdown = min(max((in_threes / alone - 1) / 2, 0), 1)
    return [
        f"--prefill-rate={rate:.0f}",
        f"--output-token-time={alone * 1e3:.0f}ms",
        f"--batch-slowdown={slowdown:.2f}",
    ]


def simulate(folder: Path, flags: list[str]) -> Any:
    chance, trace = random.Random(0), folder / "sessions.json"
    trace.write_text(json.dumps([{"block_size": BLOCK_TOKENS, "requests": session(chance)} for _ in range(100)]))
    crowd = f"--users={USERS}", f"--duration={SECONDS}s", "--policy=default,no-queue"
    return json.loads(run(BINARY, "simulate", trace, "--json", *crowd, *flags))["policies"]


def hit_rate(turns: list[Turn]) -> float:
    return sum(it.cached_tokens for it in turns) / sum(it.prompt_tokens for it in turns)


def compare(measured: dict[str, list[Turn]], simulated: Any) -> None:
    errors = []
    for name, turns in measured.items():
        share = hit_rate(turns)
        waits, expected = [it.first_token_seconds for it in turns], simulated[name]
        print(
            f"{name}: {len(turns)} turns, {share:.1%} cached, first token mean {statistics.mean(waits):.1f} s, "
            f"longest {max(waits):.0f} s; simulated {expected['turns'] * SECONDS:.0f} turns, {expected['hit_rate']:.1%}"
        )
        errors.append(abs(share - expected["hit_rate"]))
    assert len(measured["default"]) >= 1.3 * len(measured["no-queue"]) and max(errors) <= 0.05
