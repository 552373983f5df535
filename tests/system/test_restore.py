"""A real job outlives a restored database, and is then deleted with its checkpoints."""

import shutil

import pytest

from tests.support.infrastructure.s3 import PROBE, running_s3
from tests.support.service.cluster import Cluster
from tests.support.training.tiny_job import STEPS, arithmetic, wait_until_held


@pytest.mark.slow
def test_a_job_that_ended_after_the_backup_ends_again_from_its_checkpoint(tiny, tmp_path):
    backup = tmp_path / "quadriga.backup"
    with running_s3(tmp_path) as s3, Cluster(tmp_path, "--checkpoints", s3.url) as cluster:
        cluster.start_worker("host", devices=1)
        job = cluster.client.submit(tiny.hold().file)
        wait_until_held(job)
        cluster.start("backup", backup, "--home", cluster.home).finish()
        tiny.release()
        assert job.wait(timeout=120).state == "SUCCEEDED"
        history = job.metrics()

        cluster.coordinator.kill()
        for file in cluster.home.glob("quadriga.db*"):
            file.unlink()
        shutil.copy(backup, cluster.home / "quadriga.db")
        cluster.start_coordinator()
        status = job.wait(timeout=120)
        assert (status.state, status.attempts[-1].restored_step) == ("SUCCEEDED", STEPS)
        assert arithmetic(job.metrics()) == arithmetic(history)

        s3.files.pipe(f"{status.checkpoint_location}-other/kept", b"1")
        cluster.command("delete", job.id, "--checkpoints").finish()
        left = [path.split("/", 1)[1] for path in s3.files.find(s3.url) if path != PROBE]
        assert left == [f"{job.id}-other/kept"]
