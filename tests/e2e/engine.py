"""A stand-in for vLLM: its HTTP routes, a cache that evicts only when told, and its events over real libzmq."""

import json
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgpack
import zmq

from harness import PATIENCE, Scene

BLOCK = 16


def prompt(first: int, blocks: int) -> list[int]:
    """Whole blocks, and one more token."""
    return list(range(first, first + BLOCK * blocks + 1))


@dataclass
class Seen:
    headers: Message
    body: bytes
    answer: bytes = b""


class Engine:
    def __init__(
        self,
        scene: Scene,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        events_port: int | None = None,
        dials: str | None = None,
        topic: str = "",
        remembers: bool = True,
        certificate: tuple[Path, Path] | None = None,
    ) -> None:
        """With `events_port` it is an old release, which does not tell its sockets."""
        self.seen: deque[Seen] = deque(maxlen=None if remembers else 0)
        self.tokenize: Callable[[Any], list[int]] = lambda _: []
        # A request with the header x-hold waits for these, before and after its first token.
        self.may_begin, self.may_end = threading.Event(), threading.Event()
        self.running, self.hangs_up_on_get = 0, False
        self.stream_seconds, self.refuses_with, self.is_silent = 0.0, 0, False
        # What it says of itself. It does not keep to that size.
        self.health_status, self.blocks, self.rank = 200, 0, 0
        self._cache: set[int] = set()
        # It keeps few, so that a late replica is exact only by a warm start.
        self._batches: deque[tuple[int, bytes]] = deque(maxlen=8)
        self._lock, self._topic, self._is_open = threading.Lock(), topic.encode(), True
        self._tells_sockets = events_port is None
        context: zmq.SyncContext = zmq.Context.instance()
        self._publisher, self._replayer = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self._publisher.bind(f"tcp://{host}:{events_port or 0}")
        self._replayer.bind(f"tcp://{host}:{events_port + 1 if events_port else 0}")
        self.events, self.replay = (it.getsockopt_string(zmq.LAST_ENDPOINT) for it in (self._publisher, self._replayer))
        if dials:
            self._publisher.connect(dials)
            assert self._publisher.poll(PATIENCE * 1000)
        self._server = _Server((host, port), self)
        self.address = f"{host}:{self._server.server_address[1]}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*certificate)
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._replaying = threading.Thread(target=self._answer_replays)
        self._replaying.start()
        threading.Thread(target=self._server.serve_forever, args=(0.02,)).start()
        scene.callback(self.close)

    def close(self) -> None:
        """Its requests under way go on to their end."""
        self._is_open = False
        self.may_begin.set()
        self.may_end.set()
        self._server.shutdown()
        self._server.server_close()
        self._replaying.join()
        with self._lock:
            self._publisher.close(0)
        self._replayer.close(0)

    def _answer_replays(self) -> None:
        while self._is_open:
            if self._replayer.poll(20):
                client, _, first = self._replayer.recv_multipart()
                with self._lock:
                    kept = [(seq, batch) for seq, batch in self._batches if seq >= int.from_bytes(first)]
                for seq, batch in [*kept, (2**64 - 1, b"")]:
                    self._replayer.send_multipart([client, b"", self._topic, seq.to_bytes(8), batch])

    def serve(self, tokens: list[int]) -> int:
        """Caches a prompt, and returns its hit."""
        blocks = (tuple(tokens[end - BLOCK : end]) for end in range(BLOCK, len(tokens) + 1, BLOCK))
        hashes = list(accumulate(blocks, lambda parent, block: hash((parent, block)) % 2**64, initial=0))[1:]
        with self._lock:
            held = sum(it in self._cache for it in hashes)
            if held < len(hashes) and self._is_open:
                self._cache.update(hashes)
                event = {
                    "type": "BlockStored",
                    "block_hashes": hashes[held:],
                    "parent_block_hash": hashes[held - 1] if held else None,
                    "token_ids": tokens[held * BLOCK : len(hashes) * BLOCK],
                    "block_size": BLOCK,
                    "medium": "GPU",
                }
                self._publish(event)
        return BLOCK * min(held, max(len(tokens) - 1, 0) // BLOCK)

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()
            self._publish({"type": "AllBlocksCleared"})

    def _publish(self, event: Any) -> None:
        seq, batch = self._batches[-1][0] + 1 if self._batches else 0, msgpack.packb([time.time(), [event], self.rank])
        self._batches.append((seq, batch))
        self._publisher.send_multipart([self._topic, seq.to_bytes(8), batch])

    def last_seq(self) -> int | None:
        return self._batches[-1][0] if self._batches else None

    def describe(self, path: str) -> str | None:
        pages = {
            "/health": "",
            "/metrics": f'vllm:num_requests_running{{engine="0"}} {self.running}\n'
            'vllm:num_requests_waiting{engine="0"} 0\n'
            f'vllm:cache_config_info{{block_size="{BLOCK}",num_gpu_blocks="{self.blocks}"}} 1\n',
            "/v1/models": json.dumps({"data": [{"id": "m", "owned_by": "vllm"}]}),
        }
        if self._tells_sockets:
            source = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": self.events}
            pages["/kv_event_sources"] = json.dumps({"0": {**source, "replay_endpoint": self.replay}})
        return pages.get(path)

    def complete(self, request: Any, is_held: bool) -> Iterator[str]:
        tokens = request["prompt"] if isinstance(request.get("prompt"), list) else self.tokenize(request)
        if is_held:
            self.may_begin.wait(PATIENCE)
        usage = {"prompt_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": self.serve(tokens)}}
        last = json.dumps(
            {"choices": [{"text": "é" * request.get("max_tokens", 1), "finish_reason": "length"}], "usage": usage}
        )
        if not request.get("stream"):
            yield last
            return
        yield 'data: {"choices":[{"text":"first"}]}\n\n'
        time.sleep(self.stream_seconds)
        if is_held:
            self.may_end.wait(PATIENCE)
        yield f"data: {last}\n\n"
        yield "data: [DONE]\n\n"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, address: tuple[str, int], engine: Engine) -> None:
        super().__init__(address, _Handler)
        self.engine = engine


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        # Clients are free to leave.
        with suppress(ConnectionError):
            super().handle()
            if isinstance(self.connection, ssl.SSLSocket):
                # Without the notice, an answer that ends with its connection cannot be told from a broken one.
                with suppress(OSError):
                    self.connection.unwrap()

    def _begin(self, status: int, kind: str = "application/json") -> None:
        self.wfile.write(f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\nconnection: close\r\n\r\n".encode())

    def _body(self) -> bytes:
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_GET(self) -> None:
        if self.server.engine.hangs_up_on_get:
            return
        if self.server.engine.is_silent:
            self.server.engine.may_end.wait(PATIENCE)
        page = self.server.engine.describe(self.path)
        self._begin(404 if page is None else self.server.engine.health_status if self.path == "/health" else 200)
        self.wfile.write((page or "").encode())

    def do_POST(self) -> None:
        engine, seen = self.server.engine, Seen(self.headers, self._body())
        if self.path.endswith(("/tokenize", "/render")):
            return self._begin(404)
        engine.seen.append(seen)
        try:
            request = json.loads(seen.body)
        except ValueError:
            return self._begin(400)
        if engine.refuses_with:
            return self._begin(engine.refuses_with)
        engine.running += 1
        try:
            for piece in engine.complete(request, "x-hold" in self.headers):
                if not seen.answer:
                    self._begin(200, "text/event-stream" if request.get("stream") else "application/json")
                seen.answer += piece.encode()
                self.wfile.write(piece.encode())
        finally:
            engine.running -= 1
