"""The spans of the proxy, the picker and the API."""

import pytest

from engine import Engine, prompt
from gateway import start_envoy
from harness import BINARY, Kvatlas, begin, call, eventually, free_port
from otlp import Receiver

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CONTINUED = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "own=1"}


def await_spans(receiver, *names, trace=TRACE):
    eventually(lambda: tuple(it.name for it in receiver.spans_of(trace)), names)
    return receiver.spans_of(trace)


def attributes(owner):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}


def start(scene, receiver, *engines, flags=(), env=None):
    listen = "--proxy-listen=127.0.0.1:0", "--ext-proc-listen=127.0.0.1:0", "--shutdown-delay=0s"
    workers = (f"--worker={it.url}" for it in engines)
    service = Kvatlas(
        scene, *listen, *workers, f"--tokenizer=m={scene.folder}", *flags, env={**receiver.env, **(env or {})}
    )
    eventually(lambda: list(service.column("health").values()), ["healthy"] * len(engines))
    eventually(lambda: set(service.column("state").values()), {"idle"})
    return service, f"http://{service.logged('proxying')['address']}/v1/completions"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_clients_trace_goes_through_each_attempt_to_the_engine(scene, protocol):
    receiver, ill, well, tokens = Receiver(scene, protocol), Engine(scene), Engine(scene), prompt(1, 64)
    service, url = start(scene, receiver, ill, well)
    ill.serve(tokens)
    well.serve(tokens[:33])
    eventually(lambda: sorted(service.scores(tokens).values()), [32, 1024])
    ill.refuses_with = 500
    assert call("POST", url, {"model": "m", "prompt": tokens, "stream": True}, CONTINUED).status == 200

    attempt = "decide", "text_completion m"
    request, decision, failed, _, answered = await_spans(receiver, "POST /v1/completions", *attempt, *attempt)
    assert request.parent_span_id.hex() == CALLER and attributes(request)["http.response.status_code"] == 200
    assert {it.parent_span_id for it in (decision, failed, answered)} == {request.span_id}
    assert attributes(decision)["kvatlas.predicted_cached_tokens"] == 1024
    assert (failed.status.code, answered.status.code) == (failed.status.STATUS_CODE_ERROR, 0)
    assert attributes(answered).items() >= {
        ("gen_ai.operation.name", "text_completion"),
        ("gen_ai.provider.name", "vllm"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.usage.input_tokens", 1025),
        ("gen_ai.usage.cache_read.input_tokens", 32),
        ("kvatlas.predicted_cached_tokens", 32),
        ("kvatlas.worker", well.address),
    }
    assert attributes(answered)["gen_ai.response.time_to_first_chunk"] > 0
    for engine, span in ((ill, failed), (well, answered)):
        headers = engine.seen[-1].headers
        assert (headers.get_all("traceparent"), headers["tracestate"]) == (
            [f"00-{TRACE}-{span.span_id.hex()}-01"],
            "own=1",
        )
    resource = attributes(receiver.exports[0].resource_spans[0].resource)
    assert (resource["service.name"], receiver.keys) == ("kvatlas", {"a b"})


def test_a_trace_is_begun_shows_the_wait_and_holds_no_prompt_and_the_last_spans_are_sent(scene):
    receiver, engine = Receiver(scene), Engine(scene)
    service, url = start(
        scene, receiver, engine, env={"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "ours"}
    )
    held = begin("POST", url, {"model": "m", "prompt": prompt(1, 600), "stream": True}, {"x-hold": "1"})
    eventually(lambda: engine.running, 1)
    waiting = begin("POST", f"{url}?secret", {"model": "secret", "prompt": "a secret"}, {"traceparent": "nonsense"})
    eventually(lambda: len(service.call("GET", "/v1/status").json()["queues"][0]["waiting"]), 1)
    engine.may_begin.set()
    engine.may_end.set()
    assert [it.getresponse().read() and True for it in (held, waiting)] == [True, True]
    call("POST", url.replace("completions", "secret"), {})
    service.stop()

    trace = engine.seen[-1].headers["traceparent"].split("-")[1]
    request, _, wait, *_ = await_spans(
        receiver, "POST /v1/completions", "tokenize", "wait", "decide", "text_completion m", trace=trace
    )
    assert request.parent_span_id == b"" and attributes(wait)["kvatlas.wait.reason"] == "prefill"
    assert "secret" not in str(receiver.exports)
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "ours"


def test_the_picker_and_the_api_continue_a_trace(scene):
    receiver, engine = Receiver(scene), Engine(scene)
    service, _ = start(scene, receiver, engine)
    url = f"{start_envoy(scene, service)}/v1/completions"
    assert call("POST", url, {"model": "m", "prompt": prompt(1, 2)}, CONTINUED).status == 200
    *_, attempt = await_spans(receiver, "pick", "decide", "text_completion m")
    assert engine.seen[-1].headers["traceparent"] == f"00-{TRACE}-{attempt.span_id.hex()}-01"
    assert attributes(attempt)["gen_ai.usage.input_tokens"] == 33

    engine.refuses_with = 503
    assert call("POST", url, {"model": "m", "prompt": [1]}).status == 503
    assert len({it.headers["traceparent"].split("-")[1] for it in engine.seen}) == 2 and len(engine.seen) == 5

    receiver.exports.clear()
    assert call("POST", f"{service.url}/v1/route", {"model": "m", "prompt": "a"}, CONTINUED).status == 200
    await_spans(receiver, "POST /v1/route", "tokenize", "decide")


@pytest.mark.parametrize(
    "variable", ["OTEL_SDK_DISABLED=true", "OTEL_TRACES_EXPORTER=none", "OTEL_EXPORTER_OTLP_ENDPOINT="]
)
def test_without_tracing_a_clients_header_passes_as_it_is(scene, variable):
    receiver, engine = Receiver(scene), Engine(scene)
    service, url = start(scene, receiver, engine, env=dict([variable.split("=")]))
    call("POST", url, {"model": "m", "prompt": [1]}, CONTINUED)
    service.stop()
    assert engine.seen[-1].headers["traceparent"] == CONTINUED["traceparent"] and not receiver.exports


def test_a_receiver_that_is_down_costs_no_request_and_a_wrong_variable_is_named(scene):
    receiver, engine = Receiver(scene), Engine(scene)
    service, url = start(
        scene, receiver, engine, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    )
    assert {call("POST", url, {"model": "m", "prompt": [1]}).status for _ in range(20)} == {200}
    service.stop()
    refused = scene.start(
        BINARY, "serve", "--listen=127.0.0.1:0", env={**receiver.env, "OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"}
    )
    assert refused.wait() == 2 and "OTEL_EXPORTER_OTLP_PROTOCOL" in scene.logs[-1].read_text()
