"""Sweeps with real processes: through kills and Ctrl-C, and against the same jobs by hand."""

import json
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from quadriga.client import Client
from tests.chaos import task as dropout_task
from tests.support.files import write_files
from tests.support.service.cluster import Cluster
from tests.support.training.tiny_job import (
    CHECKPOINT_STEP,
    STEPS,
    arithmetic,
    assert_close,
    read_history,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

RATE = "optimizer.learning_rate"


def grid(*rates, **keys):
    return {"sweep": {"parameters": {RATE: list(rates)}, **keys}}


def trials_past(sweep, step):
    return [t for t in sweep.summary().trials if t.state == "RUNNING" and t.step > step]


def test_a_grid_runs_each_trial_once_through_kills_and_names_the_same_best(
    cluster, tiny, tmp_path, compile_cache
):
    rates = (0.0005, 0.02, 0.002)
    by_hand = {rate: cluster.client.submit(tiny.file, overrides={RATE: rate}) for rate in rates}
    losses = {rate: job.wait(120).metrics["eval/loss"] for rate, job in by_hand.items()}

    with Cluster(tmp_path / "cluster") as own:
        worker = own.start_worker("host", "--compile-cache", compile_cache)
        sweep = own.client.submit(tiny.hold().file, overrides=grid(*rates, stop_early=False))
        waiting = own.command("wait", sweep.id, "--json")
        wait_until(lambda: len(trials_past(sweep, CHECKPOINT_STEP)) == 2, "two trials to train")
        own.coordinator.kill()
        worker.kill_family()
        tiny.release()
        own.start_coordinator()
        own.start_worker("host", "--compile-cache", compile_cache)

        ended = json.loads(waiting.finish().stdout)
        assert [job["parameters"][RATE] for job in ended["trials"]] == sorted(rates, key=losses.get)
        assert ended["best"] == ended["trials"][0]
        assert sorted(len(job.attempts) for job in own.client.jobs()) == [1, 2, 2]
        for job in ended["trials"]:
            expected = by_hand[job["parameters"][RATE]].metrics()
            assert arithmetic(own.client.job(job["id"]).metrics()) == arithmetic(expected)


def test_a_trial_that_was_stopped_early_resumes_to_the_result_by_hand(
    cluster, tiny, submit, undisturbed
):
    """`undisturbed` has the lower rate, which is behind at the first evaluation."""
    tiny.hold()
    occupant = submit(devices=1)  # It keeps the second trial back until the first is ahead.
    keys = grid(0.02, 0.05) | {"eval_every": 20, "args.brake_after": 20}
    sweep = cluster.client.submit(tiny.file, overrides=keys)
    wait_until(lambda: trials_past(sweep, 20), "the first trial's evaluation")
    assert trials_past(sweep, 20)[0].parameters == {RATE: 0.05}, "The grid's order has changed."
    occupant.cancel()
    wait_until(lambda: sweep.summary().counts.get("stopped"), "the second trial to stop")
    tiny.release()
    best, stopped = sweep.wait(120).trials
    assert (best.trial.state, stopped.trial.state) == ("COMPLETED", "STOPPED")

    cluster.command("resume", stopped.id).finish()
    assert [job.trial.state for job in sweep.wait(120).trials] == ["COMPLETED"] * 2
    resumed = cluster.client.job(stopped.id)
    assert resumed.status().attempts[-1].restored_step == stopped.step < STEPS
    losses = [row["loss"] for row in undisturbed.metrics()]
    assert [row["loss"] for row in resumed.metrics()] == pytest.approx(losses, abs=1e-5)


def test_ctrl_c_saves_the_trials_and_the_same_command_continues_to_the_result_by_hand(
    cluster, commands, tmp_path, compile_cache
):
    """The task has dropout and sets no microbatch_size, so its result depends on that size."""
    job_file, brake, home = tmp_path / "job/job.json", tmp_path / "brake", tmp_path / "home"
    for folder in (job_file.parent, home):
        folder.mkdir()
    (home / "compile-cache").symlink_to(compile_cache)
    shutil.copy(Path(dropout_task.__file__), job_file.parent)
    job = {"task": "task.py:build", "args": {"brake": str(brake)}, "steps": 300, "batch_size": 8}
    job_file.write_text(json.dumps(job | grid(0.001, 0.003)))
    history = tmp_path / "history.jsonl"

    def run(devices):
        options = ("--cpu-devices", devices, "--home", home, "--history", history, "--json")
        return commands.start("run", job_file, *options)

    brake.touch()
    first = run(devices=2)
    id = first.wait_for(lambda: re.search(r"Submitted sweep (\S+)", first.stderr), "a sweep")[1]
    with Client((home / "run.lock").read_text()) as client:
        wait_until(lambda: len(trials_past(client.sweep(id), 0)) == 2, "both trials to train")
    first.popen.send_signal(signal.SIGINT)
    stopped = json.loads(first.finish(1).stdout)
    saved = {job["id"]: job["checkpoint_step"] for job in stopped["trials"]}
    assert (stopped["state"], stopped["best"]) == ("CANCELLED", None)
    assert [job["step"] for job in stopped["trials"]] == list(saved.values())

    brake.unlink()
    second = run(devices=1).finish()
    ended = json.loads(second.stdout)
    assert (ended["id"], ended["state"]) == (id, "SUCCEEDED")
    assert {job["id"]: job["attempts"][-1]["restored_step"] for job in ended["trials"]} == saved
    trial = [row for row in read_history(history) if row["job"] == ended["best"]["id"]]

    printed = shlex.split(re.search(r"by itself: quadriga (.*)", second.stderr)[1])
    settings = ["--set", f"{RATE}={ended['best']['parameters'][RATE]}"]
    assert printed[-4:] == [*settings, "--set", "microbatch_size=4"]
    # Alone, the job would have taken both devices of the first run.
    by_hand = cluster.client.submit(job_file, overrides=[settings[1], "resources.devices=2"])
    by_hand.wait(120)
    assert_close(trial, by_hand.metrics())


COLLECTIVE_TASK = """
import jax
import numpy as np

from quadriga.train import Task


def loss(w, x):
    return (((x - jax.lax.pmean(x.mean(), "data")) * w - x) ** 2).mean()


def build():
    return Task(lambda key: np.zeros(()), loss, {"x": np.arange(8.0)})
"""


def test_run_gives_a_loss_with_a_collective_the_devices_of_the_job_alone(commands, tmp_path):
    job = {"task": "task.py:build", "steps": 2, "batch_size": 8} | grid(0.1, 0.2, metric="loss")
    folder = tmp_path / "job"
    write_files(folder, {"task.py": COLLECTIVE_TASK, "job.json": json.dumps(job)})
    options = ("--cpu-devices", 2, "--home", tmp_path / "home", "--json")

    run = commands.start("run", folder / "job.json", *options).finish()

    trials = json.loads(run.stdout)["trials"]
    assert [(job["state"], job["microbatch_size"]) for job in trials] == [("SUCCEEDED", 4)] * 2
    assert "microbatch_size" not in re.search(r"by itself: .*", run.stderr)[0]
