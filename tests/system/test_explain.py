"""From a bad step in a job's events to the row that caused it, with commands alone."""

import json
import re

import pytest

from tests.support.service.cluster import Processes

TASK = """
import jax.numpy as jnp
import numpy as np
from quadriga.train import Task

def build():
    x = np.random.default_rng(0).normal(size=(10_000, 3))
    data = {"x": x, "y": x.sum(1)}
    x[4242, 1] = np.inf
    model = {"dense": {"kernel": jnp.ones(3) / 2}}
    return Task(lambda rng: model, loss, data)

def loss(model, x, y):
    return jnp.mean((x @ model["dense"]["kernel"] - y) ** 2)
"""


@pytest.mark.slow
def test_explain_names_the_poisoned_row_of_a_job_that_run_trained(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/task.py").write_text(TASK)
    job_file = tmp_path / "job/job.yaml"
    job_file.write_text("{task: 'task.py:build', steps: 100, batch_size: 100}")
    home = ("--home", tmp_path / "home")
    with Processes(tmp_path) as processes:
        run = processes.start("run", job_file, "--cpu-devices", 2, *home, "--json").finish()
        job = json.loads(run.stdout)
        (event,) = [event for event in job["events"] if event["kind"].upper() == "NON_FINITE"]
        (tmp_path / "job/task.py").unlink()  # The job's own copy is what counts.
        report = processes.start("explain", job["id"], "--step", event["step"], *home).finish()
    assert re.search(r"^ +4242 .* x$", report.stdout, re.MULTILINE)
    assert "First layer: dense, in the forward pass." in report.stdout
