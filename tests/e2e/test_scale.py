"""Many workers and many clients."""

import json
import resource
import socket
import time
from collections import Counter
from contextlib import ExitStack

import harness
from engine import Engine, prompt
from harness import BINARY, PATIENCE, Kvatlas, eventually, free_port


def test_more_streams_than_have_room_for_a_replay_socket_stay_exact_through_a_restart(scene, monkeypatch):
    launcher = scene.write("limited", f'#!/bin/sh\nulimit -n 400 && exec {BINARY} "$@"\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(harness, "BINARY", launcher)
    engine, service = Engine(scene, "127.0.2.1", events_port=15557), Kvatlas(scene)
    for name in range(250):
        service.call("PUT", f"/v1/workers/{name}", {"model": "m", "events": engine.events, "replay": engine.replay})
    for first in (1000, 2000):
        engine.serve(prompt(first, 2))
        eventually(lambda: Counter(service.column("state").values()), {"exact": 250})
        assert (len(service.scores(prompt(first, 2))), service.scores(prompt(first - 1000, 2))) == (250, {})
        engine.close()
        eventually(lambda: Counter(service.column("state").values()), {"down": 250})
        engine = Engine(scene, "127.0.2.1", events_port=15557)


def test_a_large_fleet_is_asked_seldom_except_where_another_router_is_at_work(scene):
    quiet, busy, asked = Engine(scene), Engine(scene), Counter()
    for engine in (quiet, busy):

        def describe(path, engine=engine, usual=engine.describe):
            asked[engine, path.partition("?")[0]] += 1
            return usual("/metrics" if path.startswith("/metrics/?name[]=") else path)

        engine.describe = describe
    service = Kvatlas(scene, "--load-interval=250ms", f"--worker={quiet.url}", f"--worker={busy.url}")
    for name in range(480):
        absent = {"model": "other", "url": "http://127.0.0.1:1", "events": "tcp://127.0.0.1:1"}
        service.call("PUT", f"/v1/workers/{name}", absent)
    eventually(lambda: [service.column("state")[it.address] for it in (quiet, busy)], ["idle"] * 2)
    lease = service.call("POST", "/v1/route", {"model": "m", "token_ids": [1]}).json()["lease"]
    service.call("DELETE", f"/v1/leases/{lease}")
    time.sleep(1)

    asked.clear()
    busy.running = 3
    busy.serve(prompt(1, 100))
    eventually(lambda: asked[busy, "/metrics/"] >= 20)
    assert service.column("load")[busy.address]["other_requests"] == 3
    assert (asked[quiet, "/metrics/"] <= 10, asked[busy, "/metrics"]) == (True, 0), asked


def test_memory_comes_back_after_a_burst_of_clients(scene):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    engine, port = Engine(scene), free_port()
    service = Kvatlas(scene, f"--worker={engine.url}", listen=f"127.0.0.1:{port}")
    eventually(lambda: list(service.column("state").values()), ["idle"])
    body = json.dumps({"model": "m", "token_ids": prompt(100_000, 1500)}).encode()
    request = b"POST /v1/score HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    before = service.usage()["kibibytes"]
    with ExitStack() as burst:
        # Every hundredth stays, and so pins the heap below it.
        owners = [burst if number % 100 else scene for number in range(1001)]
        for owner in owners:
            client = owner.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            client.sendall(request)
            assert client.recv(4096).startswith(b"HTTP/1.1 200")
        time.sleep(0.5)
        growth = service.usage()["kibibytes"] - before
        assert growth > 16 * 1024
    eventually(lambda: service.usage()["kibibytes"] - before < growth / 5)
