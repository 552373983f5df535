"""The chart in a real control plane, and the pods that come of it as real processes."""

import base64
import json
import re
import subprocess
from collections import defaultdict

import pytest
import yaml

from quadriga.agent.host.devices import tpu_slice
from tests.support.infrastructure.kubernetes import EXAMPLES
from tests.support.infrastructure.postgres import running_postgres
from tests.support.service.cluster import QUADRIGA
from tests.support.service.site import Site, entry_point, wait_for_workers
from tests.support.training.tiny_job import STEPS, TinyJob, wait_until_held
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

POD_KEYS = {
    "image": "registry.example.com/team:7",
    "extraArgs": ["--json"],
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "envFrom": [{"secretRef": {"name": "aws"}}],
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
    "podAnnotations": {"team": "true"},
    "nodeSelector": {"disk": "fast"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "priorityClassName": "training",
    "runtimeClassName": "nvidia",
}
PEERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
MODES = {
    file.stem: yaml.safe_load(file.read_text()) for file in sorted(EXAMPLES.glob("*.yaml"))
} | {
    "defaults": {},
    "no-workers": {"pools": [], "networkPolicy": {"enabled": False}},
    "everything": {
        "images": {"registry": "registry.example.com/ml", "tag": "1", "pullSecrets": ["pull"]},
        "checkpoints": {"existingClaim": "runs"},
        "coordinator": POD_KEYS | {"replicas": 3, "service": {"type": "LoadBalancer"}},
        "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "scrapers": PEERS},
        "pools": [POD_KEYS | {"name": "on", "gpus": 2, "updateStrategy": "RollingUpdate"}],
    },
}


def apply_strictly(kubernetes, manifests):
    options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    return kubernetes.try_kubectl("apply", *options, "-f", "-", manifests=manifests)


@pytest.mark.parametrize("mode", MODES)
def test_a_strict_api_server_accepts_the_chart_as_restricted(kubernetes, template, mode):
    rendered = template(MODES[mode], kubernetes.namespace(f"strict-{mode}"))
    assert rendered.returncode == 0, rendered.stderr
    result = apply_strictly(kubernetes, rendered.stdout)
    assert result.returncode == 0, result.stderr


def test_the_same_check_refuses_a_misspelt_field_and_a_loose_container(kubernetes, template):
    manifests = template(MODES["gpu"], kubernetes.namespace("controls")).stdout
    for right, wrong, complaint in (
        ("livenessProbe", "livenesProbe", r"unknown field .*livenesProbe"),
        ("serverName", "servername", r"unknown field .*servername"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "violate PodSecurity"),
    ):
        result = apply_strictly(kubernetes, manifests.replace(right, wrong))
        assert result.returncode != 0
        assert re.search(complaint, result.stderr)


def environment(pod, secrets):
    """As the kubelet would fill it in."""
    labels = pod["metadata"]["labels"]
    fields = {"metadata.name": pod["metadata"]["name"], "status.podIP": "127.0.0.1"}
    fields |= {f"metadata.labels['{key}']": value for key, value in labels.items()}

    def value(variable):
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": path}}:
                return fields[path]
            case {"secretKeyRef": {"name": name, "key": key}}:
                return secrets[name][key]
        return variable["value"]

    return {v["name"]: value(v) for v in pod["spec"]["containers"][0]["env"]}


def tpu_node(node_pool, index, topology, chips):
    labels = {"nodepool": node_pool, "tpu-accelerator": "tpu-v6e-slice", "tpu-topology": topology}
    capacity = {"cpu": "180", "memory": "720Gi", "pods": "32", "google.com/tpu": str(chips)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": f"{node_pool}.{index}",
            "labels": {f"cloud.google.com/gke-{key}": value for key, value in labels.items()},
        },
        "spec": {"taints": [{"key": "google.com/tpu", "value": "present", "effect": "NoSchedule"}]},
        "status": {"capacity": capacity},
    }


def test_each_tpu_slice_gets_a_node_pool_to_itself_and_its_agents_agree(kubernetes):
    nodes = [tpu_node(name, index, "4x4", 4) for index in range(4) for name in ("east", "west")]
    kubernetes.create(*nodes, tpu_node("single", 0, "2x4", 8))
    kubernetes.install(kubernetes.namespace("tpus"), "-f", EXAMPLES / "tpu.yaml")

    def placed():
        pods = {n: pod for n, pod in kubernetes.items("tpus", "pods").items() if "v6e" in n}
        return all("nodeName" in pod["spec"] for pod in pods.values()) and pods

    pods = wait_until(placed, "the workers to be placed", poll_seconds=0.5)
    assert tpu_slice(environment(pods.pop("quadriga-v6e-8-0"), {})) is None
    places = defaultdict(set)
    for pod in pods.values():
        spec, env = pod["spec"], environment(pod, {})
        place = tpu_slice(env)
        places[spec["nodeName"].partition(".")[0], place.id, place.host_count].add(place.host_index)
        own_name = env["TPU_WORKER_HOSTNAMES"].split(",")[place.host_index]
        assert own_name == f"{spec['hostname']}.{spec['subdomain']}"
        assert (
            kubernetes.items("tpus", "services")[spec["subdomain"]]["spec"]["clusterIP"] == "None"
        )
    assert list(places.values()) == [{0, 1, 2, 3}] * 2
    assert sorted(node_pool for node_pool, _, _ in places) == ["east", "west"]


class Kubelet:
    """Runs pods at a site, where a pod is reached by its name, as through the chart's Services."""

    def __init__(self, kubernetes, namespace, site):
        self._site = site
        self._secrets = {
            name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            for name, secret in kubernetes.items(namespace, "secrets").items()
        }

    def run(self, pod):
        """Returns its process, once that passes the pod's probes."""
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        env = environment(pod, self._secrets)
        args = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda m: env[m[1]] if m[1] else "$", arg)
            for arg in container["args"]
        ]
        volumes = {v["name"]: self._folder(name, v) for v in pod["spec"]["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        process = self._site.start(name, [*entry_point(container["name"]), *args], env, mounts)
        process.wait_for(lambda: self._passes(name, container, "startup"), "its startup probe")
        assert self._passes(name, container, "liveness")
        assert self._passes(name, container, "readiness")
        return process

    def _passes(self, name, container, kind):
        get = container[f"{kind}Probe"]["httpGet"]
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == get["port"])
        assert get["scheme"] == "HTTPS"
        certified = "quadriga-worker" if container["name"] == "worker" else name
        ca = self._site.folder / name / "credentials/ca.crt"
        return self._site.status(name, port, get["path"], ca=ca, name=certified) == 200

    def _folder(self, pod_name, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._site.volume(claim["claimName"])
        folder = self._site.volume(f"{pod_name}/{volume['name']}")
        if secret := volume.get("secret"):
            for key, text in self._secrets[secret["secretName"]].items():
                (folder / key).write_text(text)
        return folder


def test_the_pods_train_a_gang_while_their_coordinator_is_replaced(kubernetes, tmp_path):
    coordinators = ["quadriga-coordinator-0", "quadriga-coordinator-1"]
    credentials = tmp_path / "credentials"
    hosts = [f"--host={name}" for name in coordinators]
    subprocess.run([*QUADRIGA, "secure", credentials, *hosts], check=True)
    namespace = kubernetes.namespace("training")
    create_secret = ("-n", namespace, "create", "secret", "generic")
    for role in ("coordinator", "worker", "viewer"):
        kubernetes.kubectl(*create_secret, f"quadriga-{role}", f"--from-file={credentials / role}")
    url = "postgresql://postgres@db:5432/postgres\n"  # As an editor saves it.
    kubernetes.kubectl(*create_secret, "quadriga-database", f"--from-literal=url={url}")
    kubernetes.kubectl(*create_secret, "hub", "--from-literal=token=hf_do_not_show")
    labels = {"image": 'a: "$(POD_IP)" # $$'}
    pool = {"name": "cpu", "replicas": 2, "cpuDevices": 1, "labels": labels}
    pool["jobSecrets"] = {"HF_TOKEN": {"name": "hub", "key": "token"}}
    values = {"pools": [pool], "monitoring": {"prometheus": {"enabled": True}}}
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    pods = kubernetes.install(namespace, "-f", tmp_path / "values.yaml")
    for name in coordinators:
        selector = kubernetes.items(namespace, "services")[name]["spec"]["selector"].items()
        assert [n for n in pods if selector <= pods[n]["metadata"]["labels"].items()] == [name]

    with running_postgres() as postgres, Site(tmp_path / "site") as site:
        site.ports["db", 5432] = postgres.port
        kubelet = Kubelet(kubernetes, namespace, site)
        processes = {name: kubelet.run(pods[name]) for name in sorted(pods)}
        client = site.client(credentials / "user", *coordinators)
        assert [w.id for w in wait_for_workers(client, 2)] == ["quadriga-cpu-0", "quadriga-cpu-1"]
        site.client(credentials / "admin", *coordinators).grant("user", secrets=["HF_TOKEN"])
        tiny = TinyJob(tmp_path).hold()
        keys = json.loads(tiny.file.read_text()) | {"secrets": ["HF_TOKEN"]}
        keys["resources"] = {"devices": 2, "labels": labels | {"pool": "cpu"}}
        job = client.submit(keys, tiny.file.parent)
        wait_until_held(job)
        processes[coordinators[0]].popen.terminate()
        processes[coordinators[0]].finish()
        tiny.release()

        status = job.wait(timeout=120)
        assert (status.state, status.step, len(status.attempts)) == ("SUCCEEDED", STEPS, 1)
        assert status.checkpoint.startswith(str(site.folder / "quadriga-checkpoints"))
        family = processes["quadriga-cpu-0"].family() + processes[coordinators[1]].family()
        assert not re.search("hf_do_not_show|postgresql:", str([p.cmdline() for p in family]))
        assert_scrapable(kubernetes, namespace, site, credentials, "coordinator", coordinators[1])
        assert_scrapable(kubernetes, namespace, site, credentials, "worker", "quadriga-cpu-0")


def assert_scrapable(kubernetes, namespace, site, credentials, role, pod_name):
    """Follows the ServiceMonitor to one Service's port, and asks as Prometheus would."""
    monitor = kubernetes.items(namespace, "servicemonitors")[f"quadriga-{role}"]["spec"]
    (endpoint,) = monitor["endpoints"]
    (port,) = (
        port["port"]
        for service in kubernetes.items(namespace, "services").values()
        if monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        for port in service["spec"]["ports"]
        if port["name"] == endpoint["port"]
    )

    def file(reference):
        return credentials / reference["name"].removeprefix("quadriga-") / reference["key"]

    tls, token = endpoint["tlsConfig"], file(endpoint["authorization"]["credentials"]).read_text()
    trust = {"ca": file(tls["ca"]["secret"]), "name": tls["serverName"]}
    assert site.status(pod_name, port, "/metrics", token=token.strip(), **trust) == 200
    assert site.status(pod_name, port, "/metrics", **trust) == 401
