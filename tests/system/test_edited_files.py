"""`quadriga run` again, after files in the job's folder have been edited."""

import json
import re
import signal

import pytest

from quadriga.client import Client
from tests.support.files import write_files
from tests.support.training.tiny_job import read_history
from tests.support.waiting import wait_until

# The loss is the sum of the numbers in the files. The job waits after step LAST, if that is set.
TASK = """
import os, time
from pathlib import Path
import numpy as np
from quadriga.train import Task

def number(name):
    return float(np.fromfile(name, sep=" ")[0])  # Read by C.

def build():
    early = number("config.json") + (number("extra") if Path("extra").exists() else 0)

    def train_data(step, indices):
        if step > int(os.environ.get("LAST", step)):
            time.sleep(600)
        return {"x": np.full(len(indices), early + (number("late") if step > 4 else 0))}

    return Task(lambda rng: {"w": np.zeros(())}, lambda m, x: (x + 0 * m["w"]).mean(), train_data)
"""
JOB = "{task: task.py:build, steps: 8, batch_size: 1, checkpoint: {every: 2}}"


@pytest.mark.slow
def test_an_edit_starts_a_new_job_only_if_the_task_reads_the_file(commands, tmp_path):
    files = {"task.py": TASK, "job.yaml": JOB, "config.json": "1", "late": "10"}
    folder, home, history = write_files(tmp_path / "job", files), tmp_path / "home", tmp_path / "h"
    options = ("--home", home, "--cpu-devices", 1, "--history", history, "--json")

    def run(*more, env=None):
        return commands.start("run", folder / "job.yaml", *options, *more, env=env)

    def interrupted(*more, by=signal.SIGINT):
        process = run(*more, env={"LAST": "2"})
        said = process.wait_for(lambda: re.search(r"Submitted job (\S+)", process.stderr), "a job")
        with Client((home / "run.lock").read_text()) as client:
            wait_until(lambda: client.job(said[1]).status().checkpoint, "a checkpoint", timeout=120)
        process.popen.send_signal(by)
        process.popen.wait(120)
        return said[1], process.stderr

    first, _ = interrupted()
    write_files(folder, {"config.json": "2"})
    second, said = interrupted()
    assert f"Leaving job {first} (job) at step 2/8, since config.json has changed." in said
    assert f"quadriga resume {first} --home {home}" in said

    write_files(folder, {"extra": "100"})
    third, said = interrupted(by=signal.SIGKILL)
    assert f"Continuing job {second}" in said
    assert f"Leaving job {second} (job) at step 2/8, since extra is new." in said

    write_files(folder, {"late": "20", "run.log": "written beside the job"})
    job = json.loads(run().finish().stdout)
    assert (job["id"], job["attempts"][-1]["restored_step"]) == (third, 2)
    assert [row["loss"] for row in read_history(history)] == [102] * 4 + [122] * 4
