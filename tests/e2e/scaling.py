"""What ten times the input costs, in the service's own CPU time."""

import itertools
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from engine import Engine, prompt
from gateway import start_envoy
from harness import Kvatlas, Scene, call, eventually

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS = 2


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Scene(Path(folder)) as scene:
        engine, fresh = Engine(scene, remembers=False), itertools.count(1)
        flags = "--proxy-listen=127.0.0.1:0", "--ext-proc-listen=127.0.0.1:0", "--tokenize-timeout=1m"
        service = Kvatlas(scene, *flags, f"--worker={engine.url}", f"--tokenizer=m={TOKENIZER}")
        envoy, proxy = start_envoy(scene, service), f"http://{service.logged('proxying')['address']}"
        eventually(lambda: list(service.column("state").values()), ["idle"])
        api = scene.enter_context(closing(HTTPConnection(service.url.removeprefix("http://"))))

        def ask(method: str, path: str, body: object = None) -> None:
            api.request(method, path, None if body is None else json.dumps(body))
            response = api.getresponse()
            assert response.read() and response.status == 200

        def cost(step: Callable[[], object]) -> float:
            step()
            began, end, count = service.cpu_seconds(), time.monotonic() + SECONDS, 0
            while time.monotonic() < end:
                step()
                count += 1
            return (service.cpu_seconds() - began) / count

        def compare(name: str, usual: int, prepare: Callable[[int], Callable[[], object]]) -> None:
            small, large = (cost(prepare(size)) for size in (usual, 10 * usual))
            print(f"| {name} | {usual:,} | {small * 1e3:.2f} ms | {large / small:.1f}× |", flush=True)

        def score_ids(size: int) -> Callable[[], None]:
            tokens = prompt(0, size // 16)
            engine.serve(tokens)
            return lambda: ask("POST", "/v1/score", {"model": "m", "token_ids": tokens})

        def score_text(size: int) -> Callable[[], None]:
            return lambda: ask("POST", "/v1/score", {"model": "m", "prompt": f"Line {next(fresh)}. " * (size // 10)})

        def score_chat(size: int) -> Callable[[], None]:
            def step() -> None:
                messages = [{"role": "user", "content": f"Line {next(fresh)}."} for _ in range(size)]
                ask("POST", "/v1/score", {"model": "m", "messages": messages})

            return step

        def ingest(size: int) -> Callable[[], None]:
            def step() -> None:
                engine.clear()
                engine.serve(prompt(0, size // 16))
                eventually(lambda: list(service.column("last_seq").values()), [engine.last_seq()])

            return step

        def forward(url: str) -> Callable[[int], Callable[[], object]]:
            def prepare(size: int) -> Callable[[], object]:
                body = json.dumps({"model": "m", "prompt": [1], "user": "x" * size}).encode()
                return lambda: call("POST", f"{url}/v1/completions", body).json()["usage"]

            return prepare

        def list_workers(path: str) -> Callable[[int], Callable[[], None]]:
            def prepare(size: int) -> Callable[[], None]:
                for name in service.column("name"):
                    service.call("DELETE", f"/v1/workers/{name}")
                for number in range(size):
                    ask("PUT", f"/v1/workers/{number}", {"model": "m", "events": engine.events})
                eventually(lambda: set(service.column("state").values()), {"idle"})
                return lambda: ask("GET", path)

            return prepare

        print("| Work | Usual size | CPU | For ten times the size |\n|---|--:|--:|--:|")
        compare("Scoring ids that all hit, in tokens", 100_000, score_ids)
        compare("Scoring a new text, in bytes", 100_000, score_text)
        compare("Scoring a new chat, in messages", 1000, score_chat)
        compare("Ingesting a store, in tokens", 100_000, ingest)
        compare("Proxying a body, in bytes", 1_000_000, forward(proxy))
        compare("Picking for a body, in bytes", 1_000_000, forward(envoy))
        compare("`/metrics`, in workers", 80, list_workers("/metrics"))
        compare("`/v1/status`, in workers", 80, list_workers("/v1/status"))


if __name__ == "__main__":
    main()
