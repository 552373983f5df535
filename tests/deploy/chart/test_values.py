"""What the chart makes of its values, and which it refuses."""

import json

import pytest
import yaml

from tests.support.service.site import DEPLOY

TPU = {"accelerator": "tpu-v6e-slice", "topology": "4x4", "chipsPerHost": 4}


def pool(**keys):
    return {"pools": [{"name": "a", **keys}]}


def objects(result, kind):
    assert result.returncode == 0, result.stderr
    found = filter(None, yaml.safe_load_all(result.stdout))
    return {item["metadata"]["name"]: item for item in found if item["kind"] == kind}


MISTAKES = {
    "a standby on SQLite": ({"database": {"secret": ""}}, "SQLite serves one coordinator"),
    "a URL in place of its secret": (
        {"database": {"secret": "postgresql://quadriga@db/quadriga"}},
        "secret",
    ),
    "two places for checkpoints": (
        {"checkpoints": {"bucket": "gs://runs", "existingClaim": "runs"}},
        "both a bucket and an existingClaim",
    ),
    "a bucket without its scheme": ({"checkpoints": {"bucket": "runs"}}, "bucket"),
    "the coordinator's key on workers": (
        {"credentials": {"worker": "quadriga-coordinator"}},
        "names one Secret twice",
    ),
    "the database's URL for jobs": (
        pool(gpus=1, jobSecrets={"URL": {"name": "quadriga-database", "key": "url"}}),
        "Quadriga's own Secret",
    ),
    "no devices": (pool(), "The pool a has no devices"),
    "two kinds of device": (pool(gpus=1, tpu=TPU), "The pool a has gpus and tpu"),
    "devices counted twice": (
        pool(gpus=1, resources={"limits": {"nvidia.com/gpu": 2}}),
        "nvidia.com/gpu in its resources",
    ),
    "part of a TPU host": (pool(tpu=TPU | {"topology": "2x2", "chipsPerHost": 8}), "has 4 chips"),
    "one name for two pools": ({"pools": [{"name": "a", "gpus": 1}] * 2}, "Two pools are named a"),
    "a long name": (pool(name="a" * 44, gpus=1), "longer than the 52 characters"),
    "a misspelt key": (pool(gpus=1, replica=2), "replica"),
}


@pytest.mark.parametrize(("values", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_before_anything_is_installed(template, values, message):
    result = template(values)
    assert result.returncode != 0
    assert message in result.stderr.partition("Error")[2]


def test_zero_is_not_taken_for_a_default(template):
    spec = objects(template(pool(gpus=1, replicas=0, graceSeconds=0)), "StatefulSet")["quadriga-a"]
    assert spec["spec"]["replicas"] == 0
    assert "--grace-seconds=0" in spec["spec"]["template"]["spec"]["containers"][0]["args"]


def test_a_gpu_pool_keeps_its_gpus_beside_other_limits_and_outlasts_its_trainers(template):
    values = pool(gpus=8, graceSeconds=600, resources={"limits": {"memory": "1Ti"}})
    pod = objects(template(values), "StatefulSet")["quadriga-a"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 8, "memory": "1Ti"}}
    assert pod["terminationGracePeriodSeconds"] == 630


def test_only_this_releases_workers_reach_the_ports_of_the_collectives(template):
    result = template({})
    policy = objects(result, "NetworkPolicy")["quadriga-workers"]["spec"]
    every_port, scraping = policy["ingress"]
    assert every_port == {"from": [{"podSelector": policy["podSelector"]}]}
    assert scraping["ports"] == [{"port": 7462}]
    guarded = policy["podSelector"]["matchLabels"].items()
    for sets, expected in ((result, ["quadriga-gpu"]), (template({}, release="other"), [])):
        pods = {name: s["spec"]["template"] for name, s in objects(sets, "StatefulSet").items()}
        assert [n for n in pods if guarded <= pods[n]["metadata"]["labels"].items()] == expected


def test_the_alerts_and_dashboards_are_those_of_the_compose_file(template):
    result = template(
        {"monitoring": {"prometheus": {"enabled": True}, "grafana": {"enabled": True}}}
    )
    alerts = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())
    assert objects(result, "PrometheusRule")["quadriga-alerts"]["spec"] == alerts
    packed = objects(result, "ConfigMap")["quadriga-dashboards"]["data"]
    assert {name: json.loads(text) for name, text in packed.items()} == {
        f"quadriga-{file.name}": json.loads(file.read_text())
        for file in DEPLOY.glob("grafana/dashboards/*.json")
    }
