"""A whole run whose checkpoints go to a real S3 server on loopback."""

import json
import re

import pytest

from quadriga.client import Client
from tests.support.infrastructure.s3 import running_s3
from tests.support.training.tiny_job import (
    CHECKPOINT_STEP,
    STEPS,
    assert_close,
    read_history,
    wait_until_held,
)


@pytest.mark.slow
def test_a_gang_saves_to_a_bucket_and_resumes_from_it(undisturbed, commands, tiny, tmp_path):
    home, history = tmp_path / "home", tmp_path / "history.jsonl"
    with running_s3(tmp_path) as s3:
        places = ("--home", home, "--history", history, "--checkpoints", f"{s3.url}/runs")
        gang = ("--workers", 2, "--cpu-devices", 1)
        run = commands.start("run", tiny.hold().file, *places, *gang, "--json")
        said = run.wait_for(lambda: re.search(r"Submitted job (\S+)", run.stderr), "a job")
        with Client((home / "run.lock").read_text()) as client:
            wait_until_held(client.job(said[1]))[0].kill()
        tiny.release()
        job = json.loads(run.finish().stdout)
        assert s3.files.exists(f"{job['checkpoint']}/quadriga.json")
    assert job["checkpoint"].startswith(f"{s3.url}/runs/{job['id']}/step-{STEPS:08d}")
    attempts = [(len(one["workers"]), one["restored_step"]) for one in job["attempts"]]
    assert attempts == [(2, 0), (2, CHECKPOINT_STEP)]
    assert_close(read_history(history), undisturbed.metrics())
    assert not list(home.rglob("quadriga.json"))
