import grpc
import pytest

from quadriga.v1.job_service_pb2 import ProfileJobRequest
from quadriga.v1.trainer_pb2 import TrainerEvent
from tests.support.service.coordinator_process import PlayedAgent
from tests.support.service.trainer_events import exited, started, steps


def ask(coordinator, job, request_id="first", count=5):
    request = ProfileJobRequest(id=job.id, steps=count, request_id=request_id)
    return coordinator.jobs.ProfileJob(request)


def refusal(*arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        ask(*arguments, **options)
    return caught.value.details()


def profiled(number, error=""):
    return TrainerEvent(profiled={"number": number, "error": error})


@pytest.fixture
def job(coordinator, agent):
    job = coordinator.submit(resources=agent.only)
    agent.call()
    return job


def test_a_repeated_request_is_one_trace_and_wakes_the_agent(coordinator, agent, job):
    held = agent.begin()
    first = ask(coordinator, job)
    [assignment] = agent.finish(held).assignments
    assert (assignment.profile.steps, assignment.profile.path) == (5, first.path)
    assert ask(coordinator, job) == first
    assert "being profiled already" in refusal(coordinator, job, "second")

    agent.say(job, profiled(1))
    second = ask(coordinator, job, "second")
    assert ask(coordinator, job).done and not second.done and second.path != first.path


def test_it_is_done_once_every_host_has_answered_however_often(coordinator, agent):
    peer = PlayedAgent(coordinator, f"{agent.info.id}-peer")
    peer.info.labels.update(agent.info.labels)
    peer.info.incarnation += 1
    peer.call()
    job = coordinator.submit(4, resources=agent.only)
    agent.call(), peer.call()
    ask(coordinator, job)
    agent.add(job.id, profiled(1))
    agent.begin(assignments_version="").result()  # Its answer is lost.
    agent.call()
    assert not ask(coordinator, job).done
    peer.say(job, profiled(1, "No space left on device"))
    answer = ask(coordinator, job)
    assert (answer.done, answer.error) == (True, f"On {peer.info.id}: No space left on device")


def test_a_trace_ends_with_its_attempt_and_the_next_is_not_asked(coordinator, agent, job):
    ask(coordinator, job)
    [successor] = agent.say(job, started(), steps(1, 2), exited("CRASHED")).assignments
    answer = ask(coordinator, job)
    assert answer.done and "attempt ended" in answer.error
    assert not successor.HasField("profile")


def test_bad_requests_are_refused_with_their_reason(coordinator, job):
    assert "Give 1 to 1,000" in refusal(coordinator, job, count=0)
    assert "request_id is empty" in refusal(coordinator, job, "")
    queued = coordinator.submit(resources={"labels": {"nobody": "has this"}})
    assert f"Job {queued.id} is QUEUED. Only a running job" in refusal(coordinator, queued)
    coordinator.cancel(queued)
