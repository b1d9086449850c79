"""Three replicas and a real Valkey, under traffic, while first a replica and then the store are killed."""

import itertools
import shutil
import signal
import threading
from collections import Counter
from http.client import HTTPException
from pathlib import Path

from engine import Engine, prompt
from gateway import start_envoy
from harness import Kvatlas, call, eventually, free_port, start_valkey

TOOLS = Path(shutil.which("valkey-server")).parents[1]


class Replicas:
    def __init__(self, scene):
        self.scene, self.port, self.store_port = scene, free_port(), free_port()
        self.engines = [Engine(scene) for _ in range(6)]
        self.firsts = itertools.count(100_000, 2_000)
        self.start_store()
        # Like a headless Service's, the name has each replica's address.
        self.hosts = scene.write("hosts", "".join(f"127.0.1.{number} siblings\n" for number in (1, 2, 3)))
        self.all = [self.start(number) for number in range(3)]

    def start_store(self):
        self.store, _ = start_valkey(self.scene, "--requirepass", "hunter2", port=self.store_port)

    def start(self, number):
        flags = [f"--worker={engine.url}" for engine in self.engines]
        flags += [f"--peer=http://siblings:{self.port}", "--ext-proc-listen=127.0.0.1:0"]
        env = {
            "KVATLAS_STORE": f"valkey://:hunter2@127.0.0.1:{self.store_port}",
            "LD_PRELOAD": str(TOOLS / "lib/libnss_wrapper.so"),
            "NSS_WRAPPER_HOSTS": str(self.hosts),
        }
        replica = Kvatlas(self.scene, *flags, listen=f"127.0.1.{number + 1}:{self.port}", token="t", env=env)
        eventually(lambda: replica.call("GET", "/readyz").status, 200)
        return replica

    def new_prompt(self):
        return prompt(next(self.firsts), 64)

    def await_peers(self, count):
        living = [it for it in self.all if it.process.poll() is None]
        eventually(
            lambda: {(it.metric("other_replicas"), it.fault("store") is None) for it in living}, {(count, count > 0)}
        )

    def route(self, number, tokens):
        return self.all[number].call("POST", "/v1/route", {"model": "m", "token_ids": tokens}).json()

    def await_load(self, kind, total):
        eventually(lambda: {sum(load[kind] for load in it.column("load").values()) for it in self.all}, {total})

    def expect_equal_scores(self, prompts):
        last_seqs = {engine.address: engine.last_seq() for engine in self.engines}
        for replica in self.all:
            eventually(lambda replica=replica: replica.column("last_seq"), last_seqs)
            eventually(lambda replica=replica: set(replica.column("state").values()), {"exact"})
        for tokens in prompts:
            first, *others = (replica.scores(tokens) for replica in self.all)
            assert 1024 in first.values() and others == [first, first]

    def expect_balance(self):
        """The engines never see these requests, so only shared leases can spread them."""
        for kind in ("leases", "other_requests"):
            self.await_load(kind, 0)
        routes = []
        for turn in range(18):
            routes.append(self.route(turn % 3, self.new_prompt()))
            self.await_load("leases", turn + 1)
            self.all[(turn + 1) % 3].call("POST", f"/v1/leases/{routes[-1]['lease']}/first-token")
            self.await_load("queued_tokens", 0)
            counts = Counter(route["worker"] for route in routes)
            assert max(counts.values()) == turn // 6 + 1, counts
        for turn, route in enumerate(routes):
            assert self.all[(turn + 2) % 3].call("DELETE", f"/v1/leases/{route['lease']}").status == 204
        self.await_load("leases", 0)


class Traffic:
    """Clients that send new prompts to these gateways until the block ends."""

    def __init__(self, replicas, gateways):
        self.sent, self.failures, self.is_on = [], [], True
        self.threads = [threading.Thread(target=self.send, args=(replicas, url)) for url in gateways * 2]

    def send(self, replicas, url):
        while self.is_on:
            tokens = replicas.new_prompt()
            try:
                answer = call("POST", f"{url}/v1/completions", {"model": "m", "prompt": tokens, "stream": True})
                assert answer.status == 200 and answer.body.endswith(b"[DONE]\n\n"), answer
                self.sent.append(tokens)
            except (AssertionError, OSError, HTTPException) as error:
                self.failures.append(error)
            threading.Event().wait(0.1)

    def await_more(self, count=40):
        wanted = len(self.sent) + count
        eventually(lambda: self.failures or len(self.sent) >= wanted)

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.is_on = False
        for thread in self.threads:
            thread.join()


def test_replicas_agree_and_their_survivors_fail_no_request(scene):
    replicas = Replicas(scene)
    gateways = [start_envoy(scene, replica) for replica in replicas.all[:2]]
    replicas.await_peers(2)
    for replica in replicas.all:
        eventually(
            lambda it=replica: {*it.column("health").values(), *it.column("state").values()}, {"healthy", "idle"}
        )
    replicas.expect_balance()

    with Traffic(replicas, gateways) as traffic:
        traffic.await_more(100)
        replicas.route(2, replicas.new_prompt())
        replicas.all[2].process.kill()
        replicas.all[2].process.wait()
        replicas.await_peers(1)
        traffic.await_more()
    replicas.all[2] = replicas.start(2)
    assert replicas.all[2].logged("restored from a peer")["streams"] == 6
    replicas.await_peers(2)
    replicas.expect_equal_scores(traffic.sent[::5])
    replicas.expect_balance()

    with Traffic(replicas, gateways) as later:
        for kill in (signal.SIGSTOP, signal.SIGKILL):
            later.await_more()
            replicas.store.send_signal(kill)
            replicas.await_peers(0)
        later.await_more()
        for engine in replicas.engines[1:]:
            engine.running += 50
        eventually(lambda: min(sorted(it["other_requests"] for it in replicas.all[2].column("load").values())[1:]) > 40)
        route = replicas.route(2, replicas.new_prompt())
        assert route["worker"] == replicas.engines[0].address
        replicas.all[2].call("DELETE", f"/v1/leases/{route['lease']}")
        for engine in replicas.engines[1:]:
            engine.running -= 50
        replicas.store.wait()
        replicas.start_store()
        replicas.await_peers(2)
        later.await_more()
    replicas.expect_equal_scores((traffic.sent + later.sent)[::5])
    replicas.expect_balance()

    served = [len(engine.seen) for engine in replicas.engines]
    print(f"requests for each engine: {served}")
    assert traffic.failures + later.failures == [] and min(served) > sum(served) / len(served) / 2
    assert all("hunter2" not in replica.log.read_text() for replica in replicas.all)
