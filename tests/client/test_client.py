import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from quadriga.client import Client, InputError, NotFoundError, StateError, UnreachableError
from quadriga.client import client as client_module
from quadriga.client import job as job_module
from quadriga.v1.job_service_pb2 import DownloadBundleRequest
from quadriga.v1.job_service_pb2_grpc import JobServiceStub
from quadriga.wire.bundles import archive
from quadriga.wire.transport.channels import open_channel
from tests.support.files import write_files
from tests.support.service.cluster import Cluster, dead_address
from tests.support.service.scripted_worker import ScriptedWorker

# No worker has this label, so the job stays in the queue.
JOB = {"task": "lm", "steps": 10, "batch_size": 4, "resources": {"labels": {"only": "nobody"}}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "--worker-timeout", 600) as cluster:
        yield cluster


@pytest.fixture
def running(cluster):
    worker = ScriptedWorker(cluster.address)
    job = cluster.client.submit(JOB | {"resources": worker.resources})
    worker.start()
    return job, worker


def test_a_job_file_is_submitted_with_its_folder_and_overrides(cluster, tmp_path):
    data = random.Random(0).randbytes(2**21).hex()
    files = {"try.yaml": "{task: 'task.py:build', steps: 5, batch_size: 2}", "task.py": ""}
    write_files(tmp_path / "job", files | {"data.txt": data})
    status = cluster.client.submit(tmp_path / "job/try.yaml", overrides=["args.layers=4"]).status()
    assert (status.name, status.state, status.spec["args"]) == ("try", "QUEUED", {"layers": 4})
    with open_channel(cluster.address) as channel:
        request = DownloadBundleRequest(digest=status.bundle_digest)
        pieces = [piece.chunk for piece in JobServiceStub(channel).DownloadBundle(request)]
    archive.unpack(b"".join(pieces), tmp_path / "copy")
    assert (tmp_path / "copy/data.txt").read_text() == data
    cluster.client.job(status.id).cancel()


def test_a_bundle_is_uploaded_only_when_the_coordinator_lacks_it(cluster, tmp_path, monkeypatch):
    uploads, upload = [], Client.upload
    monkeypatch.setattr(Client, "upload", lambda *args: uploads.append(upload(*args)))
    folder = write_files(tmp_path, {"notes.txt": str(tmp_path)})
    first, second = (cluster.client.submit(JOB, folder=folder) for _ in range(2))
    assert first.id != second.id
    assert len(uploads) == 1


def test_a_dict_that_needs_files_must_say_where_they_are(cluster):
    with pytest.raises(InputError, match="folder="):
        cluster.client.submit(JOB | {"task": "task.py:build"})


def test_a_request_id_gives_one_job_and_refuses_other_contents(cluster):
    first, second = (cluster.client.submit(JOB, request_id="once") for _ in range(2))
    assert first.id == second.id
    with pytest.raises(InputError, match="once"):
        cluster.client.submit(JOB | {"steps": 11}, request_id="once")


def test_waiting_returns_the_final_status_and_the_history_has_every_step(running, monkeypatch):
    monkeypatch.setattr(job_module, "_PAGE_SIZE", 3)
    job, worker = running
    worker.train(range(1, 11), grad_norm=math.inf)
    worker.save(10)
    with pytest.raises(TimeoutError, match=job.id):
        job.wait(timeout=0)
    worker.exit("SUCCEEDED")
    status = job.wait(timeout=30)
    assert (status.state, status.step, status.error) == ("SUCCEEDED", 10, None)
    assert (status.checkpoint, status.attempts[0].workers) == ("/checkpoints/10", {worker.id: [0]})
    assert job.wait(timeout=0) == status
    rows = [(row["step"], row["loss"], row["grad_norm"]) for row in job.metrics()]
    assert rows == [(step, 1 / step, math.inf) for step in range(1, 11)]
    assert [row["step"] for row in job.metrics(after_step=8)] == [9, 10]


def test_a_job_is_cancelled_then_resumed_with_more_steps_and_devices(running):
    job, worker = running
    with pytest.raises(StateError):
        job.resume()
    job.cancel()
    worker.exit("STOPPED")
    assert job.wait(timeout=30).state == "CANCELLED"
    job.resume(steps=20, resources=worker.resources | {"devices": 2})
    worker.start()
    assert (worker.assignment.spec.steps, worker.assignment.devices) == (20, [0, 1])


def test_waiting_and_following_ride_through_a_coordinator_restart(cluster, running):
    job, worker = running
    worker.print("before")
    updates, lines = job.watch(), job.logs(follow=True)
    assert (next(updates).state, next(lines).text) == ("RUNNING", "before")
    cluster.coordinator.kill()
    with ThreadPoolExecutor() as pool:
        later_updates, later_lines = pool.submit(list, updates), pool.submit(list, lines)
        submitted = pool.submit(cluster.client.submit, JOB | {"name": "during the outage"})
        cluster.start_coordinator()
        worker.print("after")
        worker.exit("FAILED", "ValueError: no")
    assert later_updates.result()[-1].error == "ValueError: no"
    assert [line.text for line in later_lines.result()] == ["after"]
    named = [status.id for status in cluster.client.jobs() if status.name == "during the outage"]
    assert named == [submitted.result().id]


def test_lists_come_whole_across_pages(cluster, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE_SIZE", 2)
    ids = [cluster.client.submit(JOB).id for _ in range(5)]
    workers = {ScriptedWorker(cluster.address).id for _ in range(3)}
    cluster.client.job(ids[2]).cancel()
    assert [status.id for status in cluster.client.jobs()][:5] == ids[::-1]
    assert cluster.client.jobs(["cancelled"])[0].id == ids[2]
    assert workers <= {worker.id for worker in cluster.client.workers()}


def test_a_worker_is_drained_and_put_back(cluster):
    worker = ScriptedWorker(cluster.address)
    assert cluster.client.drain(worker.id).state == "DRAINING"
    assert cluster.client.drain(worker.id, undo=True).state == "READY"


def test_an_unknown_id_is_not_found(cluster):
    job = cluster.client.job("no-such-job")
    for call in (job.status, job.wait, job.metrics, job.cancel, lambda: list(job.logs())):
        with pytest.raises(NotFoundError, match="no-such-job"):
            call()


def test_the_next_address_is_tried_when_one_does_not_answer(cluster, monkeypatch):
    with dead_address() as dead:
        monkeypatch.setenv("QUADRIGA_COORDINATOR", f"{dead}, {cluster.address}")
        with Client() as client:
            assert client.submit(JOB).status().state == "QUEUED"


def test_an_address_that_never_answered_is_given_up_even_by_wait():
    with (
        dead_address() as dead,
        Client(dead) as client,
        pytest.raises(UnreachableError, match=dead),
    ):
        client.job("any").wait()
