"""A cluster set up as docs/operator/security.md says, of real processes."""

import json
import shutil

import jax
import pytest

from tests.support.service.secured import https_get
from tests.support.training import gang_tls_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

KEYS = {
    "task": "task.py:build",
    "steps": 30,
    "batch_size": 8,
    "optimizer": {"name": "sgd", "learning_rate": 0.5},
    "resources": {"devices": 2},
    "retries": {"failures": 0},
}


def test_a_gang_trains_over_tls_with_tokens(commands, tmp_path):
    root, ann, job_file = tmp_path / "credentials", tmp_path / "ann", tmp_path / "job/job.json"
    job_file.parent.mkdir()
    job_file.write_text(json.dumps(KEYS))
    shutil.copy(gang_tls_task.__file__, job_file.with_name("task.py"))
    commands.start("secure", root).finish()
    ports = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
    coordinator = commands.serve("coordinator", *ports, "--credentials", root / "coordinator")
    addresses = coordinator.greeting()

    def holding(folder):
        return {"QUADRIGA_COORDINATOR": addresses["grpc"], "QUADRIGA_CREDENTIALS": str(folder)}

    def as_ann(*arguments):
        return commands.start(*arguments, env=holding(ann)).finish().stdout

    options = ("--cpu-devices", 1, "--no-spare", "--http", "127.0.0.1:0")
    workers = [commands.serve("worker", *options, env=holding(root / "worker")) for _ in "ab"]
    commands.start("tokens", "create", "ann", "--out", ann, env=holding(root / "admin")).finish()
    job_id = as_ann("submit", job_file).strip()
    wait = commands.start("wait", job_id, "--json", env=holding(ann))
    wait_until(lambda: wait.popen.poll() is not None, "the job's end", timeout=600)
    job = json.loads(wait.finish().stdout)

    assert (job["user"], len(job["attempts"][0]["workers"])) == ("ann", 2)
    assert job["metrics"]["loss"] < 1e-4
    lines = [json.loads(line)["text"] for line in as_ann("logs", job_id, "--json").splitlines()]
    told = [json.loads(line.removeprefix("told ")) for line in lines if line.startswith("told ")]
    has_mutual_tls = jax.__version_info__ >= (0, 12, 1)
    assert [t["greeting"] for t in told] == ["turned away" if has_mutual_tls else "plain"] * 2
    assert str(root) not in json.dumps(told)

    ca, viewer = (root / "viewer/ca.crt").read_text(), (root / "viewer/token").read_text()
    assert f'job_id="{job_id}"' in https_get(addresses["http"], "/metrics", ca, viewer)[1]
    _, page = https_get(workers[0].greeting()["http"], "/metrics", ca, viewer, "quadriga-worker")
    assert "quadriga_worker_coordinator_connected 1.0" in page
    logged = "".join(process.stderr for process in (coordinator, *workers)) + "".join(lines)
    assert not any(file.read_text() in logged for file in (ann / "token", *root.glob("*/token")))
