import hashlib
import json
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from quadriga.v1 import job_pb2, worker_pb2
from quadriga.v1 import job_service_pb2 as pb
from quadriga.wire.bundles.archive import CHUNK_BYTES, MAX_BUNDLE_BYTES
from tests.support.bundles import bundle_of
from tests.support.service.coordinator_process import PlayedAgent
from tests.support.service.trainer_events import exited, log, saved, started, steps

NOWHERE = {"labels": {"test": "no worker has this"}}


@contextmanager
def refused(code, words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, words in caught.value.details()) == (code, True), caught.value


def run(coordinator, agent, *events, **fields):
    job = coordinator.submit(resources=agent.only, **fields)
    agent.call()
    agent.say(job, *events)
    return job


def test_a_submitted_job_has_its_defaults_a_location_and_a_reason_to_wait(coordinator):
    job = coordinator.submit(resources=NOWHERE)
    assert (job.spec.optimizer.name, job.state) == ("adamw", job_pb2.JOB_STATE_QUEUED)
    assert job.checkpoint_location == f"{coordinator.home}/checkpoints/{job.id}"
    assert job.wait_reason.startswith("No worker has")
    assert job.queue_position > 0
    assert coordinator.cancel(job).state == job_pb2.JOB_STATE_CANCELLED


def test_one_request_id_makes_one_job_even_in_a_race(coordinator):
    with ThreadPoolExecutor(8) as pool:
        jobs = pool.map(lambda _: coordinator.submit(request_id="r", resources=NOWHERE), range(8))
    assert len({job.id for job in jobs}) == 1
    with refused("ALREADY_EXISTS", "other contents"):
        coordinator.submit(request_id="r", resources=NOWHERE, steps=5)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"batch_size": 10, "microbatch_size": 4}, "INVALID_ARGUMENT", "not a multiple"),
        ({"args_json": "{"}, "INVALID_ARGUMENT", "not JSON"),
        ({"args_json": '{"a":' + "[" * 900 + "]" * 900 + "}"}, "INVALID_ARGUMENT", "nested"),
        ({"args_json": " " * 2**20}, "INVALID_ARGUMENT", "the limit is"),
        ({"task": "é" * 50_000}, "INVALID_ARGUMENT", "task is"),
        ({"request_id": "a\0"}, "INVALID_ARGUMENT", "printable"),
        ({"bundle_digest": "../x"}, "INVALID_ARGUMENT", "UploadBundle"),
        ({"bundle_digest": "0" * 64}, "FAILED_PRECONDITION", "Upload it first"),
    ],
)
def test_a_bad_submission_is_refused_with_a_sentence(coordinator, fields, code, words):
    with refused(code, words):
        coordinator.submit(**fields)


def test_a_refusal_carries_a_reason_for_programs(coordinator):
    with pytest.raises(grpc.RpcError) as caught:
        next(coordinator.jobs.WatchJob(pb.WatchJobRequest(id="nothing")))
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(caught.value).details[0].Unpack(info)
    assert (caught.value.code().name, info.reason) == ("NOT_FOUND", "JOB_NOT_FOUND")


def test_a_bundle_comes_back_as_it_went_in(coordinator):
    data = bundle_of(random.randbytes(2_500_000))
    digest = coordinator.upload(data[:5], data[5:])
    assert digest == hashlib.sha256(data).hexdigest() == coordinator.upload(data)
    assert coordinator.download(digest) == data
    with refused("NOT_FOUND", "no bundle"):
        coordinator.download("1" * 64)


def test_an_endless_bundle_is_refused_at_the_limit(coordinator):
    piece = pb.UploadBundleRequest(chunk=bytes(CHUNK_BYTES))
    with refused("INVALID_ARGUMENT", f"{MAX_BUNDLE_BYTES // 2**20} MiB"):
        coordinator.jobs.UploadBundle(iter(lambda: piece, None))


def test_jobs_are_paged_newest_first_while_more_arrive(coordinator):
    ids = [coordinator.cancel(coordinator.submit(resources=NOWHERE)).id for _ in range(4)]
    request = pb.ListJobsRequest(page_size=2, states=[job_pb2.JOB_STATE_CANCELLED])
    first = coordinator.jobs.ListJobs(request)
    coordinator.cancel(coordinator.submit(resources=NOWHERE))
    request.page_token = first.next_page_token
    second = coordinator.jobs.ListJobs(request)
    assert [job.id for job in [*first.jobs, *second.jobs]] == ids[::-1]
    for token in (first.next_page_token, "é!"):
        with refused("INVALID_ARGUMENT", "page_token"):
            coordinator.jobs.ListJobs(pb.ListJobsRequest(page_token=token))
    with refused("INVALID_ARGUMENT", "page_size is -1"):
        coordinator.jobs.ListJobs(pb.ListJobsRequest(page_size=-1))


def test_workers_are_paged_by_id_and_can_be_drained(coordinator, agent):
    for name in ("page-2", "page-1"):
        PlayedAgent(coordinator, name)
    drained = coordinator.jobs.DrainWorker(pb.DrainWorkerRequest(id=agent.info.id)).worker
    assert (drained.state, bool(drained.reason)) == (worker_pb2.WORKER_STATE_DRAINING, True)
    request, ids = pb.ListWorkersRequest(page_size=2), []
    while not ids or request.page_token:
        response = coordinator.jobs.ListWorkers(request)
        ids += [worker.info.id for worker in response.workers]
        request.page_token = response.next_page_token
    assert ids == sorted({*ids, "page-1", "page-2", agent.info.id})
    with refused("NOT_FOUND", "no worker"):
        coordinator.jobs.DrainWorker(pb.DrainWorkerRequest(id="nobody"))


def test_the_history_is_paged_and_thinned(coordinator, agent):
    job = run(coordinator, agent, started(), steps(1, 1003))

    def listed(**fields):
        return [row.step for row in coordinator.history(job, **fields)]

    assert listed() == listed(max_points=2000) == list(range(1, 1004))
    assert listed(after_step=1000, page_size=2) == [1001, 1002, 1003]
    assert listed(max_points=4, page_size=3) == [250, 501, 752, 1003]
    assert (listed(max_points=1), listed(after_step=5000)) == ([1003], [])


def test_a_followed_log_runs_across_attempts_to_the_end(coordinator, agent):
    job = run(coordinator, agent, log("one"))
    stream = coordinator.jobs.StreamLogs(pb.StreamLogsRequest(id=job.id, follow=True))
    assert [line.text for line in next(stream).lines] == ["one"]
    agent.say(job, log("two\0"), exited("CRASHED"))
    agent.say(job, log("three"), exited("SUCCEEDED"))
    rest = [(line.attempt, line.text) for response in stream for line in response.lines]
    assert rest == [(1, "two\0"), (2, "three")]
    assert coordinator.log(job, after_sequence=2) == ["three"]


def test_hundreds_of_watchers_starve_nobody_and_all_see_the_end(coordinator, agent):
    job = run(coordinator, agent, started())
    watches = [coordinator.jobs.WatchJob(pb.WatchJobRequest(id=job.id)) for _ in range(250)]
    assert {next(watch).job.state for watch in watches} == {job_pb2.JOB_STATE_RUNNING}
    assert coordinator.submit(resources=NOWHERE).id
    agent.say(job, steps(1, 2), exited("SUCCEEDED"))
    ends = {(last.job.state, last.job.step) for *_, last in watches}
    assert ends == {(job_pb2.JOB_STATE_SUCCEEDED, 2)}


def test_a_finished_job_resumes_only_with_more_steps(coordinator, agent):
    job = run(coordinator, agent, started(microbatch_size=7), steps(1, 9), steps=9, batch_size=7)

    def resume(**fields):
        return coordinator.jobs.ResumeJob(pb.ResumeJobRequest(id=job.id, **fields)).job

    with refused("FAILED_PRECONDITION", "is running"):
        resume()
    agent.say(job, saved(9), exited("SUCCEEDED"))
    with refused("FAILED_PRECONDITION", "more steps"):
        resume()
    resumed = resume(steps=20, resources={"devices": 2}, request_id="again")
    assert len(resume(steps=20, resources={"devices": 2}, request_id="again").attempts) == 2
    spec = resumed.spec
    assert (spec.steps, spec.optimizer.schedule_steps, spec.microbatch_size) == (20, 9, 7)
    assert (spec.resources.devices, spec.resources.labels) == (2, agent.only["labels"])
    assert agent.call().assignments[0].checkpoint.step == 9
    agent.say(job, exited("FAILED"))
    with refused("FAILED_PRECONDITION", "checkpoint at step 9"):
        resume(steps=8)


def test_a_job_with_collectives_never_has_its_microbatch_size_pinned(coordinator, agent):
    begun = started(microbatch_size=6, has_collectives=True)
    job = run(coordinator, agent, begun, exited("FAILED"), batch_size=6)

    def resume(devices):
        request = pb.ResumeJobRequest(id=job.id, resources={"devices": devices})
        return coordinator.jobs.ResumeJob(request).job

    with refused("INVALID_ARGUMENT", "calls a collective"):
        resume(4)
    assert not resume(2).spec.HasField("microbatch_size")


def test_health_is_served_over_grpc_and_http(coordinator):
    status = health_pb2_grpc.HealthStub(coordinator.channel).Check(health_pb2.HealthCheckRequest())
    assert status.status == health_pb2.HealthCheckResponse.SERVING
    assert (coordinator.fetch("/healthz"), coordinator.fetch("/readyz")) == ("ok\n", "leading\n")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_alone_submits_and_follows_a_job(coordinator, agent):
    def grpcurl(method, request):
        target = [coordinator.address, f"quadriga.v1.JobService/{method}"]
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), *target]
        return json.loads(subprocess.check_output(command))["job"]

    spec = {"task": "lm", "steps": 1, "batch_size": 1, "resources": agent.only}
    job = job_pb2.Job(id=grpcurl("SubmitJob", {"spec": spec})["id"])
    agent.call()
    agent.say(job, exited("SUCCEEDED"))
    assert grpcurl("WatchJob", {"id": job.id})["state"] == "JOB_STATE_SUCCEEDED"
