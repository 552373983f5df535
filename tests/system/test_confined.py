"""Real trainers of two users, confined on one secured worker."""

import shutil
from pathlib import Path

import pytest

from tests.support.service.secured import SecuredCoordinator, make_credentials
from tests.support.training.tiny_job import arithmetic, wait_until_held

pytestmark = pytest.mark.slow


def test_users_build_on_each_others_checkpoints_but_compile_for_themselves(
    commands, tiny, tmp_path
):
    credentials, home = make_credentials(tmp_path / "credentials"), tmp_path / "worker"
    vault = tmp_path / "vault"
    vault.mkdir()
    with SecuredCoordinator(credentials, tmp_path / "head") as coordinator:
        ann, bob = (coordinator.client(coordinator.new_token(name)) for name in ("ann", "bob"))
        joining = ("--coordinator", coordinator.address, "--credentials", credentials / "worker")
        commands.serve("worker", *joining, "--home", home, "--cpu-devices", 1, "--hide", vault)

        def finished(job):
            status = job.wait(timeout=120)
            assert status.state == "SUCCEEDED", status.error
            return status

        parent = ann.submit(tiny.hold().file, overrides=["tensorboard=true"])
        wait_until_held(parent)
        tiny.release()
        saved = finished(parent)
        assert list(Path(saved.checkpoint_location).rglob("*tfevents*"))

        fork = bob.job(parent.id).fork(step=160)
        finished(fork)
        assert arithmetic(fork.metrics()) == arithmetic(parent.metrics())
        finished(bob.submit(tiny.file, overrides=[f"init_from={parent.id}", "steps=1"]))
        # Ann's, Bob's, and that of Bob's fork, which runs Ann's code.
        caches = {file.parent for file in home.glob("compile-cache/**/*-cache") if file.is_file()}
        assert sorted(cache.name[:4] for cache in caches) == ["ann-", "bob-", "bob-"]

        hidden = shutil.copytree(saved.checkpoint, vault / "checkpoint")
        overrides = [f"init_from={hidden}", "steps=1", "retries.failures=0"]
        refused = bob.submit(tiny.file, overrides=overrides).wait(timeout=120)
        assert refused.state == "FAILED"
        assert "Permission denied" in refused.error
        assert "Jobs on this cluster are confined" in refused.error
