"""A real Kubernetes API server. No pod runs, so tests set their status."""

import base64
import json
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness import CHART, Scene, call, eventually, free_port, make_certificate, run


class Cluster:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._port = scene, free_port()
        self._certificate, self._key = make_certificate(scene.folder, "server")
        self._tls = ssl.create_default_context(cafile=self._certificate)
        self._etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        scene.start(
            "etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self.start()
        self.admin_config = self._kubeconfig("admin", "default")
        self._define("inference.networking.k8s.io", "InferencePool")

    def start(self) -> None:
        self.server = self._scene.start(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--secure-port={self._port}",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={self._key}",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            f"--token-auth-file={self._scene.write('tokens.csv', 'admin,admin,admin,system:masters')}",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
        )
        eventually(lambda: self.status_of("/readyz"), 200, patience=180)

    def _call(self, method: str, path: str, body: Any, token: str) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {token}", "content-type": kind}
        return call(method, f"https://127.0.0.1:{self._port}{path}", body, headers, tls=self._tls)

    def status_of(self, path: str, token: str = "admin") -> int:
        return int(self._call("GET", path, None, token).status)

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        answer = self._call(method, path, body, "admin")
        assert answer.status < 300, answer.body
        return answer.json()

    def _define(self, group: str, kind: str) -> None:
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        definition = {
            "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version],
            },
        }
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: self.status_of(f"/apis/{group}/v1/{plural}"), 200)

    def _kubeconfig(self, token: str, namespace: str) -> Path:
        server = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": str(self._certificate)}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        }
        return self._scene.write(f"kubeconfig-{namespace}", json.dumps(config))

    def add_namespace(self, name: str) -> None:
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def install(self, namespace: str, values: Mapping[str, Any]) -> "Release":
        helm = ["helm", f"--kubeconfig={self.admin_config}", f"--namespace={namespace}"]
        run(*helm, "upgrade", "--install", "kvatlas", CHART, "--values=-", text=json.dumps(values))
        deployment = self.call("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/kvatlas")
        pod, base = deployment["spec"]["template"]["spec"], f"/api/v1/namespaces/{namespace}"
        grant = self.call("POST", f"{base}/serviceaccounts/{pod['serviceAccountName']}/token", {"spec": {}})
        secret = self.call("GET", f"{base}/secrets/kvatlas")["data"]["token"]
        account = grant["status"]["token"]
        return Release(pod, base64.b64decode(secret).decode(), account, self._kubeconfig(account, namespace))

    def add_pod(self, namespace: str, name: str, labels: Mapping[str, str], ip: str, ready: bool = True) -> None:
        # A pod that has a node lingers after it is deleted, as a real one does.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        pod = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        self.call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
        self.set_pod(namespace, name, ip, ready)

    def set_pod(self, namespace: str, name: str, ip: str, ready: bool = True) -> None:
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
        self.call("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}/status", {"status": status})

    def delete_pod(self, namespace: str, name: str, grace: int = 0) -> None:
        self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds={grace}")


class Release:
    """What an installed chart would give its container."""

    def __init__(self, pod: Any, token: str, account_token: str, kubeconfig: Path) -> None:
        self.pod, self.token, self.account_token = pod, token, account_token
        self.env = {"KUBECONFIG": str(kubeconfig)}
        containers = pod.get("initContainers", []) + pod["containers"]
        self.container = next(it for it in containers if it["name"] == "kvatlas")
        # The others name addresses that exist only in a cluster.
        self.flags = [it for it in self.container["args"][1:] if "listen=" not in it and not it.startswith("--peer")]
