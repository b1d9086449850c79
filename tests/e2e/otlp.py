"""A receiver of spans, which reads them with OpenTelemetry's own protocol classes."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from harness import Scene


class Receiver:
    def __init__(self, scene: Scene, protocol: str = "http/protobuf") -> None:
        self.exports: list[messages.ExportTraceServiceRequest] = []
        # The values of the header `key`.
        self.keys: set[str | None] = set()
        self.url = f"http://127.0.0.1:{self._serve_grpc(scene) if protocol == 'grpc' else self._serve_http(scene)}"
        settings = {"ENDPOINT": self.url, "PROTOCOL": protocol, "COMPRESSION": "gzip", "HEADERS": "key=a%20b"}
        self.env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
        self.env["OTEL_BSP_SCHEDULE_DELAY"] = "50"

    def _serve_grpc(self, scene: Scene) -> int:
        server = grpc.server(ThreadPoolExecutor(1))
        services.add_TraceServiceServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        scene.callback(server.stop, 0)
        return int(port)

    def Export(self, request: messages.ExportTraceServiceRequest, context: Any) -> messages.ExportTraceServiceResponse:
        self.keys.add(dict(context.invocation_metadata())["key"])
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    def _serve_http(self, scene: Scene) -> int:
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, format: str, *args: Any) -> None:
                pass

            def do_POST(self) -> None:
                assert self.path == "/v1/traces"
                body = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
                receiver.keys.add(self.headers["key"])
                receiver.exports.append(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        scene.callback(server.shutdown)
        return server.server_address[1]

    def spans_of(self, trace: str) -> list[Any]:
        """In the order in which they began."""
        scopes = (scope for export in self.exports for it in export.resource_spans for scope in it.scope_spans)
        spans = (span for scope in scopes for span in scope.spans if span.trace_id.hex() == trace)
        return sorted(spans, key=lambda it: it.start_time_unix_nano)
