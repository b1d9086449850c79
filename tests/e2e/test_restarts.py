"""Engines and the proxy are replaced under load, and no client notices."""

import itertools
import json
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai

from engine import Engine, prompt
from harness import PATIENCE, Kvatlas, begin, call, eventually

CLIENTS = 8


class Replica:
    def __init__(self, scene, config, *flags):
        self.service = Kvatlas(scene, f"--config={config}", "--proxy-listen=127.0.0.1:0", *flags)
        self.url = f"http://{self.service.logged('proxying')['address']}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def is_ready(self):
        try:
            return call("GET", f"{self.url}/health").status == 200
        except OSError:
            return False


class Balancer:
    """As in Kubernetes, it learns of a replica's readiness only at its next probe."""

    def __init__(self, scene, first):
        self.replicas, self.ready, self.is_done = [first], [first], threading.Event()
        threading.Thread(target=self.probe).start()
        scene.callback(self.is_done.set)

    def probe(self):
        while not self.is_done.wait(1):
            self.ready = [replica for replica in self.replicas if replica.is_ready()]


def test_replacing_every_engine_and_then_the_proxy_fails_no_request(scene):
    def start_engine():
        engine = Engine(scene, remembers=False)
        engine.stream_seconds = 0.4
        return engine

    def configure():
        scene.write("next.toml", f"worker = {json.dumps([it.url for it in engines])}").rename(config)

    engines, config, outcomes = [start_engine() for _ in range(3)], scene.folder / "kvatlas.toml", Counter()
    configure()
    old = Replica(scene, config)
    eventually(old.is_ready)
    balancer = Balancer(scene, old)

    def converse(user):
        for turn in itertools.takewhile(lambda _: not balancer.is_done.is_set(), itertools.count()):
            client = balancer.ready[turn % len(balancer.ready)].client
            chunks = list(client.completions.create(model="m", prompt=prompt(user * 9000, 40), stream=True))
            outcomes[user, chunks[-1].choices[0].finish_reason] += 1

    def await_more_answers():
        before = outcomes.total()
        eventually(lambda: outcomes.total() > before + 2 * CLIENTS or any(it.done() for it in users))

    with ThreadPoolExecutor(CLIENTS) as pool:
        users = [pool.submit(converse, user) for user in range(CLIENTS)]
        try:
            for at, engine in enumerate(list(engines)):
                await_more_answers()
                # It stops listening before the proxy is told, and finishes what it has.
                engine.close()
                engines[at] = start_engine()
                configure()
                eventually(lambda at=at: old.service.column("health").get(engines[at].address), "healthy")
            balancer.replicas.append(Replica(scene, config))
            eventually(lambda: len(balancer.ready), 2)
            await_more_answers()
            old.service.stop()
            await_more_answers()
        finally:
            balancer.is_done.set()
    assert [user.exception() for user in users] == [None] * CLIENTS
    assert set(outcomes) == {(user, "length") for user in range(CLIENTS)}


def test_a_second_signal_cuts_the_drain_short(scene):
    engine = Engine(scene)
    replica = Replica(scene, scene.write("kvatlas.toml", f"worker = ['{engine.url}']"), "--shutdown-delay=0s")
    eventually(replica.is_ready)
    held = begin("POST", f"{replica.url}/v1/completions", {"model": "m", "prompt": [1]}, {"x-hold": "1"})
    eventually(lambda: engine.running, 1)
    replica.service.process.terminate()
    eventually(replica.is_ready, False)
    time.sleep(0.5)
    assert replica.service.process.poll() is None
    replica.service.process.send_signal(signal.SIGINT)
    assert replica.service.process.wait(PATIENCE) == 0
    held.close()
