"""TLS and HTTP/2, with clients and servers that are not ours."""

import json
import socket
import ssl

import h2.connection
import h2.events
import httpx2 as httpx
import pytest

from engine import Engine, prompt
from harness import PATIENCE, Kvatlas, eventually, make_certificate

REQUEST = {"model": "m", "prompt": prompt(1, 4)}


def serving(scene, engine, *flags):
    service = Kvatlas(scene, f"--worker={engine.url}", "--proxy-listen=127.0.0.1:0", *flags)
    return service, service.logged("proxying")["address"]


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_tls_from_the_client_to_the_worker(scene, version):
    certificate, key = make_certificate(scene.folder, "all")
    flags = [f"--{port}-tls-{part}" for port in ("api", "proxy") for part in (f"cert={certificate}", f"key={key}")]
    service, proxy = serving(scene, Engine(scene, certificate=(certificate, key)), f"--ca-file={certificate}", *flags)
    trusting = ssl.create_default_context(cafile=certificate)
    client = scene.enter_context(httpx.Client(verify=trusting, http2=version == "HTTP/2", trust_env=False))
    eventually(lambda: client.get(f"https://{proxy}/health").status_code, 200)
    answer = client.post(f"https://{proxy}/v1/completions", json={**REQUEST, "stream": True})
    assert (answer.http_version, answer.text[-14:]) == (version, "data: [DONE]\n\n")
    api = service.url.replace("http:", "https:")
    question = {"model": "m", "token_ids": REQUEST["prompt"]}
    eventually(
        lambda: [it["cached_tokens"] for it in client.post(f"{api}/v1/score", json=question).json()["scores"]], [64]
    )
    for clear in (f"http://{proxy}/health", f"{service.url}/healthz"):
        with pytest.raises(httpx.TransportError):
            client.get(clear)


def test_a_worker_with_an_unknown_certificate_is_not_used(scene):
    service, _ = serving(scene, Engine(scene, certificate=make_certificate(scene.folder, "own")))
    eventually(lambda: "certificate" in json.dumps(service.call("GET", "/v1/workers").json()["workers"]))


def test_the_picker_takes_tls_without_a_certificate(scene):
    service = Kvatlas(scene, "--ext-proc-listen=127.0.0.1:0")
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, port = service.logged("picking endpoints")["address"].split(":")
    with context.wrap_socket(socket.create_connection((host, int(port)), PATIENCE)) as secure:
        assert secure.selected_alpn_protocol() == "h2"


class Multiplexer:
    """One connection of HTTP/2 in the clear. It gives no stream more than its first window."""

    def __init__(self, scene, address):
        host, port = address.split(":")
        self.socket = scene.enter_context(socket.create_connection((host, int(port)), PATIENCE))
        self.protocol = h2.connection.H2Connection()
        self.protocol.initiate_connection()
        self.protocol.increment_flow_control_window(1 << 30)

    def post(self, path, body, host="localhost"):
        stream = self.protocol.get_next_available_stream_id()
        head = {":method": "POST", ":scheme": "http", ":authority": host, ":path": path}
        self.protocol.send_headers(stream, list(head.items()))
        self.protocol.send_data(stream, json.dumps(body).encode(), end_stream=True)
        return stream

    def status(self, stream):
        while True:
            self.socket.sendall(self.protocol.data_to_send())
            received = self.socket.recv(1 << 16)
            assert received, "the connection has ended"
            for event in self.protocol.receive_data(received):
                assert not isinstance(event, h2.events.ConnectionTerminated), event
                if isinstance(event, h2.events.ResponseReceived) and event.stream_id == stream:
                    return int(dict(event.headers)[b":status"])


def test_clients_that_leave_or_do_not_read_spare_the_others_on_their_connection(scene):
    service, proxy = serving(scene, Engine(scene, remembers=False), "--ext-proc-listen=127.0.0.1:0")
    eventually(lambda: list(service.column("health").values()), ["healthy"])
    for address in (service.logged("picking endpoints")["address"], proxy):
        connection = Multiplexer(scene, address)
        for _ in range(200):
            connection.protocol.reset_stream(connection.post("/v1/completions", {}))
        assert connection.status(connection.post("/v1/completions", REQUEST)) == 200
    unread = {**REQUEST, "stream": True, "max_tokens": 400_000}
    assert {connection.status(connection.post("/v1/completions", unread)) for _ in range(8)} == {200}
    assert connection.status(connection.post("/v1/completions", REQUEST)) == 200
    connection.socket.close()
    eventually(lambda: service.metric("leases") + service.metric("request_bytes"), 0)


def test_http2_does_not_get_around_the_check_of_the_host(scene):
    connection = Multiplexer(scene, Kvatlas(scene).url.removeprefix("http://"))
    assert connection.status(connection.post("/v1/score", {}, host="site.invalid")) == 403
