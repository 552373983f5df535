"""GRPO through the service."""

import json

import psutil
import pytest

from tests.support import grpo_job
from tests.support.service.cluster import Cluster
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

STEPS, CHECKPOINT_STEP = 8, 3
REWARDS = f"""
import os
import random
import time


def noisy(completions, number, trainer_state):
    if trainer_state.global_step == {CHECKPOINT_STEP + 2} and os.path.exists(os.environ["BRAKE"]):
        print("pid", os.getpid(), flush=True)
        time.sleep(600)
    return [len(completion[0]["content"]) + random.random() for completion in completions]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, optimized):
    """Not the shared one, whose quick machine code gives other bits on other devices."""
    with Cluster(tmp_path_factory.mktemp("grpo")) as cluster:
        cluster.start_worker("host")
        yield cluster


@pytest.fixture
def job_file(tmp_path):
    (folder := tmp_path / "job").mkdir()
    (folder / "rewards.py").write_text(REWARDS)
    grpo_job.save_records(folder / "prompts.jsonl", grpo_job.records(as_messages=True))
    args = {"pretrained": grpo_job.save_model(tmp_path / "model"), "data": "prompts.jsonl"}
    keys = {
        "task": "grpo",
        "args": grpo_job.ARGS | args | {"reward": "rewards.py:noisy", "beta": 0.1},
        "files": ["job.yaml"],
        "env": {"BRAKE": str(tmp_path / "brake")},
        "steps": STEPS,
        "batch_size": 4,
        "microbatch_size": 2,
        "deterministic": True,
        "optimizer": {"name": "adamw", "learning_rate": 0.01},
        "checkpoint": {"every": CHECKPOINT_STEP},
    }
    (folder / "job.yaml").write_text(json.dumps(keys))
    return folder / "job.yaml"


def everything_of(job):
    import jax

    from quadriga.train import load_params

    status = job.wait(timeout=300)
    assert status.state == "SUCCEEDED", status.error
    names = ("loss", "grad_norm", "reward", "reward_std", "kl", "completions/mean_length")
    return (
        [[line[name] for name in names] for line in job.metrics()],
        [(item.step, item.text) for item in job.media("completions")],
        [leaf.tobytes() for leaf in jax.tree.leaves(load_params(status.checkpoint))],
    )


def test_a_job_that_is_killed_and_resumed_on_other_devices_ends_with_the_same_bits(
    cluster, job_file, tmp_path
):
    undisturbed = everything_of(cluster.client.submit(job_file, overrides=["resources.devices=2"]))
    assert [step for step, _ in undisturbed[1]] == list(range(1, STEPS + 1))

    (tmp_path / "brake").touch()
    job = cluster.client.submit(job_file, overrides=["resources.devices=2", "retries.failures=0"])

    def held_trainer():
        status = job.status()
        assert not status.has_ended, status.error
        pids = [line.text.split()[1] for line in job.logs() if line.text.startswith("pid ")]
        return status.checkpoint and pids and psutil.Process(int(pids[0]))

    wait_until(held_trainer, "a step after the first checkpoint", timeout=300).kill()
    assert job.wait(timeout=60).state == "FAILED"
    (tmp_path / "brake").unlink()
    job.resume(resources={"devices": 1})
    assert everything_of(job) == undisturbed
    assert [attempt.restored_step for attempt in job.status().attempts] == [0, CHECKPOINT_STEP]
