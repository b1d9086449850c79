"""Workers that are registered over one replica's API, with a real Valkey and real Sentinels."""

import signal

from engine import Engine, prompt
from harness import Kvatlas, await_port, eventually, free_port, run, start_valkey

SPEC = {"model": "m", "events": "tcp://127.0.0.1:1"}


def expect_workers(replicas, names):
    eventually(lambda: [sorted(replica.column("origin")) for replica in replicas], [names] * len(replicas))


def put(replica, name, spec=SPEC):
    assert replica.call("PUT", f"/v1/workers/{name}", spec).status == 200


def test_a_registration_reaches_every_replica_whenever_it_runs(scene):
    store, port = start_valkey(scene)
    engine, flags = Engine(scene), [f"--store=redis://127.0.0.1:{port}"]
    first, second = Kvatlas(scene, *flags), Kvatlas(scene, *flags, f"--state-dir={scene.folder / 'state'}")
    put(first, "a", {"url": engine.url})
    put(second, "b")
    engine.serve(prompt(1, 2))
    eventually(lambda: second.scores(prompt(1, 2)), {"a": 32})
    late = Kvatlas(scene, *flags)
    expect_workers([first, second, late], ["a", "b"])
    put(late, "a", {"url": engine.url, "cordoned": True})
    eventually(lambda: first.column("registration")["a"]["cordoned"])

    # Its snapshot must not bring back what was removed while it was away.
    second.stop()
    assert late.call("DELETE", "/v1/workers/b").status == 204
    second = Kvatlas(scene, *flags, f"--state-dir={scene.folder / 'state'}")
    assert second.logged("removed")["worker"] == "b"
    expect_workers([first, second, late], ["a"])

    store.kill()
    store.wait()
    put(first, "c")
    assert second.call("DELETE", "/v1/workers/a").status == 204
    start_valkey(scene, port=port)
    expect_workers([first, second, late], ["c"])


def test_neither_a_stranger_nor_another_replica_changes_a_replicas_own_workers(scene):
    flags = [f"--store=redis://127.0.0.1:{start_valkey(scene)[1]}"]
    config = scene.write("config.toml", '[[workers]]\nname = "a"\nmodel = "own"\nevents = "tcp://127.0.0.1:1"\n')
    own = Kvatlas(scene, *flags, f"--config={config}", token="t")
    sibling, stranger = Kvatlas(scene, *flags, token="t"), Kvatlas(scene, *flags)
    eventually(lambda: own.metric("other_replicas"), 2)
    put(stranger, "thief")
    eventually(lambda: "not signed" in str(own.fault("registrations")))
    put(sibling, "a")
    assert sibling.call("DELETE", "/v1/workers/a").status == 204
    put(sibling, "b")
    eventually(lambda: own.column("model"), {"a": "own", "b": "m"})

    apart = Kvatlas(scene, *flags, "--share-registrations=false", token="t")
    put(apart, "local")
    eventually(lambda: apart.metric("other_replicas"), 3)
    put(sibling, "c")
    expect_workers([own], ["a", "b", "c"])
    expect_workers([apart], ["local"])

    # The worker moves from the configuration to the API.
    put(sibling, "a")
    put(sibling, "d")
    expect_workers([own], ["a", "b", "c", "d"])
    config.write_text(config.read_text().replace('"a"', '"z"'))
    eventually(lambda: [it.column("model").get("a") for it in (own, sibling)], ["m", "m"])


def test_replicas_follow_the_store_to_its_new_master(scene):
    secured = ["--requirepass", "hunter2", "--masterauth", "hunter2", "--repl-diskless-sync-delay", "0"]
    master, port = start_valkey(scene, *secured)
    standby = start_valkey(scene, *secured, "--replicaof", "127.0.0.1", str(port))[1]
    eventually(lambda: "master_link_status:up" in run("valkey-cli", "-p", str(standby), "-a", "hunter2", "info"))
    sentinel = free_port()
    settings = [f"port {sentinel}", "bind 127.0.0.1", "requirepass watch", f"sentinel monitor Cache 127.0.0.1 {port} 1"]
    settings += ["sentinel auth-pass Cache hunter2", "sentinel down-after-milliseconds Cache 500"]
    scene.start("valkey-sentinel", scene.write("sentinel.conf", "\n".join(settings)))
    await_port(sentinel)
    # The first Sentinel is down.
    env = {"KVATLAS_STORE_SENTINEL": f"redis://127.0.0.1:{free_port()},valkey://:watch@127.0.0.1:{sentinel}"}
    replicas = [Kvatlas(scene, "--store=redis://:hunter2@Cache", env=env) for _ in range(2)]
    put(replicas[0], "a")
    expect_workers(replicas, ["a"])
    ask = ["valkey-cli", "-p", str(sentinel), "-a", "watch", "sentinel", "replicas", "Cache"]
    eventually(lambda: str(standby) in run(*ask))

    master.send_signal(signal.SIGSTOP)
    put(replicas[1], "b")
    expect_workers(replicas, ["a", "b"])
    eventually(lambda: [(it.metric("other_replicas"), it.fault("store")) for it in replicas], [(1, None)] * 2)

    misled = Kvatlas(scene, "--store=redis://other", env=env)
    eventually(lambda: 'the master "other"' in str(misled.fault("store")))
    assert not any(secret in it.log.read_text() for it in [*replicas, misled] for secret in ("hunter2", ":watch"))
