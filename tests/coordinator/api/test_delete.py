from pathlib import Path

import pytest

from quadriga.client import Client, NotFoundError, StateError
from tests.support.files import write_files
from tests.support.service.cluster import Process
from tests.support.service.trainer_events import exited, saved, started, steps


@pytest.fixture
def client(coordinator):
    with Client(coordinator.address) as client:
        yield client


@pytest.fixture
def job(coordinator, agent):
    """It has ended, after a checkpoint."""
    job = coordinator.submit(resources=agent.only, request_id=agent.info.id)
    agent.call()
    agent.say(job, started(), steps(1, 3), saved(3), exited("SUCCEEDED"))
    return job


def write_checkpoint(job):
    return write_files(Path(job.checkpoint_location), {"step-3/weights": "1"})


def test_a_deleted_job_is_gone_with_its_request_id_and_series(coordinator, client, agent, job):
    def succeeded():
        [count] = (s.value for s in coordinator.samples() if s.labels == {"state": "succeeded"})
        return count

    before = succeeded()
    assert client.delete(job.id).step == 3
    handle = client.job(job.id)
    for use in (handle.status, handle.metrics, handle.resume, handle.delete):
        with pytest.raises(NotFoundError):
            use()
    assert job.id not in [listed.id for listed in client.jobs()]
    assert job.id not in coordinator.fetch("/metrics")
    assert succeeded() == before - 1
    again = coordinator.submit(resources=agent.only, request_id=job.request_id)
    assert (again.id != job.id, coordinator.history(again)) == (True, [])


def test_a_live_job_is_refused(coordinator, client, agent):
    running, queued = (coordinator.submit(2, resources=agent.only) for _ in range(2))
    folder = write_checkpoint(running)
    for job, state in ((running, "running"), (queued, "queued")):
        with pytest.raises(StateError, match=f"is {state}. Cancel it before"):
            client.delete(job.id, checkpoints=True)
    assert folder.exists()


def test_the_command_leaves_the_checkpoints_and_says_where(coordinator, job, tmp_path):
    folder = write_checkpoint(job)
    command = Process(tmp_path, "delete", job.id, "--coordinator", coordinator.address).finish()
    command.kill_family()
    assert command.stdout == f"Deleted job {job.id}. Its checkpoints stay in {folder}.\n"
    assert (folder / "step-3/weights").exists()


def test_checkpoints_go_when_asked_but_not_what_they_link_to(client, job, tmp_path):
    folder, elsewhere = write_checkpoint(job), write_files(tmp_path, {"precious": "1"})
    (folder / "link").symlink_to(elsewhere)
    client.delete(job.id, checkpoints=True)
    assert (folder.exists(), (elsewhere / "precious").exists()) == (False, True)


@pytest.mark.parametrize("inside", ["", "/step-3"])
def test_checkpoints_stay_until_a_job_that_starts_from_them_has_its_own(
    coordinator, client, agent, job, inside
):
    folder = write_checkpoint(job)
    tuning = coordinator.submit(resources=agent.only, init_from=f"{folder}{inside}")
    with pytest.raises(StateError, match=f"job {tuning.id} starts from"):
        client.delete(job.id, checkpoints=True)
    assert (folder / "step-3/weights").exists()
    agent.call()
    agent.say(tuning, started(), steps(1, 1), saved(1))
    client.delete(job.id, checkpoints=True)
    assert not folder.exists()


def test_checkpoints_that_another_coordinator_has_continued_stay(client, job):
    folder = write_files(write_checkpoint(job), {"attempts/1": "", "attempts/2": ""})
    with pytest.raises(StateError, match="Another coordinator has continued"):
        client.delete(job.id, checkpoints=True)
    assert (folder / "step-3/weights").exists()


def test_checkpoints_that_the_coordinator_cannot_see_are_not_called_deleted(client, job):
    with pytest.raises(StateError, match=f"Nothing was deleted. Remove {job.checkpoint_location}"):
        client.delete(job.id, checkpoints=True)
    assert client.job(job.id).status().state == "SUCCEEDED"
