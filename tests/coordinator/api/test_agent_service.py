import grpc
import pytest

from quadriga.v1 import job_pb2
from tests.support.service.coordinator_process import PlayedAgent
from tests.support.service.trainer_events import exited, log, saved, started, steps


@pytest.fixture
def job(coordinator, agent):
    job = coordinator.submit(resources=agent.only)
    agent.call()
    return job


def test_a_held_call_is_answered_by_a_submit_and_by_a_cancel(coordinator, agent):
    held = agent.begin()
    coordinator.is_leading()  # By the time of its answer, the call before it is being held.
    assert not held.done()
    job = coordinator.submit(resources=agent.only)
    [assignment] = agent.finish(held).assignments
    assert (assignment.job_id, assignment.devices, assignment.stop) == (job.id, [0], False)
    held = agent.begin()
    coordinator.cancel(job)
    assert agent.finish(held).assignments[0].stop


def test_a_call_is_not_held_past_its_deadline(agent):
    assert agent.begin(timeout=3).result().assignments_version == agent.version


def test_the_report_of_a_crash_is_answered_with_the_next_attempt(agent, job):
    response = agent.say(job, started(), steps(1, 7), saved(5), exited("CRASHED"))
    [assignment] = response.assignments
    assert (assignment.attempt, assignment.checkpoint.step, assignment.history_step) == (2, 5, 7)


def test_a_report_whose_answer_was_lost_counts_once(coordinator, agent, job):
    for events in ([started(), steps(1, 2), log("once")], [steps(3, 3), exited("SUCCEEDED")]):
        agent.add(job.id, *events)
        agent.begin().result()
    assert agent.call().acknowledgements[0].sequence == 5
    assert [row.step for row in coordinator.history(job)] == [1, 2, 3]
    assert coordinator.log(job) == ["once"]
    assert coordinator.get(job).state == job_pb2.JOB_STATE_SUCCEEDED


def test_a_rollback_takes_the_history_and_the_newest_values_back(coordinator, agent, job):
    def values(step):
        return {"loss": step} | ({"eval/loss": step} if step in (10, 90) else {})

    agent.say(job, started(), steps(1, 95, values), saved(80), saved(90), exited("CRASHED"))
    agent.say(job, started(restored_step=80))
    view = coordinator.get(job)
    assert (view.step, view.checkpoint.step) == (80, 80)
    assert view.metrics == {"loss": 80, "eval/loss": 10}
    agent.say(job, steps(81, 82, lambda step: {"loss": -step}))
    assert [row.values["loss"] for row in coordinator.history(job)] == [*range(1, 81), -81, -82]


def test_steps_that_never_arrived_are_asked_for_again(coordinator, agent, job):
    response = agent.say(job, started(), steps(1, 3), steps(6, 8), saved(8), exited("CRASHED"))
    assert response.assignments[0].history_step == 3
    response = agent.say(job, started(8), steps(4, 9), exited("CRASHED"))
    assert response.assignments[0].history_step == 9
    assert [row.step for row in coordinator.history(job)] == list(range(1, 10))


def test_a_new_incarnation_ends_the_old_ones_attempt_and_fences_it(coordinator, agent, job):
    held = agent.begin()
    successor = PlayedAgent(coordinator, agent.info.id, incarnation=2)
    assert held.exception().code() == grpc.StatusCode.ABORTED
    assert agent.begin().exception().code() == grpc.StatusCode.ABORTED
    assert successor.call().assignments[0].attempt == 2
    assert coordinator.get(job).attempts[0].outcome == job_pb2.OUTCOME_WORKER_LOST


@pytest.mark.parametrize(
    ("worker_id", "info", "words"),
    [
        ("", {}, "worker.id is empty"),
        ("w", {"devices": 0}, "device_count is 0"),
        ("w", {"platform": "abacus"}, "Use cpu, gpu or tpu"),
        ("w", {"slice": {"id": "s", "host_count": 2, "host_index": 2}}, "host 2 of 2"),
    ],
)
def test_a_worker_that_makes_no_sense_is_refused(coordinator, worker_id, info, words):
    with pytest.raises(grpc.RpcError, match=words):
        PlayedAgent(coordinator, worker_id, **info)
