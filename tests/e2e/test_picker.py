"""The picker before a gRPC client, for what Envoy's HTTP/1 side cannot be made to send."""

import json
import shutil
import socket

import grpc
import pytest
from envoy.config.core.v3.base_pb2 import HeaderMap, HeaderValue
from envoy.service.ext_proc.v3.external_processor_pb2 import HttpBody, HttpHeaders, HttpTrailers, ProcessingRequest
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from engine import Engine
from harness import PATIENCE, Kvatlas, eventually, make_certificate

READINESS = ("", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor")
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
BODY = json.dumps({"model": "m", "prompt": [1, 2]}).encode()
# As an old gateway sends them: in `value`, and with no word of its body modes.
HEADERS = ProcessingRequest(
    request_headers=HttpHeaders(headers=HeaderMap(headers=[HeaderValue(key=":path", value="/pool/v1/completions")]))
)


def start(scene, *flags):
    service = Kvatlas(scene, "--ext-proc-listen=127.0.0.1:0", *flags)
    return service, service.logged("picking endpoints")["address"]


def is_serving(channel, name):
    answer = HealthStub(channel).Check(HealthCheckRequest(service=name), timeout=PATIENCE)
    return answer.status == HealthCheckResponse.SERVING


def converse(scene, flags, messages):
    engine = Engine(scene)
    service, address = start(scene, f"--worker={engine.url}", *flags)
    eventually(lambda: list(service.column("state").values()), ["idle"])
    with grpc.insecure_channel(address, OPTIONS) as channel:
        replies = list(ExternalProcessorStub(channel).Process(iter(messages), timeout=PATIENCE))
    eventually(lambda: service.metric("leases"), 0)
    return engine, service, replies


def test_readiness_waits_for_the_warm_start_and_liveness_does_not(scene):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        _, address = start(scene, f"--peer=http://127.0.0.1:{mute.getsockname()[1]}", "--peer-timeout=5m")
        channel = scene.enter_context(grpc.insecure_channel(address, OPTIONS))
        assert is_serving(channel, "liveness") and not any(is_serving(channel, name) for name in READINESS)
    eventually(lambda: all(is_serving(channel, name) for name in READINESS))
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        is_serving(channel, "other")


def test_trailers_end_a_body(scene):
    pieces = [ProcessingRequest(request_body=HttpBody(body=piece)) for piece in (BODY[:5], BODY[5:])]
    engine, service, replies = converse(
        scene, [], [HEADERS, *pieces, ProcessingRequest(request_trailers=HttpTrailers())]
    )
    assert [it.WhichOneof("response") for it in replies] == ["request_headers", "request_body", "request_trailers"]
    choice, echo = replies[0].request_headers.response, replies[1].request_body.response.body_mutation.streamed_response
    assert (
        choice.clear_route_cache and choice.header_mutation.set_headers[0].header.raw_value.decode() == engine.address
    )
    assert replies[0].dynamic_metadata["envoy.lb"]["x-gateway-destination-endpoint"] == engine.address
    assert (echo.body, echo.end_of_stream) == (BODY, False)
    assert service.metric('picks_total{outcome="by_prompt"}') == 1


@pytest.mark.parametrize(("mode", "chooses_in"), [("buffered", 1), ("streamed", 0)])
def test_a_flag_names_the_mode_of_a_gateway_that_does_not(scene, mode, chooses_in):
    body = ProcessingRequest(request_body=HttpBody(body=BODY, end_of_stream=True))
    _, _, replies = converse(scene, [f"--ext-proc-request-body={mode}"], [HEADERS, body])
    assert [it.HasField("dynamic_metadata") for it in replies] == [chooses_in == 0, chooses_in == 1]
    assert not replies[1].request_body.response.HasField("body_mutation")


def test_an_endless_body_is_refused(scene):
    _, _, replies = converse(scene, [], [HEADERS, *[ProcessingRequest(request_body=HttpBody(body=b" " * 2**20))] * 33])
    assert [it.immediate_response.status.code for it in replies] == [413]


def test_a_renewed_certificate_is_taken_and_a_broken_one_is_not(scene):
    current, renewed = (make_certificate(scene.folder, name) for name in ("current", "renewed"))
    service, address = start(scene, f"--ext-proc-cert={current[0]}", f"--ext-proc-key={current[1]}")
    old, new = current[0].read_bytes(), renewed[0].read_bytes()

    def presents(certificate):
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate), OPTIONS) as channel:
            try:
                return is_serving(channel, "liveness")
            except grpc.RpcError:
                return False

    shutil.copy(renewed[0], current[0])
    eventually(lambda: presents(old) and "not a certificate and its key" in str(service.fault("certificate")))
    shutil.copy(renewed[1], current[1])
    eventually(lambda: presents(new))
    assert service.fault("certificate") is None and not presents(old)
