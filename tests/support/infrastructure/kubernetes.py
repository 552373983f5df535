"""A Kubernetes control plane on loopback. It makes and places pods, but no kubelet runs them."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.infrastructure.prometheus import require
from tests.support.service.site import DEPLOY, free_port
from tests.support.waiting import wait_until

CHART = DEPLOY / "helm/quadriga"
EXAMPLES = DEPLOY / "helm/examples"


def helm(folder, *arguments):
    """Its settings and its kubeconfig are those in `folder`, never the developer's."""
    (folder / "kubeconfig").touch(0o600)
    env = {"HOME": str(folder), "PATH": os.environ["PATH"]}
    command = [require("helm"), "--kubeconfig", folder / "kubeconfig", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def try_kubectl(self, *arguments, manifests=None):
        own = ["--kubeconfig", self.folder / "kubeconfig", "--cache-dir", self.folder / "cache"]
        command = [require("kubectl"), *own, *arguments]
        return subprocess.run(command, input=manifests, capture_output=True, text=True)

    def kubectl(self, *arguments, manifests=None):
        result = self.try_kubectl(*arguments, manifests=manifests)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create(self, *objects):
        manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "-f", "-", manifests=manifests)

    def namespace(self, name):
        """One that admits only pods of the restricted Pod Security Standard."""
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return name

    def items(self, namespace, kind):
        items = json.loads(self.kubectl("-n", namespace, "get", kind, "-o", "json"))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def install(self, namespace, *options):
        """Returns the pods, once they all exist."""
        result = helm(self.folder, "install", "quadriga", CHART, "-n", namespace, *options)
        assert result.returncode == 0, result.stderr
        count = sum(s["spec"]["replicas"] for s in self.items(namespace, "statefulsets").values())
        wait_until(lambda: len(self.items(namespace, "pods")) == count, "pods", poll_seconds=0.5)
        return self.items(namespace, "pods")

    def start(self):
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            f"--data-dir={self.folder / 'etcd-data'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        port, key = free_port(), self.folder / "apiserver.key"
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self._write_access(port)}",
            # It makes this key for its own certificate first.
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=quadriga-tests",
            "--service-cluster-ip-range=10.96.0.0/16",
            # Or nodes, having no kubelet, would stay tainted as not ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_until(self._is_ready, "the API server", timeout=180, poll_seconds=1)
        kubeconfig = f"--kubeconfig={self.folder / 'kubeconfig'}"
        client = (kubeconfig, "--leader-elect=false", "--secure-port=0")
        self._spawn("kube-controller-manager", *client, "--controllers=statefulset")
        self._spawn("kube-scheduler", *client)

    def _write_access(self, port):
        token, tokens = secrets.token_hex(), self.folder / "tokens.csv"
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        return tokens

    def _is_ready(self):
        return self.try_kubectl("get", "--raw", "/readyz").returncode == 0

    def _spawn(self, program, *arguments):
        log = self.enter_context((self.folder / f"{program}.log").open("w"))
        process = self.enter_context(subprocess.Popen([require(program), *arguments], stderr=log))
        self.callback(process.kill)


@contextmanager
def running_control_plane(folder):
    """Skips the test where Kubernetes is not installed."""
    with ControlPlane(folder) as plane:
        plane.start()
        yield plane
