"""Sweeps over real gRPC, with agents that the test plays."""

import json
import sqlite3
from contextlib import closing

import grpc
import pytest

from quadriga.coordinator.store.backup import back_up
from quadriga.v1 import job_pb2, job_service_pb2
from quadriga.v1 import sweep_service_pb2 as pb
from quadriga.v1.sweep_service_pb2_grpc import SweepServiceStub
from tests.support.service.coordinator_process import CoordinatorProcess, PlayedAgent
from tests.support.service.sweep_story import evaluated, sweep_spec
from tests.support.service.trainer_events import exited, job_spec, saved, started
from tests.support.waiting import wait_until


class Sweeps:
    def __init__(self, coordinator):
        self.stub = SweepServiceStub(coordinator.channel)

    def submit(self, agent, values, request_id="", **keys):
        spec = sweep_spec({"args.x": values}, {"resources": agent.only}, **keys)
        return self.stub.SubmitSweep(pb.SubmitSweepRequest(spec=spec, request_id=request_id)).sweep

    def get(self, sweep):
        return self.stub.GetSweep(pb.GetSweepRequest(id=sweep.id)).sweep

    def ended(self, sweep):
        *_, last = self.stub.WatchSweep(pb.WatchSweepRequest(id=sweep.id), timeout=60)
        return last.sweep


@pytest.fixture
def sweeps(coordinator):
    return Sweeps(coordinator)


@pytest.fixture
def agent(coordinator, request):
    return PlayedAgent(coordinator, request.node.name, devices=1)


def next_trial(agent):
    """Returns the assignment as something with an `id`, and its parameter."""
    (assignment,) = wait_until(lambda: agent.call().assignments, "a trial")
    return job_pb2.Job(id=assignment.job_id), json.loads(assignment.spec.args_json)["x"]


def complete(agent, value=None, restored_step=0):
    job, x = next_trial(agent)
    steps = evaluated(restored_step + 1, 160, x if value is None else value)
    agent.say(job, started(restored_step), steps, saved(160), exited("SUCCEEDED"))
    return job


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as error:
        call(request)
    return f"{error.value.code().name}: {error.value.details()}"


def test_a_trial_is_stopped_then_resumed_and_the_sweep_is_deleted_whole(coordinator, sweeps, agent):
    sweep = sweeps.submit(agent, [1, 2])
    first = complete(agent, 1.0)
    second, _ = next_trial(agent)
    agent.say(second, started(), evaluated(1, 10, 2.0))
    wait_until(lambda: agent.call().assignments[0].stop, "the stop")
    deletion = pb.DeleteSweepRequest(id=sweep.id)
    assert "is running. Cancel it first" in refusal(sweeps.stub.DeleteSweep, deletion)
    agent.say(second, saved(10), exited("STOPPED"))
    sweep = sweeps.ended(sweep)
    assert (sweep.best.job_id, dict(sweep.counts)) == (first.id, {"completed": 1, "stopped": 1})
    listed = coordinator.jobs.ListJobs(job_service_pb2.ListJobsRequest(sweep_id=sweep.id)).jobs
    assert [job.trial for job in reversed(listed)] == list(sweep.trials)
    assert f"such as the best, {first.id}" in refusal(coordinator.get, sweep)
    resumption = pb.ResumeSweepRequest(id=sweep.id)
    assert "has run all its trials" in refusal(sweeps.stub.ResumeSweep, resumption)

    coordinator.jobs.ResumeJob(job_service_pb2.ResumeJobRequest(id=second.id))
    assert sweeps.get(sweep).state == job_pb2.JOB_STATE_RUNNING
    complete(agent, 0.5, restored_step=10)
    assert sweeps.ended(sweep).best.job_id == second.id

    sweeps.stub.DeleteSweep(deletion)
    assert refusal(sweeps.get, sweep).startswith("NOT_FOUND")
    assert refusal(coordinator.get, first).startswith("NOT_FOUND")


def test_a_repeated_submit_or_resume_changes_nothing(sweeps, agent):
    agent.only = {"labels": {"worker": "none"}}
    sweep = sweeps.submit(agent, [1, 2], request_id="sweep once")
    assert sweeps.submit(agent, [1, 2], request_id="sweep once").id == sweep.id
    other = refusal(lambda values: sweeps.submit(agent, values, request_id="sweep once"), [3])
    assert other.startswith("ALREADY_EXISTS")
    states = []
    for _ in range(2):
        sweeps.stub.CancelSweep(pb.CancelSweepRequest(id=sweep.id))
        request = pb.ResumeSweepRequest(id=sweep.id, request_id="again")
        states.append(sweeps.stub.ResumeSweep(request).sweep.state)
    assert states == [job_pb2.JOB_STATE_QUEUED, job_pb2.JOB_STATE_CANCELLED]


def test_sweeps_are_listed_newest_first_in_pages(sweeps, agent):
    agent.only = {"labels": {"worker": "none"}}
    older, newer = (sweeps.submit(agent, [1]).id for _ in range(2))
    first = sweeps.stub.ListSweeps(pb.ListSweepsRequest(page_size=1))
    second = sweeps.stub.ListSweeps(pb.ListSweepsRequest(page_token=first.next_page_token))
    assert [*(sweep.id for sweep in first.sweeps), second.sweeps[0].id] == [newer, older]
    for sweep_id in (older, newer):
        sweeps.stub.CancelSweep(pb.CancelSweepRequest(id=sweep_id))


def test_a_bad_range_and_a_spec_of_the_other_kind_are_refused(coordinator, sweeps):
    bad = sweep_spec({"optimizer.b1": {"min": 0.5, "max": 1}}, trials=2)
    answer = refusal(sweeps.stub.SubmitSweep, pb.SubmitSweepRequest(spec=bad))
    assert answer.startswith("INVALID_ARGUMENT: sweep.parameters gives a trial optimizer.b1=1.0")
    plain = pb.SubmitSweepRequest(spec=job_spec())
    assert "Submit it as a job" in refusal(sweeps.stub.SubmitSweep, plain)
    swept = job_service_pb2.SubmitJobRequest(spec=sweep_spec({"args.x": [1]}))
    assert "Submit it as a sweep" in refusal(coordinator.jobs.SubmitJob, swept)


@pytest.mark.slow
def test_the_trials_of_a_sweep_that_ended_long_ago_can_be_resumed_and_deleted(start_coordinator):
    coordinator = start_coordinator()
    agent = PlayedAgent(coordinator, "a", devices=1)
    sweep = Sweeps(coordinator).submit(agent, [1, 2], stop_early=False)
    complete(agent)
    coordinator.cancel(second := next_trial(agent)[0])
    agent.say(second, exited("STOPPED"))
    sweep = Sweeps(coordinator).ended(sweep)

    def much_later(coordinator):
        coordinator.kill()
        with closing(sqlite3.connect(coordinator.home / "quadriga.db")) as database:
            database.executescript("UPDATE jobs SET end_time = 1; UPDATE sweeps SET end_time = 1")
        agent.connect(coordinator := start_coordinator())
        return coordinator

    coordinator = much_later(coordinator)
    assert Sweeps(coordinator).get(sweep) == sweep
    coordinator.jobs.ResumeJob(job_service_pb2.ResumeJobRequest(id=second.id))
    complete(agent, 0.5)
    assert Sweeps(coordinator).ended(sweep).best.job_id == second.id
    coordinator = much_later(coordinator)
    coordinator.jobs.DeleteJob(job_service_pb2.DeleteJobRequest(id=second.id))
    assert Sweeps(coordinator).get(sweep).best == sweep.best


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_grid_whose_coordinator_is_killed_runs_each_trial_once(
    start_coordinator, request, database
):
    is_postgres = database == "postgres"
    flags = (
        ("--database", request.getfixturevalue("postgres").empty_database()) if is_postgres else ()
    )
    coordinator = start_coordinator(*flags)
    agent = PlayedAgent(coordinator, "a", devices=1)
    sweep, ran = Sweeps(coordinator).submit(agent, [3, 1, 4, 2], stop_early=False), []
    for _ in range(2):
        coordinator.kill()
        coordinator = start_coordinator(*flags)
        wait_until(coordinator.is_leading, "a leader")
        agent.connect(coordinator)
        ran += [complete(agent).id for _ in range(2)]
    sweep = Sweeps(coordinator).ended(sweep)
    assert [trial.job_id for trial in sweep.trials] == [ran[1], ran[3], ran[0], ran[2]]
    assert json.loads(sweep.best.parameters_json) == {"args.x": 1}


@pytest.mark.slow
def test_a_standby_takes_over_in_the_middle_of_a_trial(postgres, start_coordinator):
    url = postgres.empty_database()
    leader, standby = (start_coordinator("--database", url) for _ in range(2))
    agent = PlayedAgent(leader, "a", devices=1)
    sweep = Sweeps(leader).submit(agent, {"min": 0.0, "max": 1.0}, trials=3)
    complete(agent, 1.0)
    second, _ = next_trial(agent)
    agent.say(second, started(), evaluated(1, 5, 2.0))
    leader.kill()
    wait_until(standby.is_leading, "the standby to take over")
    agent.connect(standby)
    agent.say(second, evaluated(6, 10, 2.0))
    wait_until(lambda: agent.call().assignments[0].stop, "the stop")
    agent.say(second, saved(10), exited("STOPPED"))
    third = complete(agent, 0.5)
    sweep = Sweeps(standby).ended(sweep)
    assert (sweep.best.job_id, dict(sweep.counts)) == (third.id, {"completed": 2, "stopped": 1})


@pytest.mark.slow
def test_a_sweep_in_a_backup_goes_on_in_another_home(start_coordinator, tmp_path_factory):
    original, home = start_coordinator(), tmp_path_factory.mktemp("restored")
    agent = PlayedAgent(original, "a", devices=1)
    sweep = Sweeps(original).submit(agent, [1, 2, 3, 4], stop_early=False)
    ran = [complete(agent).id]
    agent.say(next_trial(agent)[0], started(), evaluated(1, 20, 2.0))
    back_up(original.home / "quadriga.db", home / "quadriga.db")
    original.kill()

    restored = CoordinatorProcess(home)
    try:
        agent = PlayedAgent(restored, "a", devices=1, incarnation=2)
        ran += [complete(agent).id for _ in range(3)]
        sweep = Sweeps(restored).ended(sweep)
    finally:
        restored.kill()
    assert ([trial.job_id for trial in sweep.trials], sweep.best.job_id) == (ran, ran[0])
