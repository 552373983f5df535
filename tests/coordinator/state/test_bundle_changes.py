import pytest

from quadriga.coordinator.state import bundle_changes, jobs
from quadriga.v1.trainer_pb2 import TrainerEvent
from tests.support.service.trainer_events import exited, started, steps


def opened(*paths):
    return TrainerEvent(files_read={"paths": paths})


@pytest.fixture
def job(story):
    """It has read one file, and was interrupted."""
    story.join("a")
    job = story.submit()
    job.bundle_digest = "old"
    story.say(job, opened(), opened("task.py"))
    story.train(job, 5, save=True)
    story.cancel(job)
    story.exit(job, "STOPPED")
    return job


def continue_with(story, job, new_files):
    jobs.resume(story.cluster, job, job.spec, story.now)
    bundle_changes.change_bundle(job, "new", new_files)
    story.settle()
    assert story.agents["a"].assignments[job.id].bundle_digest == "new"


def test_a_new_bundle_becomes_the_jobs_own_with_its_first_step(story, job):
    continue_with(story, job, ["run.log"])
    story.say(job, opened("task.py", "late.json"), started(5))
    assert job.bundle_digest == "old"
    story.say(job, steps(6, 6))
    assert (job.bundle_digest, job.files_read) == ("new", ["late.json", "task.py"])
    story.say(job, opened("run.log"))
    assert story.state(job) == "running"
    assert "reads run.log, which was added" in story.view(job).events[-1].message


def test_a_task_that_starts_by_reading_a_new_file_is_killed_and_its_job_stays_as_it_was(story, job):
    continue_with(story, job, ["extra.json"])
    story.say(job, opened("task.py", "extra.json"))
    assert (story.state(job), job.bundle_to_run, job.training.step) == ("cancelled", "old", 5)
    assert "reads extra.json" in story.view(job).attempts[-1].detail
    assert job.files_read == ["extra.json", "task.py"]


def test_a_crash_does_not_end_the_trial(story, job):
    continue_with(story, job, ["extra.json"])
    story.say(job, opened(), exited("CRASHED"))
    story.say(job, opened("extra.json"))
    assert (story.state(job), job.bundle_digest) == ("cancelled", "old")


def test_one_attempt_that_nobody_watched_may_have_read_anything(story, job):
    continue_with(story, job, [])
    story.say(job, started(5), steps(6, 6))
    assert story.view(job).files_read == ["**"]
