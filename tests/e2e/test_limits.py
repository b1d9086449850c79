"""Too much input under a memory cap, clients that stall, disks that fill up, and SIGKILL."""

import json
import resource
import signal
import socket
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPResponse

import httpx2 as httpx
import pytest

from engine import Engine, prompt
from gateway import start_envoy
from harness import BINARY, PATIENCE, Kvatlas, begin, call, eventually, run

MEBIBYTE = 1 << 20


def send(scene, url, path, length, body=b""):
    """Announces a body, and sends only what is given of it."""
    host, port = url.removeprefix("http://").split(":")
    client = scene.enter_context(socket.create_connection((host, int(port)), PATIENCE))
    client.sendall(f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode() + body)
    return client


def refusal(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, json.loads(response.read())["error"]["code"]


def serving(scene, *flags):
    engine = Engine(scene)
    service = Kvatlas(scene, f"--worker={engine.url}", "--threads=1", *flags)
    eventually(lambda: list(service.column("state").values()), ["idle"])
    return engine, service


def test_too_much_is_refused_clearly_under_a_memory_cap(scene):
    engine, service = serving(scene, "--proxy-listen=127.0.0.1:0", "--ext-proc-listen=127.0.0.1:0")
    proxy, gateway = f"http://{service.logged('proxying')['address']}", start_envoy(scene, service)
    resource.prlimit(service.process.pid, resource.RLIMIT_DATA, (384 * MEBIBYTE, 384 * MEBIBYTE))
    for url, path in ((service.url, "/v1/score"), (proxy, "/v1/completions")):
        assert refusal(send(scene, url, path, 1 << 40)) == (413, "too_large")
    ids, many = b"0," * 16_000_000, b'"a",' * 8_000_000
    members = b"".join(b'"%d":0,' % number for number in range(2_000_000))
    for url, body, status, words in (
        (f"{service.url}/v1/score", b'{"model":"m","token_ids":[%b0]}' % ids, 413, b"2097152 tokens"),
        (f"{service.url}/v1/score", b'{"model":"m","\\u0074oken_ids":[%b0]}' % ids, 413, b"2097152 tokens"),
        (f"{service.url}/v1/score", b'{"model":"m","workers":[%b"a"]}' % many, 400, b"16384 items"),
        (f"{service.url}/v1/score", b'{"model":"m","mm":' + b"[" * 10_000_000, 400, b"mm"),
        (f"{service.url}/query", b'{"model_name":"m","token_ids":[%b0]}' % ids, 413, b"2097152 tokens"),
        (f"{service.url}/query_by_hash", b'{"model_name":"m","block_hashes":[%b0]}' % ids[:8_000_000], 404, b"group"),
        (f"{proxy}/v1/completions", b'{%b"kv_hints":1}' % members, 400, b"1024 fields"),
        (f"{gateway}/v1/completions", b'{"model":"m","prompt":[%b0]}' % ids[:5_000_000], 413, b"2097152 tokens"),
        (f"{gateway}/v1/completions", b" " * (33 * MEBIBYTE), 413, b"longer than"),
    ):
        answer = call("POST", url, body)
        assert (answer.status, words in answer.body) == (status, True), answer
    engine.serve(prompt(1, 2))
    eventually(lambda: service.scores(prompt(1, 2)), {engine.address: 32})


def test_stalled_clients_hold_up_nobody_and_are_dropped(scene):
    engine, service = serving(scene, "--proxy-listen=127.0.0.1:0", "--request-memory=256MiB")
    proxy, before = f"http://{service.logged('proxying')['address']}", service.usage()["descriptors"]
    slow = [send(scene, service.url, "/v1/score", 99, b"{") for _ in range(200)]
    slow.append(send(scene, proxy, "/v1/completions", 99, b"{"))
    request = json.dumps({"model": "m", "prompt": [1], "stream": True, "max_tokens": 4_000_000}).encode()
    deaf = send(scene, proxy, "/v1/completions", len(request), request)

    def stall_large_bodies():
        with suppress(ConnectionError):
            slow.append(send(scene, service.url, "/v1/score", 32 * MEBIBYTE, b" " * (15 * MEBIBYTE)))
        return service.metric('api_errors_total{code="overloaded"}') > 0 or len(slow) > 240

    eventually(stall_large_bodies)
    engine.serve(prompt(1, 2))
    eventually(lambda: service.scores(prompt(1, 2)), {engine.address: 32})
    assert call("POST", f"{proxy}/v1/completions", {"model": "m", "prompt": [1]}).status == 200
    # Once they have had their time, stalled uploads give way even to a large request.
    large = {"model": "m", "prompt": [1], "padding": " " * (30 * MEBIBYTE)}
    eventually(lambda: call("POST", f"{proxy}/v1/completions", large).status, 200, patience=20)
    assert {refusal(client) for client in slow} <= {(408, "body_timeout"), (503, "overloaded")}
    assert refusal(send(scene, proxy, "/v1/completions", 99, b"{")) == (408, "body_timeout")
    deaf.close()
    eventually(lambda: service.metric("leases") == 0 and service.usage()["descriptors"] <= before)


def test_stalled_uploads_at_the_gateway_leave_room_for_ordinary_requests(scene):
    _, service = serving(scene, "--ext-proc-listen=127.0.0.1:0", "--request-memory=256MiB")
    gateway = start_envoy(scene, service)

    def refusals():
        return service.metric('picks_total{outcome="overloaded"}')

    # Smaller ones take the room that is left.
    for size, most in ((16 * MEBIBYTE, 24), (MEBIBYTE, 100), (MEBIBYTE // 4, 100)):
        before = refusals()
        for _ in range(most):
            if refusals() > before:
                break
            with suppress(ConnectionError):
                send(scene, gateway, "/v1/completions", 32 * MEBIBYTE, b" " * size)
        # Envoy takes uploads faster than it passes them on.
        eventually(lambda: refusals() > 0)
    assert call("POST", f"{gateway}/v1/completions", {"model": "m", "prompt": prompt(1, 900)}).status == 200


def test_long_prompts_and_unread_answers_fit_under_a_memory_cap(scene):
    engine, service = serving(scene, "--proxy-listen=127.0.0.1:0", "--request-memory=96MiB")
    proxy = f"http://{service.logged('proxying')['address']}"
    resource.prlimit(service.process.pid, resource.RLIMIT_DATA, (256 * MEBIBYTE, 256 * MEBIBYTE))

    def begin_many(count, **fields):
        request = {"model": "m", "prompt": [1], **fields}
        return [
            scene.enter_context(closing(begin("POST", f"{proxy}/v1/completions", request, hold))) for _ in range(count)
        ]

    # Together their prompts, and then their answers, are larger than the cap.
    hold, padding = {"x-hold": "1"}, " " * (4 * MEBIBYTE)
    waiting = begin_many(80, stream=True, padding=padding)
    eventually(lambda: engine.running + service.metric('proxy_requests_total{outcome="overloaded"}'), 80)
    assert 10 < engine.running < 24
    engine.may_begin.set()
    assert {it.getresponse().status for it in waiting} == {200, 503}
    assert {begin_many(1, stream=True, padding=padding)[0].getresponse().status for _ in range(80)} == {200}
    assert {it.getresponse().status for it in begin_many(20, max_tokens=3 * MEBIBYTE)} == {200}


def test_a_lack_of_descriptors_is_a_refusal_and_blames_no_worker(scene):
    _, service = serving(scene, "--proxy-listen=127.0.0.1:0")
    proxy = scene.enter_context(
        httpx.Client(base_url=f"http://{service.logged('proxying')['address']}", trust_env=False)
    )
    eventually(lambda: proxy.get("/health").status_code, 200)
    limits = resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    # For longer than two rounds of probes.
    for _ in range(12):
        answer = proxy.post("/v1/completions", json={"model": "m", "prompt": [1]})
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "overloaded")
        time.sleep(0.5)
    resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, limits)
    assert proxy.post("/v1/completions", json={"model": "m", "prompt": [1]}).status_code == 200
    assert "unhealthy" not in service.log.read_text() and "ejected" not in service.log.read_text()


def fill(engine, service, first, prompts):
    for number in range(first, first + prompts):
        engine.serve(prompt(number * 5000, 256))
    eventually(lambda: service.column("last_seq"), {engine.address: engine.last_seq()})


def limit_files(process, size):
    """The limit is a disk that is full, and any user may set it."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_keeps_the_last_snapshot_and_the_capture_goes_on(scene):
    snapshot, capture = scene.folder / "state/snapshot.kvatlas", scene.folder / "fleet.kvcap"
    engine, service = serving(scene, "--state-dir=state", "--snapshot-interval=50ms", f"--record={capture}")
    fill(engine, service, 0, 2)
    eventually(lambda: snapshot.stat().st_size > 8000)
    limit_files(service.process, 100_000)
    fill(engine, service, 2, 40)
    assert "cannot save a snapshot" in service.logged("the last snapshot stays")["error"]
    eventually(lambda: service.metric("record_losses_total") > 0)
    # A query that follows lost batches must not count as wrong.
    service.logged("the capture is being written again")
    assert service.scores(prompt(41 * 5000, 256)) == {engine.address: 4096}
    (scene.folder / "copy").mkdir()
    (scene.folder / "copy/snapshot.kvatlas").write_bytes(snapshot.read_bytes())
    assert Kvatlas(scene, "--state-dir=copy", f"--worker={engine.url}").logged("restored from disk")["streams"] == 1

    limit_files(service.process, resource.RLIM_INFINITY)
    size, more = capture.stat().st_size, iter(range(50, 5000))
    eventually(
        lambda: fill(engine, service, next(more), 1) or min(snapshot.stat().st_size, capture.stat().st_size) > 2 * size
    )
    service.process.terminate()
    assert service.process.wait() == 1
    assert json.loads(run(BINARY, "replay", capture, "--check", "--json"))["wrong"] == 0


def test_record_says_that_its_disk_is_full(scene):
    engine = Engine(scene)
    recorder = scene.start(BINARY, "record", "fleet.kvcap", f"--worker={engine.url}")
    eventually(lambda: "connected" in scene.logs[0].read_text())
    limit_files(recorder, 20_000)
    for number in range(20):
        engine.serve(prompt(number * 5000, 256))
    eventually(lambda: "File too large" in scene.logs[0].read_text())
    recorder.terminate()
    assert recorder.wait() == 1 and "is not whole" in scene.logs[0].read_text()
    assert subprocess.run([BINARY, "inspect", "fleet.kvcap"], cwd=scene.folder, check=False).returncode == 0


@pytest.mark.parametrize("attempt", range(3))
def test_sigkill_during_a_snapshot_leaves_the_one_before(scene, attempt):
    engine, service = serving(scene, "--state-dir=state", "--snapshot-interval=1ms")
    fill(engine, service, 0, 50 * (attempt + 1))
    blocks, state = service.column("blocks"), scene.folder / "state"
    whole = len(service.call("GET", "/v1/snapshot").body)
    eventually(lambda: (state / "snapshot.kvatlas").stat().st_size, whole)

    def catch_it_writing():
        service.process.send_signal(signal.SIGCONT)
        eventually((state / "snapshot.unfinished").exists)
        service.process.send_signal(signal.SIGSTOP)
        eventually(service.is_stopped)
        return (state / "snapshot.unfinished").exists()

    eventually(catch_it_writing)
    service.process.kill()
    service.process.wait()
    again = Kvatlas(scene, "--state-dir=state", f"--worker={engine.url}")
    eventually(lambda: (again.column("state"), again.column("blocks")), ({engine.address: "exact"}, blocks))
    again.stop()
    assert sorted(path.name for path in state.iterdir()) == ["lock", "snapshot.kvatlas"]
