"""The files under deploy, before their validators."""

import json
import re
import ssl
import subprocess
from urllib.parse import quote

import pytest
import yaml

from engine import Engine, prompt
from gateway import Config, address_of, start_envoy
from harness import CHART, ROOT, Kvatlas, begin, call, eventually, free_port, make_certificate, run

ALERTS = CHART / "files/alerts.yaml"
PEERS = [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]
DIGEST = "sha256:" + "0" * 64
SPREAD = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"team": "a"}}}
PRODUCTION = {
    "image": {"digest": DIGEST, "pullPolicy": "Always"},
    "podAnnotations": {"example.com/note": 'a: "b"'},
    "podLabels": {"team": "a"},
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [SPREAD]}},
    "topologySpreadConstraints": [{**SPREAD, "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}],
    "priorityClassName": "system-cluster-critical",
    "podSecurityContext": {"runAsUser": 1000, "fsGroup": None},
    "securityContext": {"readOnlyRootFilesystem": False},
    "service": {"annotations": {"example.com/api": "1"}},
    "serviceAccount": {"annotations": {"example.com/role": "r"}},
    "autoscaling": {"enabled": True, "maxReplicas": 9, "behavior": {"scaleDown": {"stabilizationWindowSeconds": 60}}},
}
GATEWAY = {"serviceType": "NodePort", "annotations": {"example.com/gateway": "2"}, "tlsSecret": "gateway"}
LUA = {
    "@type": "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua",
    "default_source_code": {"inline_string": 'function envoy_on_request(it) it:headers():add("x-own", "1") end'},
}
ENVOY = {
    "drainSeconds": 900,
    "securityContext": {"runAsUser": 101},
    "volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
    "extraHttpFilters": [{"name": "lua", "typed_config": LUA}],
    "extraRoutes": [{"match": {"path": "/pooling"}, "route": {"cluster": "picking", "timeout": "0s"}}],
    "extraClusters": [{"name": "more"}],
    "connectionManager": {"server_name": "ours"},
    "bootstrap": {"stats_flush_interval": "1s"},
}
VALUES = {
    "defaults": {},
    "sidecar": {
        **PRODUCTION,
        "gateway": GATEWAY,
        "envoy": ENVOY,
        "discovery": {"pool": "chat", "preset": "llm-d", "selector": "a in (b,c)", "namespace": "default"},
        "settings": {
            "silent_tier_blocks": 12345678,
            "hash_seed": ["1", 2],
            "enforce_handshake_compat": False,
            "record": None,
        },
        "storeSecret": "valkey",
        "ipv6": True,
        "monitoring": {"dashboard": True},
    },
    "proxy": {
        **PRODUCTION,
        "mode": "proxy",
        "gateway": GATEWAY,
        "proxy": {"drainSeconds": 900},
        "settings": {"resume": "tokens", "access_log": True},
    },
    "standalone": {
        **PRODUCTION,
        "mode": "standalone",
        "terminationGracePeriodSeconds": 935,
        "picker": {"tlsSecret": "picker"},
        "settings": {"proxy_listen": "0.0.0.0:8001"},
        "env": [{"name": "HF_TOKEN", "value": "x"}],
        "volumes": [{"name": "more", "emptyDir": {}}],
        "volumeMounts": [{"name": "more", "mountPath": "/more"}],
        "networkPolicy": {"api": PEERS, "ingress": [{"ports": [{"port": 8001}]}], "egress": [{"to": PEERS}]},
    },
}


def check_production_values(cluster, name, release):
    def get(root, path):
        return cluster.call("GET", f"/{root}/namespaces/{name}/{path}")

    pod, template = release.pod, get("apis/apps/v1", "deployments/kvatlas")["spec"]["template"]["metadata"]
    assert template["labels"]["team"] == "a" and template["annotations"]["example.com/note"] == 'a: "b"'
    assert all(pod[key] == PRODUCTION[key] for key in ("affinity", "topologySpreadConstraints", "priorityClassName"))
    assert pod["securityContext"]["runAsUser"] == 1000 and "fsGroup" not in pod["securityContext"]
    assert release.container["securityContext"]["readOnlyRootFilesystem"] is False
    assert (release.container["image"], pod["terminationGracePeriodSeconds"]) == (f"kvatlas@{DIGEST}", 935)
    assert get("apis/autoscaling/v2", "horizontalpodautoscalers/kvatlas")["spec"]["maxReplicas"] == 9
    assert get("api/v1", "serviceaccounts/kvatlas")["metadata"]["annotations"]["example.com/role"] == "r"
    api = get("api/v1", "services/kvatlas")
    assert api["metadata"]["annotations"]["example.com/api"] == "1"
    rules = get("apis/networking.k8s.io/v1", "networkpolicies/kvatlas")["spec"]["ingress"]
    ports = {it["name"]: it["containerPort"] for one in (release.container, *pod["containers"]) for it in one["ports"]}
    assert set(ports.values()) <= {it["ports"][0]["port"] for it in rules}
    if name == "standalone":
        assert [it["port"] for it in api["spec"]["ports"]] == [8080, 8001, 9002]
        return
    gateway = get("api/v1", "services/kvatlas-gateway")
    (port,) = gateway["spec"]["ports"]
    assert (gateway["spec"]["type"], port["port"], ports[port["targetPort"]]) == ("NodePort", 443, 8000)
    assert gateway["metadata"]["annotations"]["example.com/gateway"] == "2"
    assert [it["secret"]["secretName"] for it in pod["volumes"] if it["name"] == "tls"] == ["gateway"]


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_installs_and_its_pod_is_restricted(scene, cluster, name):
    values = json.dumps(VALUES[name])
    run("helm", "lint", "--strict", CHART, "--values", scene.write("values.json", values))
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    release = cluster.install(name, VALUES[name])
    assert cluster.install(name, VALUES[name]).token == release.token

    rendered = run("helm", "template", "copy", CHART, f"--namespace={name}", "--values=-", text=values)
    for item in [*yaml.safe_load_all(rendered), {"apiVersion": "v1", "kind": "Pod", "spec": release.pod}]:
        item.setdefault("metadata", {"name": "pod"})
        root = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
        plural, namespace = re.sub("y$", "ie", item["kind"].lower()) + "s", item["metadata"].get("namespace", name)
        cluster.call("POST", f"{root}/namespaces/{namespace}/{plural}?dryRun=All&fieldValidation=Strict", item)

    if name != "defaults":
        check_production_values(cluster, name, release)

    certificate, _ = make_certificate(scene.folder, "tls")
    flags = [flag.replace("=/tls/", "=") for flag in release.flags]
    service = Kvatlas(
        scene,
        *flags,
        f"--{'proxy' if name == 'proxy' else 'ext-proc'}-listen=127.0.0.1:0",
        token=release.token,
        env=release.env,
    )
    paths = [release.container[probe]["httpGet"]["path"] for probe in ("livenessProbe", "readinessProbe")]
    # That pool does not exist.
    eventually(lambda: [call("GET", service.url + it).status for it in paths], [200, 503 if name == "sidecar" else 200])
    if name == "proxy":
        engine, tls = Engine(scene), ssl.create_default_context(cafile=certificate)
        service.call("PUT", "/v1/workers/a", {"url": engine.url})
        url = f"https://{service.logged('proxying')['address']}/v1/completions"
        eventually(lambda: call("POST", url, {"model": "m", "prompt": [1]}, tls=tls).status, 200)
        assert {"--resume=tokens", "--drain-timeout=900s"} <= set(flags)


def test_envoy_runs_with_the_charts_additions_and_takes_a_renewed_certificate(scene):
    values = json.dumps({"gateway": GATEWAY, "envoy": {**ENVOY, "accessLog": False}})
    rendered = run("helm", "template", CHART, "--values=-", "--show-only=templates/gateway.yaml", text=values)
    files = next(yaml.safe_load_all(rendered))["data"]
    files = {name: re.sub("/(etc/envoy|tls)/", f"{scene.folder}/", text) for name, text in files.items()}
    scene.write("certificate.yaml", files["certificate.yaml"])
    make_certificate(scene.folder, "tls")
    engine = Engine(scene)
    service = Kvatlas(scene, "--ext-proc-listen=127.0.0.1:0", f"--worker={engine.url}")
    url = start_envoy(scene, service, text=files["envoy.yaml"]).replace("http:", "https:")

    def ask():
        tls = ssl.create_default_context(cafile=scene.folder / "tls.crt")
        response = begin("POST", f"{url}/pooling", {"model": "m"}, tls=tls).getresponse()
        return response.status, response.headers["server"]

    eventually(ask, (200, "ours"))
    assert engine.seen[-1].headers["x-own"] == "1" and "access_log" not in files["envoy.yaml"]
    for renewed in make_certificate(scene.folder, "new"):
        renewed.rename(renewed.with_stem("tls"))
    eventually(ask, (200, "ours"))


def test_the_chart_refuses_a_misspelt_value_and_ships_its_alerts():
    for wrong in (
        "mode=sidecars",
        "discovery.selektor=a",
        "replica=2",
        "image.tag=20261225",
        "settings.kube_pool=a",
        "settings.resume=tokens",
        "image.digest=1",
        "settings.proxy_listen=0.0.0.0:8000",
        "settings.drain_timeout=30m",
    ):
        assert subprocess.run(["helm", "template", CHART, "--set", wrong], capture_output=True, check=False).returncode
    # That is what --reuse-values leaves of the values that the first release did not have.
    older = ["helm", "template", CHART, "--set", "gateway=null,service=null,serviceAccount=null,autoscaling=null"]
    assert b"--reset-then-reuse-values" in subprocess.run(older, capture_output=True, check=False).stderr
    rendered = run("helm", "template", CHART, "--set", "monitoring.prometheusOperator=true")
    specs = {item["kind"]: item.get("spec") for item in yaml.safe_load_all(rendered)}
    assert specs["PrometheusRule"] == yaml.safe_load(ALERTS.read_text())
    assert specs["PodMonitor"]["selector"] == specs["Deployment"]["selector"]


def test_the_image_file_and_envoys_configuration_are_valid(scene):
    run("hadolint", "--failure-threshold=style", ROOT / "deploy/Dockerfile")
    for ipv6, address in (("true", "::"), ("false", "0.0.0.0")):
        rendered = run("helm", "template", CHART, "--set", f"ipv6={ipv6}", "--show-only=templates/gateway.yaml")
        config = next(yaml.safe_load_all(rendered))["data"]["envoy.yaml"]
        assert address_of(Config(config).gateway)["address"] == address
        run("envoy", "--mode", "validate", "--config-path", scene.write("envoy.yaml", config))


def test_each_alert_fires_for_its_fault_and_none_without(scene):
    stream = '{job="j",worker="w",model="m"'
    faults = {
        "KvatlasDown": ('up{job="kvatlas"}', "1x60", "0x60"),
        "KvatlasNoWorkers": ('kvatlas_workers{job="j"}', "1x60", "0x60"),
        "KvatlasNoWorkerReached": ('kvatlas_workers{job="k"}', "_", "1x60"),
        "KvatlasNoHealthyWorker": ('kvatlas_stream_health{model="n",health="unhealthy"}', "_", "1x60"),
        "KvatlasStreamNotScored": (f'kvatlas_stream_state{stream},state="down"}}', "_", "1x60"),
        "KvatlasLosingEvents": ("kvatlas_stream_gaps_total", "5x60", "0+1x60"),
        "KvatlasUnreadableEvents": ("kvatlas_stream_unreadable_batches_total", "5x60", "0+1x60"),
        "KvatlasHitsNotDelivered": ('kvatlas_reuse_tokens_total{kind="delivered"}', "0+9x60", "0+7x60"),
        "KvatlasRoutingWithoutTokens": ("kvatlas_tokenize_fallbacks_total", "0+1x60", "0+6x60"),
        "KvatlasIndexFull": ("kvatlas_index_bytes", "80x60", "95x60"),
        "KvatlasDependencyFault": ("kvatlas_dependency_up", "1x60", "0x60"),
    }
    constants = {
        f'kvatlas_stream_health{stream},health="healthy"}}': "1x60",
        'kvatlas_reuse_tokens_total{kind="chosen"}': "0+10x60",
        "kvatlas_tokenize_seconds_count": "0+10x60",
        "kvatlas_index_limit_bytes": "100x60",
    }
    assert list(faults) == [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]]

    def case(alert):
        series = {it: bad if name == alert else good for name, (it, good, bad) in faults.items()} | constants
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "50m"}
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{**query, "exp_samples": firing}],
        }

    run("promtool", "check", "rules", ALERTS)
    tests = {"rule_files": [str(ALERTS)], "tests": [case(alert) for alert in (None, *faults)]}
    run("promtool", "test", "rules", scene.write("tests.yaml", json.dumps(tests)))


def test_prometheus_reads_the_metrics_and_answers_every_panel(scene):
    engine, name = Engine(scene), 'a "b" \\n <c>'
    flags = "--ext-proc-listen=127.0.0.1:0", "--proxy-listen=127.0.0.1:0", f"--tokenizer=m={scene.folder}"
    service = Kvatlas(scene, *flags, f"--store=redis://127.0.0.1:{free_port()}", token="secret")
    service.call("PUT", f"/v1/workers/{quote(name)}", {"url": engine.url})
    eventually(lambda: service.column("state"), {name: "idle"})
    for url in (start_envoy(scene, service), f"http://{service.logged('proxying')['address']}"):
        for text in (prompt(1, 4), "a text"):
            assert call("POST", f"{url}/v1/completions", {"model": "m", "prompt": text}).status == 200
    service.call("GET", "/nowhere")
    page = service.call("GET", "/metrics").body.decode()
    run("promtool", "check", "metrics", text=page)
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    (trigger,) = yaml.safe_load((ROOT / "deploy/keda.yaml").read_text())["spec"]["triggers"]
    queries.append(trigger["metadata"]["query"].replace("MODEL", "m"))
    used = set(re.findall(r"kvatlas_\w+", " ".join(queries) + ALERTS.read_text()))
    assert used <= set(re.findall(r"^kvatlas_\w+", page, re.MULTILINE))

    target = {"targets": [service.url.removeprefix("http://")]}
    job = {"job_name": "j", "scrape_interval": "1s", "bearer_token": "secret", "static_configs": [target]}
    config, address = scene.write("prometheus.yaml", json.dumps({"scrape_configs": [job]})), f"127.0.0.1:{free_port()}"
    scene.start("prometheus", f"--config.file={config}", f"--web.listen-address={address}", "--storage.tsdb.path=data")

    def results(query):
        query = query.replace("$job", "j").replace("$__rate_interval", "1m")
        answer = call("GET", f"http://{address}/api/v1/query?query={quote(query, safe='')}")
        return answer.json()["data"]["result"] if answer.status == 200 else []

    eventually(lambda: [query for query in queries if not results(query)], [])
    assert results("kvatlas_stream_state")[0]["metric"]["worker"] == name
