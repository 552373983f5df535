import pytest

from quadriga.coordinator.model.end_cause import CANCEL_SECONDS
from quadriga.coordinator.state import jobs
from quadriga.coordinator.state.cluster import LINGER_SECONDS
from tests.support.service.trainer_events import exited, saved, started, steps


@pytest.fixture(autouse=True)
def one_worker(story):
    story.join("a")


def test_a_jobs_own_exception_fails_it_with_the_traceback(story):
    job = story.submit()
    story.exit(job, "FAILED", "Traceback: ZeroDivisionError")
    assert (story.state(job), job.error) == ("failed", "Traceback: ZeroDivisionError")


def test_each_kind_of_cause_has_its_own_budget(story):
    job = story.submit(retries={"errors": 1, "failures": 1, "preemptions": 1})
    for outcome in ("FAILED", "CRASHED", "STOPPED"):
        story.train(job, 1)
        story.exit(job, outcome)
        assert story.state(job) == "running"
    story.exit(job, "CRASHED", "Killed by SIGKILL.")
    assert "retries.failures (1)" in job.error
    assert job.error.endswith("last on a. Killed by SIGKILL.")


def test_a_new_checkpoint_renews_the_failure_budget(story):
    job = story.submit(retries={"failures": 1})
    for step in (10, 20, 30):
        story.train(job, step, save=True)
        story.exit(job, "CRASHED")
    story.say(job, started(20), steps(21, 30), saved(30))
    story.exit(job, "CRASHED")
    assert (story.state(job), len(job.attempts)) == ("failed", 4)


def test_the_first_restart_is_immediate_and_repeated_false_starts_wait(story):
    job = story.submit(2)
    story.exit(job, "CRASHED")
    assert story.state(job) == "running"
    story.exit(job, "CRASHED")
    assert "starts again in 1 s" in story.view(job).wait_reason
    latecomer = story.submit(2)
    story.advance(1)
    assert story.is_told_to_stop(latecomer)  # It had only borrowed the devices.
    story.exit(latecomer, "STOPPED")
    assert (story.state(job), story.state(latecomer)) == ("running", "queued")


def test_a_sigterm_from_outside_is_not_the_jobs_failure(story):
    job = story.submit(retries={"failures": 0})
    story.exit(job, "STOPPED")
    assert (story.state(job), story.causes(job)) == ("running", [("stopped", "a")])


def test_a_running_job_is_cancelled_once_its_trainer_has_saved_and_gone(story):
    job = story.submit()
    story.train(job, 3)
    story.cancel(job)
    assert (story.state(job), story.is_told_to_stop(job)) == ("running", True)
    story.say(job, saved(3), exited("STOPPED"))
    assert (story.state(job), job.training.checkpoint.step) == ("cancelled", 3)


def test_a_trainer_that_ignores_a_cancel_is_killed_before_the_job_says_cancelled(story):
    job = story.submit()
    story.cancel(job)
    story.advance(CANCEL_SECONDS - 1)
    agent = story.cut_off("a")
    story.advance(2)
    story.agents["a"] = agent
    story.call("a")
    assert (agent.assignments, story.state(job)) == ({}, "running")
    story.settle()
    assert (story.state(job), story.causes(job)) == ("cancelled", [("cancelled", "")])


def test_a_job_that_finishes_during_a_cancel_has_succeeded(story):
    job = story.submit()
    story.cancel(job)
    story.exit(job, "SUCCEEDED")
    story.cancel(job)
    assert story.state(job) == "succeeded"


def test_a_resumed_job_joins_the_back_of_the_line_with_fresh_budgets(story):
    job = story.submit(2, retries={"failures": 1})
    story.exit(job, "CRASHED")
    story.exit(job, "CRASHED")
    story.advance(LINGER_SECONDS + 10, stride=10)
    assert job.id not in story.cluster.jobs
    running, waiting = story.submit(2), story.submit(2)
    jobs.resume(story.cluster, job, job.spec, story.now)
    assert (story.view(job).queue_position, job.error) == (2, "")
    story.cancel(waiting)
    story.exit(running, "SUCCEEDED")
    story.exit(job, "CRASHED")
    assert (story.state(job), job.attempt.number) == ("running", 4)


def test_every_second_is_accounted_for_and_repeated_steps_are_lost(story):
    job = story.submit()
    story.advance(4)
    story.say(job, started())
    story.advance(12)
    story.say(job, steps(1, 100, seconds={"steps": 10, "compile": 2}), saved(80))
    story.cut_off("a")
    story.advance(25)
    story.join("a")
    story.advance(1)
    story.say(job, started(80))
    view = story.view(job)
    expected = {"startup": 4 + 1, "compile": 2, "steps": 8, "lost": 2 + 20, "waiting": 5}
    assert dict(view.seconds_spent) == pytest.approx(expected, abs=0.01)
    assert view.goodput == pytest.approx(8 / 42, abs=0.001)
