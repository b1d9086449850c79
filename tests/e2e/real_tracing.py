"""MLflow as a real receiver of OTLP, and one trace in it from a client through the proxy to vLLM."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from harness import ROOT, Scene, call, eventually, free_port, run

VENV = ROOT / "target/mlflow"
EXPERIMENT = {"x-mlflow-experiment-id": "0"}
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
READ = """import json, sys, mlflow
mlflow.set_tracking_uri(sys.argv[1])
trace = mlflow.get_trace(sys.argv[2], silent=True)
spans = sorted(trace.data.spans, key=lambda it: it.start_time_ns) if trace else []
print(json.dumps([{"name": it.name, "id": it.span_id, "parent": it.parent_id, **it.attributes} for it in spans]))"""


class Mlflow:
    def __init__(self, scene: Scene) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.traces_url = f"{self.url}/v1/traces"
        options = f"server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
        scene.start(VENV / "bin/mlflow", *options.split(), env=ENVIRONMENT)
        eventually(lambda: call("GET", f"{self.url}/health").status, 200, 180)
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_HEADERS": ",".join(f"{name}={value}" for name, value in EXPERIMENT.items()),
        }

    @contextmanager
    def client_span(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Gives its trace's id, and the headers for its request."""
        provider = TracerProvider()
        headers: dict[str, str] = {}
        provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(self.traces_url, headers=EXPERIMENT)))
        with provider.get_tracer("client").start_as_current_span("client") as span:
            TraceContextTextMapPropagator().inject(headers)
            yield f"{span.get_span_context().trace_id:032x}", headers

    def spans(self, trace: str) -> Any:
        variables = (f"{name}={value}" for name, value in ENVIRONMENT.items())
        return json.loads(
            run("env", *variables, VENV / "bin/python", "-c", READ, self.url, f"tr-{trace}").splitlines()[-1]
        )

    def check(self, trace: str, model: str, delivered: int) -> None:
        request, attempt = "POST /v1/chat/completions", f"chat {model}"
        parents = {
            "client": None,
            request: "client",
            "tokenize": request,
            "decide": request,
            attempt: request,
            "llm_request": attempt,
        }

        def tree() -> dict[str, str | None]:
            spans = self.spans(trace)
            names = {it["id"]: it["name"] for it in spans}
            return {it["name"]: names.get(it["parent"]) for it in spans}

        eventually(tree, parents, 120)
        spans = {it["name"]: it for it in self.spans(trace)}
        hits = [
            spans[attempt][key] for key in ("kvatlas.predicted_cached_tokens", "gen_ai.usage.cache_read.input_tokens")
        ]
        print(f"trace: {parents}; predicted and delivered {hits}", flush=True)
        assert hits == [delivered] * 2 and delivered > 0 and "Shelf" not in str(spans)
