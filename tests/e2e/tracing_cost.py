"""The proxy's CPU time for a request with tracing off and on. An argument names another build to compare with."""

import statistics
import sys
import tempfile
from pathlib import Path

from engine import Engine, prompt
from harness import BINARY, Kvatlas, Scene, call, eventually
from otlp import Receiver

ROUNDS, REQUESTS = 9, 1000


def measure(scene: Scene) -> None:
    engine, request = Engine(scene, remembers=False), {"model": "m", "prompt": prompt(1, 64), "stream": True}
    flags = "--proxy-listen=127.0.0.1:0", f"--worker={engine.url}", f"--tokenizer=m={scene.folder}"
    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": Receiver(scene).url, "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    services = {binary: Kvatlas(scene, *flags, binary=binary) for binary in sys.argv[1:] or [BINARY]}
    services |= {"off": Kvatlas(scene, *flags), "on": Kvatlas(scene, *flags, env=exporting)}
    urls = [f"http://{it.logged('proxying')['address']}/v1/completions" for it in services.values()]
    eventually(lambda: {call("POST", url, request).status for url in urls}, {200})
    rounds = []
    for _ in range(ROUNDS):
        before = [it.cpu_seconds() for it in services.values()]
        # In turn, so that all meet the same noise.
        for url in urls * REQUESTS:
            assert call("POST", url, request).status == 200
        rounds.append([it.cpu_seconds() - was for it, was in zip(services.values(), before)])
    for at, name in enumerate(services):
        ratios, micros = [it[at] / it[0] for it in rounds], statistics.median(it[at] for it in rounds) * 1e6 / REQUESTS
        print(f"{name}: {micros:.0f} µs, {statistics.median(ratios):.3f}× ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Scene(Path(folder)) as scene:
        measure(scene)
