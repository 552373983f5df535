import pytest

from quadriga.cli.terminal import job_text
from quadriga.client.records import job_status
from quadriga.coordinator.model.end_cause import CANCEL_SECONDS
from quadriga.coordinator.state import jobs
from quadriga.v1.trainer_pb2 import TrainerEvent
from tests.support.service.trainer_events import exited, saved, started

FULL = "The last checkpoint could not be written: No space left on device."


@pytest.fixture
def job(story):
    story.join("a")
    job = story.submit(steps=500)
    story.train(job, 4, save=True)
    story.train(job, 236)
    return job


def lost(story, job):
    steps = job_status(story.view(job)).lost_steps
    return steps and (steps.first, steps.last, steps.reason)


def test_a_cancel_whose_save_fails_says_which_steps_are_lost_and_why(story, job):
    story.cancel(job)
    assert lost(story, job) is None
    story.exit(job, "STORAGE_FAULT", FULL)
    assert lost(story, job) == (5, 236, FULL)
    for text in (job_text.summarize, job_text.describe):
        shown = text(job_status(story.view(job)))
        assert "CANCELLED at step 236/500, saved up to step 4\n" in shown
        assert f"steps 5 to 236, which no checkpoint holds. {FULL}" in shown


def test_a_cancel_that_saves_loses_nothing(story, job):
    story.cancel(job)
    story.say(job, saved(236), exited("STOPPED"))
    assert (story.state(job), lost(story, job)) == ("cancelled", None)


def test_a_trainer_that_is_killed_for_not_stopping_loses_its_steps(story, job):
    story.cancel(job)
    story.advance(CANCEL_SECONDS + 5)
    assert lost(story, job) == (
        5,
        236,
        "Attempt 1 was told to stop, and ended before it had saved.",
    )


def test_a_failure_names_the_save_that_failed_before_it(story, job):
    event = {"kind": "JOB_EVENT_KIND_CHECKPOINT_FAILED", "step": 200, "message": "Disk full."}
    story.say(job, TrainerEvent(job_event=event), exited("FAILED", "ZeroDivisionError"))
    assert lost(story, job) == (5, 236, "Attempt 1 ended before it could save: failed. Disk full.")


def test_an_attempt_that_finds_no_checkpoint_leaves_the_record_and_the_history(story, job):
    story.exit(job, "CRASHED")
    story.exit(job, "FAILED", "No checkpoint is sound.")
    assert (job.training.step, story.cluster.changes.void_after) == (236, {})
    jobs.resume(story.cluster, job, job.spec, story.now)
    story.settle()
    assert story.agents["a"].assignments[job.id].checkpoint.step == 4


def test_even_a_trainer_that_starts_over_does_not_erase_that_there_was_a_checkpoint(story, job):
    story.exit(job, "CRASHED")
    story.say(job, started(0), exited("CRASHED"))
    assert story.agents["a"].assignments[job.id].checkpoint.step == 4
