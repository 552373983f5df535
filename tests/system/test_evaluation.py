"""on_eval, Collect and early stopping in a gang of two hosts."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from quadriga.client import StateError
from quadriga.train import load_model
from tests.support.python_path import importing_from
from tests.support.service.cluster import Cluster
from tests.support.training.small_tasks import examples, mlp_errors, mlp_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TASK_FILE = """
import os, pathlib, signal
import jax
from sklearn.metrics import roc_auc_score
from quadriga.train import Collect, Text
from tests.support.training.small_tasks import examples, mlp_errors, mlp_task

HELD_OUT = examples(15, seed=1)

def loss(params, x, y):
    errors = mlp_errors(params, x, y)
    return errors.mean(), {"scores": Collect(errors[:, 0]), "labels": Collect(y[:, 1] > 0)}

def build(folder, raises_at=0, dies_at=0, dies_after_the_stop=False):
    def on_eval(model, step, outputs):
        calls = pathlib.Path(folder, "calls.txt")
        is_new = not calls.exists() or str(step) not in calls.read_text().split()
        with calls.open("a") as file:
            print(step, file=file)
        if is_new and step == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if is_new and step == raises_at:
            raise ValueError("a typo")
        errors = jax.jit(mlp_errors)(model, HELD_OUT["x"], HELD_OUT["y"])
        return {
            "auc": roc_auc_score(outputs["labels"], outputs["scores"]),
            "error": errors.mean(),
            "distance": abs(step - 4),
            "scores": Text(str(outputs["scores"].tolist())),
        }

    if dies_after_the_stop and not (marker := pathlib.Path(folder, "died")).exists():
        from quadriga.train.run.streaming import Streaming
        from quadriga.v1.job_pb2 import OUTCOME_SUCCEEDED

        def die(_, outcome):
            if outcome == OUTCOME_SUCCEEDED:
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        Streaming.on_end = die

    return mlp_task(loss=loss, eval_data=HELD_OUT, on_eval=on_eval)
"""
KEYS = {
    "task": "task.py:build",
    "steps": 50,
    "batch_size": 8,
    "microbatch_size": 2,
    "ema": 0.5,
    "eval_every": 2,
    "early_stopping": {"metric": "eval/distance", "patience": 2},
    "resources": {"devices": 4},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory, compile_cache, pytestconfig):
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        for host in "ab":
            env = importing_from(pytestconfig.rootpath)
            cluster.start_worker(host, "--compile-cache", compile_cache, env=env)
        wait_until(lambda: len(cluster.client.workers()) == 2, "both workers")
        yield cluster


def submit(pair, folder, parallelism, **args):
    (folder / "job").mkdir()
    (folder / "job/task.py").write_text(TASK_FILE)
    keys = KEYS | {"parallelism": parallelism, "args": {"folder": str(folder), **args}}
    return pair.client.submit(keys, folder / "job")


def assert_stopped_with_the_best_of_step_4(job):
    status = job.wait(timeout=300)
    assert (status.state, status.step) == ("SUCCEEDED", 8), status.error
    assert len(status.attempts[-1].workers) == 2
    assert status.stopped_early.endswith("below 0 in the 2 evaluations since step 4.")
    history, held_out = job.metrics(), examples(15, seed=1)
    assert [line["step"] for line in history if "eval/auc" in line] == [2, 4, 6, 8]
    model = load_model(status.checkpoint_location, mlp_task())
    errors = np.asarray(mlp_errors(model, held_out["x"], held_out["y"]))
    assert history[3]["eval/auc"] == roc_auc_score(held_out["y"][:, 1] > 0, errors[:, 0])
    assert history[3]["eval/error"] == pytest.approx(errors.mean(), rel=1e-5)
    (scores,) = (json.loads(item.text) for item in job.media() if item.step == 4)
    np.testing.assert_allclose(scores, errors[:, 0], rtol=1e-4, atol=1e-6)
    return status


def test_a_sharded_gang_saves_before_an_error_in_on_eval_ends_it(pair, tmp_path):
    job = submit(pair, tmp_path, {"strategy": "fsdp", "tensor": 2}, raises_at=6)
    failed = job.wait(timeout=300)
    assert (failed.state, failed.checkpoint_step, failed.lost_steps) == ("FAILED", 6, None)
    assert 'File "task.py", line 23, in on_eval' in failed.error and "a typo" in failed.error
    job.resume()
    status = assert_stopped_with_the_best_of_step_4(job)
    assert (tmp_path / "calls.txt").read_text().split() == ["2", "4", "6", "6", "8"]
    assert (
        f"stopped early  {status.stopped_early}" in pair.command("status", job.id).finish().stdout
    )
    with pytest.raises(StateError, match=r"has stopped early.*quadriga fork"):
        job.resume(steps=100)


def test_a_gang_that_is_killed_in_its_last_evaluation_and_after_it_stops_at_the_same_step(
    pair, tmp_path
):
    job = submit(pair, tmp_path, {"strategy": "pmap"}, dies_at=8, dies_after_the_stop=True)
    assert len(assert_stopped_with_the_best_of_step_4(job).attempts) == 3
    assert (tmp_path / "calls.txt").read_text().split().count("8") == 2
