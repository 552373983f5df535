import pytest

from quadriga.coordinator.model.end_cause import CANCEL_SECONDS
from quadriga.coordinator.model.retries import MAX_STORAGE_BACKOFF_SECONDS
from quadriga.coordinator.state import clocks
from quadriga.coordinator.state.quarantine import QUARANTINE_SECONDS
from tests.support.service.trainer_events import exited

HOUR = 3600


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_pauses_and_deadlines_keep_their_length_when_the_clock_is_set(story, seconds):
    story.join("a")
    pausing, cancelled = story.submit(), story.submit()
    story.exit(pausing, "STORAGE_FAULT")
    story.cancel(cancelled)
    story.now += seconds
    clocks.follow_clock(story.cluster, seconds)
    story.advance(0.5)
    assert (story.state(pausing), story.state(cancelled)) == ("queued", "running")
    story.advance(CANCEL_SECONDS)
    assert (story.state(pausing), story.state(cancelled)) == ("running", "cancelled")


def test_pauses_that_were_stored_under_a_later_clock_do_not_last_until_then(story):
    story.join("a")
    job = story.submit()
    story.exit(job, "STORAGE_FAULT")
    story.cluster.workers["a"].quarantined_until = story.now + QUARANTINE_SECONDS
    story.now -= HOUR
    clocks.bound_pauses(story.cluster, story.now)
    story.advance(max(QUARANTINE_SECONDS, MAX_STORAGE_BACKOFF_SECONDS), stride=10)
    assert story.state(job) == "running"


def test_a_host_whose_clock_is_behind_does_not_pass_its_echo_off_as_the_cause(story):
    story.join("a", "b")
    job = story.submit(4)
    story.train(job, 1)
    for host, outcome, skew in (("a", "CRASHED", 0), ("b", "FAILED", -HOUR)):
        story.now += 0.01
        event = exited(outcome)
        event.time.FromNanoseconds(int((story.now + skew) * 1e9))
        story.agents[host].add(job.id, event)
        story.call(host, send_time=event.time)
    assert (story.state(job), story.causes(job)) == ("running", [("crashed", "a")])
