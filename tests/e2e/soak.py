"""Ingest, scoring, proxying, picking and worker churn for a long time. Then everything must be back where it began."""

import argparse
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine import Engine, prompt
from gateway import start_envoy
from harness import Kvatlas, Scene, begin, call, eventually, start_valkey

ENGINES, STEADY = 8, 4
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The allocator keeps some of what was freed.
MEMORY_SLACK = 1.2


class Soak:
    def __init__(self, scene: Scene) -> None:
        self.engines = [Engine(scene, remembers=False) for _ in range(ENGINES)]
        flags = [
            "--proxy-listen=127.0.0.1:0",
            "--ext-proc-listen=127.0.0.1:0",
            f"--store=redis://127.0.0.1:{start_valkey(scene)[1]}",
            f"--tokenizer=m={TOKENIZER}",
            f"--state-dir={scene.folder / 'state'}",
            "--lease-timeout=5s",
        ]
        self.service = Kvatlas(scene, *flags)
        self.gateways = [f"http://{self.service.logged('proxying')['address']}", start_envoy(scene, self.service)]
        self.counts: Counter[str] = Counter()
        self.names = itertools.count()
        self.churning: dict[int, str] = {}
        for number in range(STEADY):
            self.service.call("PUT", f"/v1/workers/steady-{number}", {"url": self.engines[number].url})
        eventually(lambda: list(self.service.column("health").values()), ["healthy"] * STEADY)
        self.service.call("POST", "/v1/tokenize", {"model": "m", "prompt": "a"})

    def tokens(self) -> list[int]:
        return prompt(random.randrange(2000) * 1000, random.randrange(1, 60))

    def ingest(self) -> None:
        engine = random.choice(self.engines)
        if random.random() < 0.002:
            engine.clear()
        engine.serve(self.tokens())

    def score(self) -> None:
        body = {"model": "m", "token_ids": self.tokens()}
        assert self.service.call("POST", "/v1/score", body).status == 200
        lease = self.service.call("POST", "/v1/route", body).json()["lease"]
        # Some callers forget.
        if random.random() < 0.9:
            assert self.service.call("DELETE", f"/v1/leases/{lease}").status == 204

    def complete(self) -> None:
        # Few texts, since the tokenizer keeps those that it has seen.
        content = random.choice([self.tokens(), f"Text number {random.randrange(20)}. " * 50])
        url, request = f"{random.choice(self.gateways)}/v1/completions", {"model": "m", "prompt": content}
        if random.random() < 0.1:
            begin("POST", url, {**request, "stream": True}).close()
        else:
            assert call("POST", url, {**request, "stream": random.random() < 0.5}).status == 200

    def churn(self) -> None:
        number = random.randrange(STEADY, ENGINES)
        if number in self.churning:
            self.service.call("DELETE", f"/v1/workers/{self.churning.pop(number)}")
        else:
            self.churning[number] = f"worker-{next(self.names)}"
            self.service.call("PUT", f"/v1/workers/{self.churning[number]}", {"url": self.engines[number].url})
        assert [self.service.call("GET", path).status for path in ("/metrics", "/v1/status")] == [200, 200]

    def work(self, seconds: float) -> None:
        end, has_failed = time.monotonic() + seconds, threading.Event()

        def repeat(step: Callable[[], None], pause: float) -> None:
            try:
                while time.monotonic() < end and not has_failed.wait(pause):
                    step()
                    self.counts[step.__name__] += 1
            finally:
                has_failed.set()

        steps = [(self.ingest, 0.005), (self.score, 0.02), (self.churn, 0.5), *[(self.complete, 0.1)] * 3]
        with ThreadPoolExecutor(len(steps)) as pool:
            for task in [pool.submit(repeat, *step) for step in steps]:
                task.result()

    def at_rest(self) -> dict[str, float]:
        while self.churning:
            self.service.call("DELETE", f"/v1/workers/{self.churning.popitem()[1]}")
        for engine in self.engines:
            engine.clear()
        # For idle connections and threads to end, and leases to expire.
        time.sleep(15)
        samples = []
        for _ in range(20):
            time.sleep(0.1)
            samples.append({**self.service.usage(), **{it: self.service.metric(it) for it in ("tasks", "leases")}})
        # A probe that is under way is not a leak.
        return {name: min(it[name] for it in samples) for name in ("kibibytes", "tasks", "descriptors", "leases")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder, Scene(Path(folder)) as scene:
        soak = Soak(scene)
        soak.work(60)
        before = soak.at_rest()
        print("after a minute's warm-up:", before, flush=True)
        soak.counts.clear()
        for quarter in range(4):
            soak.work(minutes * 15)
            print(f"under load, {quarter + 1} of 4:", soak.service.usage(), flush=True)
        after = soak.at_rest()
        print(f"after {minutes:g} minutes:", after, dict(soak.counts))
        assert after.pop("kibibytes") <= before.pop("kibibytes") * MEMORY_SLACK
        assert all(after[name] <= before[name] for name in after) and after["leases"] == 0


if __name__ == "__main__":
    main()
