"""Processes that end with their test, and plain HTTP."""

import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/chart"
BINARY = os.environ.get("BINARY", str(ROOT / "target/debug/kvatlas"))
# Only a failing test waits this long.
PATIENCE = 60


def eventually(observe: Callable[[], object], expected: object = True, patience: float = PATIENCE) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            observed = observe()
        except OSError as error:
            observed = error
        if observed == expected:
            return
        assert time.monotonic() < deadline, f"still {observed!r}, and not {expected!r}"
        time.sleep(0.02)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def await_port(port: int) -> None:
    eventually(lambda: socket.create_connection(("127.0.0.1", port)).close(), None)


def run(*command: str | Path, text: str | None = None) -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE * 2, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_certificate(folder: Path, name: str) -> tuple[Path, Path]:
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext basicConstraints=CA:FALSE"
    run(*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key)
    return certificate, key


@dataclass
class Answer:
    status: int
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def begin(
    method: str,
    url: str,
    body: Mapping[str, Any] | bytes | Iterable[bytes] | None = None,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
) -> http.client.HTTPConnection:
    """Sends a request, and leaves its answer unread."""
    parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=PATIENCE, context=tls)
        if tls
        else http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)
    )
    content = json.dumps(body).encode() if isinstance(body, Mapping) else body
    target = url.removeprefix(f"{parts.scheme}://{parts.netloc}")
    connection.request(method, target, content, {"content-type": "application/json", **(headers or {})})
    return connection


def call(*arguments: Any, **options: Any) -> Answer:
    connection = begin(*arguments, **options)
    try:
        response = connection.getresponse()
        return Answer(response.status, response.read())
    finally:
        connection.close()


class Scene(ExitStack):
    """A folder, and all that was started in it."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.logs: list[Path] = []

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name

    def start(self, *command: str | Path, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        self.logs.append(self.folder / f"{Path(command[0]).name}-{len(self.logs)}.log")
        with self.logs[-1].open("wb") as log:
            environment = {**os.environ, **(env or {})}
            process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, env=environment, process_group=0
            )
        self.callback(self.kill, process)
        return process

    @staticmethod
    def kill(process: subprocess.Popen[bytes]) -> None:
        """With its children."""
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def start_valkey(scene: Scene, *options: str, port: int | None = None) -> tuple[subprocess.Popen[bytes], int]:
    number = port or free_port()
    process = scene.start("valkey-server", "--bind", "127.0.0.1", "--port", str(number), "--save", "", *options)
    await_port(number)
    return process, number


class Kvatlas:
    """A running `kvatlas serve`."""

    def __init__(
        self,
        scene: Scene,
        *flags: str,
        listen: str = "127.0.0.1:0",
        token: str | None = None,
        env: Mapping[str, str] | None = None,
        binary: str = BINARY,
    ) -> None:
        environment = {**(env or {}), **({"KVATLAS_TOKEN": token} if token else {})}
        self.process = scene.start(binary, "serve", f"--listen={listen}", "--log-format=json", *flags, env=environment)
        self.log = scene.logs[-1]
        self.headers = {"authorization": f"Bearer {token}"} if token else {}
        self.url = f"http://{self.logged('listening')['address']}"

    def logged(self, message: str) -> Any:
        """Waits for a line with this message."""

        def lines() -> list[Any]:
            assert self.process.poll() is None, self.log.read_text()
            return [it for it in map(json.loads, self.log.read_text().split("\n")[:-1]) if it["message"] == message]

        eventually(lambda: bool(lines()))
        return lines()[0]

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        return call(method, self.url + path, body, self.headers)

    def column(self, field: str) -> dict[str, Any]:
        return {row["name"]: row[field] for row in self.call("GET", "/v1/workers").json()["workers"]}

    def fault(self, dependency: str) -> Any:
        return self.call("GET", "/v1/workers").json()["dependencies"].get(dependency, "unused")

    def scores(self, tokens: list[int]) -> dict[str, int]:
        answer = self.call("POST", "/v1/score", {"model": "m", "token_ids": tokens}).json()
        return {row["worker"]: row["cached_tokens"] for row in answer.get("scores", [])}

    def metric(self, series: str) -> float:
        lines = self.call("GET", "/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"kvatlas_{series} "))

    def stop(self) -> None:
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log.read_text()

    def usage(self) -> dict[str, float]:
        folder = Path(f"/proc/{self.process.pid}")
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        return {"kibibytes": int(status["RssAnon"].split()[0]), "descriptors": len(list((folder / "fd").iterdir()))}

    def cpu_seconds(self) -> float:
        # Linux's id for the clock of a whole process, as clock_getcpuclockid gives it.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def is_stopped(self) -> bool:
        return all(") T " in path.read_text() for path in Path(f"/proc/{self.process.pid}/task").glob("*/stat"))
