"""Discovery from a real API server, with the account and the flags that the chart gives."""

from engine import Engine, prompt
from harness import Kvatlas, eventually, free_port

LABELS = {"app": "vllm"}
TOKENS = prompt(1, 64)


def install(scene, cluster, namespace, *flags, settings=None, **discovery):
    cluster.add_namespace(namespace)
    release = cluster.install(namespace, {"discovery": discovery, "settings": settings or {}})
    return release, Kvatlas(scene, *release.flags, *flags, token=release.token, env=release.env)


def cache(service, name, engine):
    eventually(lambda: service.column("state").get(name), "idle")
    engine.serve(TOKENS)
    eventually(lambda: service.scores(TOKENS).get(name), 1024)


def route(service):
    answer = service.call("POST", "/v1/route", {"model": "m", "token_ids": TOKENS}).json()
    service.call("DELETE", f"/v1/leases/{answer.get('lease')}")
    return answer.get("worker")


def test_pods_come_move_and_go(scene, cluster):
    port = free_port()
    a, b, moved = (Engine(scene, f"127.0.0.{number}", port) for number in (2, 3, 4))
    release, service = install(scene, cluster, "moves", selector="app=vllm", settings={"kube_port": port})
    eventually(lambda: service.call("GET", "/readyz").status, 200)
    cluster.add_pod("moves", "other", {"app": "web"}, "127.0.0.3")
    cluster.add_pod("moves", "a", LABELS, "127.0.0.2", ready=False)
    cluster.add_pod("moves", "b", LABELS, "127.0.0.3")
    eventually(lambda: service.column("events"), {"a": a.events, "b": b.events})
    cache(service, "a", a)
    eventually(lambda: route(service), "b")
    cluster.set_pod("moves", "a", "127.0.0.2")
    eventually(lambda: route(service), "a")
    assert service.scores(TOKENS) == {"a": 1024} and service.column("origin")["a"] == "kubernetes"

    assert service.call("DELETE", "/v1/workers/a").status == 400

    sibling = Kvatlas(scene, *release.flags, f"--peer={service.url}", token=release.token, env=release.env)
    assert sibling.logged("restored from a peer")["streams"] == 1
    eventually(lambda: sibling.scores(TOKENS), {"a": 1024})

    cluster.set_pod("moves", "a", "127.0.0.4")
    eventually(lambda: service.column("events"), {"a": moved.events, "b": b.events})
    assert service.scores(TOKENS) == {}
    cluster.delete_pod("moves", "b", grace=30)
    eventually(lambda: service.column("health_error")["b"], "it is cordoned")
    cluster.delete_pod("moves", "b")
    eventually(lambda: list(service.column("name")), ["a"])

    for path in ("namespaces/moves/secrets", "namespaces/moves/pods/a/log", "namespaces/default/pods", "pods"):
        assert cluster.status_of(f"/api/v1/{path}", release.account_token) == 403


def test_a_lost_watch_loses_no_worker(scene, cluster):
    port = free_port()
    engine = Engine(scene, "127.0.0.2", port)
    release, service = install(scene, cluster, "lost", selector="app=vllm", settings={"kube_port": port})
    for name, ip in (("a", "127.0.0.2"), ("b", "127.0.0.3")):
        cluster.add_pod("lost", name, LABELS, ip)
    cache(service, "a", engine)
    eventually(lambda: list(service.column("name")), ["a", "b"])

    binding = "/apis/rbac.authorization.k8s.io/v1/namespaces/lost/rolebindings/kvatlas.lost"
    subjects = cluster.call("GET", binding)["subjects"]
    cluster.call("PATCH", binding, {"subjects": []})
    cluster.server.kill()
    cluster.server.wait()
    late = Kvatlas(scene, *release.flags, "--peer-timeout=1ms", token=release.token, env=release.env)
    eventually(lambda: "refused" in str(service.fault("kubernetes")))
    cluster.start()
    eventually(lambda: "forbidden" in str(service.fault("kubernetes")))
    cluster.delete_pod("lost", "b")
    assert list(service.column("name")) == ["a", "b"] and route(service) == "a"
    assert [it.call("GET", "/readyz").status for it in (service, late)] == [200, 503]

    cluster.call("PATCH", binding, {"subjects": subjects})
    for replica in (service, late):
        eventually(lambda replica=replica: replica.scores(TOKENS) and list(replica.column("name")), ["a"])
        assert replica.fault("kubernetes") is None
        eventually(lambda replica=replica: replica.call("GET", "/readyz").status, 200)
    assert service.metric('stream_connections_total{worker="a",rank="0",model="m"}') == 1


def test_a_replica_that_reaches_no_pod_is_not_ready(scene, cluster):
    port = free_port()
    cluster.add_namespace("blind")
    cluster.add_pod("blind", "a", LABELS, "127.0.0.2")
    release = cluster.install("blind", {"discovery": {"selector": "app=vllm"}, "settings": {"kube_port": port}})
    service = Kvatlas(scene, *release.flags, env=release.env)
    eventually(lambda: b"no pod has told its model" in service.call("GET", "/readyz").body)
    Engine(scene, "127.0.0.2", port)
    eventually(lambda: service.call("GET", "/readyz").status, 200)
    assert route(service) == "a"


def test_a_pool_gives_the_labels_and_the_ports(scene, cluster):
    engines = [Engine(scene, "127.0.0.2") for _ in range(2)]
    ports = [int(engine.address.split(":")[1]) for engine in engines]
    release, service = install(scene, cluster, "pools", pool="chat")
    eventually(lambda: "does not exist" in str(service.fault("kubernetes")))
    assert service.call("GET", "/readyz").status == 503
    cluster.add_pod("pools", "a", LABELS, "127.0.0.2")
    cluster.add_pod("pools", "b", {"app": "next"}, "127.0.0.2")
    pools = "/apis/inference.networking.k8s.io/v1/namespaces/pools/inferencepools"
    for name, labels in (("chat", LABELS), ("other", {"app": "next"})):
        spec = {"selector": {"matchLabels": labels}, "targetPorts": [{"number": port} for port in ports]}
        pool = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool", "metadata": {"name": name}}
        cluster.call("POST", pools, {**pool, "spec": spec})
    eventually(
        lambda: service.column("events"), {f"a:{port}": it.events for port, it in zip(ports, engines, strict=True)}
    )
    assert cluster.status_of(f"{pools}/other", release.account_token) == 403
    change = {"selector": {"matchLabels": {"app": "next"}}, "targetPorts": [{"number": ports[1]}]}
    cluster.call("PATCH", f"{pools}/chat", {"spec": change})
    eventually(lambda: service.column("events"), {"b": engines[1].events})
    cluster.call("DELETE", f"{pools}/chat")
    eventually(lambda: service.column("name"), {})


def test_the_aibrix_preset_finds_an_engine_that_does_not_tell_its_sockets(scene, cluster):
    engine = Engine(scene, "127.0.55.57", events_port=5557)
    _, service = install(scene, cluster, "aibrix", preset="aibrix")
    marks = {"name": "m", "kv-events-enabled": "true", "port": engine.address.split(":")[1]}
    cluster.add_pod("aibrix", "a", {f"model.aibrix.ai/{key}": value for key, value in marks.items()}, "127.0.55.57")
    cache(service, "aibrix/a", engine)
    assert service.column("replay") == {"aibrix/a": "tcp://127.0.55.57:5558"}


def test_the_llm_d_preset_joins_topics_to_their_pods(scene, cluster):
    port, listen = free_port(), f"tcp://127.0.0.1:{free_port()}"
    _, service = install(
        scene, cluster, "llm-d", f"--events-listen={listen}", preset="llm-d", settings={"kube_port": port}
    )
    for ip, name in (("127.0.0.2", f"127.0.0.2:{port}"), ("127.0.0.3", "127.0.0.3")):
        engine = Engine(scene, ip, port, dials=listen, topic=f"kv@{name}@a-path")
        engine.serve(prompt(5000, 1))
        service.logged("ignoring an engine that dialled in")
        cluster.add_pod("llm-d", ip, {"llm-d.ai/inference-serving": "true", "llm-d.ai/role": "decode"}, ip)
        eventually(lambda engine=engine: service.column("model").get(engine.address), "m")
        engine.serve(TOKENS)
    eventually(lambda: service.scores(TOKENS), {f"127.0.0.{number}:{port}": 1024 for number in (2, 3)})
    assert route(service) and set(service.column("origin").values()) == {"kubernetes"}
