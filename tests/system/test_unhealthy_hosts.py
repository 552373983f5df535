"""What a user sees on a machine whose libraries do not import, or whose disk is full."""

import importlib.metadata

import pytest

from tests.support.broken_library import ERROR, shadow
from tests.support.infrastructure.small_disk import mounted
from tests.support.service.cluster import Cluster
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_run_says_which_import_fails_and_does_not_try_again(commands, tiny, tmp_path):
    env = shadow(tmp_path / "site", "flax")
    options = ("--home", tmp_path / "home", "--cpu-devices", 1)
    said = commands.start("run", tiny.file, *options, env=env).finish(2).stderr
    assert ERROR in said.splitlines()[-1] and said.count(ERROR) == 1
    assert f"jax {importlib.metadata.version('jax')}" in said
    assert "Attempt 2" not in said


def test_check_says_which_import_fails(commands, tiny, tmp_path):
    said = commands.start("check", tiny.file, env=shadow(tmp_path / "site", "jax")).finish(2).stderr
    assert (ERROR in said, len(said.splitlines())) == (True, 1)


@pytest.mark.slow
def test_a_job_waits_with_the_cause_and_goes_to_a_sound_worker(tiny, tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.start_worker("broken", "--no-spare", env=shadow(tmp_path / "site", "jax"))
        job = cluster.client.submit(tiny.file, overrides=["retries.failures=0", "steps=1"])
        wait_until(lambda: ERROR in (job.status().wait_reason or ""), "the cause")
        [worker] = cluster.client.workers()
        assert (worker.state, ERROR in worker.reason) == ("UNHEALTHY", True)
        cluster.start_worker("sound", "--no-spare")
        status = job.wait(timeout=120)
    assert [attempt.outcome for attempt in status.attempts] == ["HOST_FAULT", "SUCCEEDED"]


@pytest.mark.slow
def test_run_saves_when_its_home_fills_up_and_starts_on_no_full_disk(commands, tiny, tmp_path):
    with mounted(tmp_path / "disk", "size=32m") as disk:
        options = ("--cpu-devices", 1, "--checkpoints", tmp_path / "saved")
        options += ("--set", "steps=100000000", "--set", "checkpoint.every=100000000")
        run = commands.start("run", tiny.file, "--home", disk.path / "first", *options)
        run.wait_for(lambda: "  loss " in run.stderr, "a step")
        disk.fill()
        said = run.finish(2).stderr
        assert "Steps from 1 on are lost, unless" in said and "disk is full" in said
        assert list(tmp_path.glob("saved/*/step-*/quadriga.json"))
        run = commands.start("run", tiny.file, "--home", disk.path / "home", "--cpu-devices", 1)
        said = run.finish(2).stderr
    assert "is full" in said or "No space left" in said
    assert "Traceback" not in said
