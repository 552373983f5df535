from quadriga.coordinator.model.end_cause import SAVE_SECONDS, STOP_SECONDS
from quadriga.coordinator.scheduler.planner import MAX_PREEMPTIONS
from quadriga.v1.trainer_pb2 import PHASE_SAVING
from tests.support.service.trainer_events import exited, saved, steps


def test_a_lower_priority_saves_gives_way_and_comes_back(story):
    story.join("a")
    low = story.submit(2)
    story.train(low, 7)
    high = story.submit(2, priority=1)
    assert story.is_told_to_stop(low)
    assert "save and leave" in story.view(high).wait_reason
    story.say(low, saved(7), exited("STOPPED"))
    assert story.causes(low) == [("preempted", "")]
    assert high.id in story.view(low).attempts[0].detail
    story.exit(high, "SUCCEEDED")
    assert story.agents["a"].assignments[low.id].checkpoint.step == 7


def test_a_job_that_will_not_stop_is_removed_at_the_deadline(story):
    story.join("a")
    low, high = story.submit(2), story.submit(2, priority=1)
    story.advance(STOP_SECONDS - 1)
    assert story.state(high) == "queued"
    story.advance(2)
    assert list(story.agents["a"].assignments) == [high.id]
    assert story.causes(low) == [("preempted", "")]


def test_a_slow_save_gets_longer(story):
    story.join("a")
    low = story.submit(2)
    story.train(low, 1)
    high = story.submit(2, priority=1)
    story.say(low, steps(2, 2, phase=PHASE_SAVING))
    story.advance(SAVE_SECONDS - 10, stride=10)
    assert story.state(high) == "queued"
    story.advance(20, stride=10)
    assert story.state(high) == "running"


def test_only_the_lowest_and_as_few_as_needed_give_way(story):
    story.join("a", devices=4)
    middle, lowest, pair = story.submit(priority=2), story.submit(), story.submit(2, priority=1)
    story.submit(2, priority=3)
    story.advance(5)
    assert [story.is_told_to_stop(job) for job in (middle, lowest, pair)] == [False, False, True]


def test_nobody_gives_way_in_vain_or_to_an_equal(story):
    story.join("a")
    high, low = story.submit(priority=9), story.submit()
    story.submit(2, priority=5)
    story.submit()
    assert not story.is_told_to_stop(low)
    assert not story.is_told_to_stop(high)


def test_devices_freed_for_a_gang_are_kept_for_it(story):
    story.join("a", "b")
    first, second = story.submit(2), story.submit(2)
    gang = story.submit(4, priority=1)
    story.exit(first, "STOPPED")
    assert story.state(first) == "queued"
    story.exit(second, "STOPPED")
    assert sorted(story.hosts(gang)) == ["a", "b"]


def test_small_jobs_fill_the_gaps_but_cannot_starve_a_large_one(story):
    story.join("a", devices=4)
    ahead, large = story.submit(2), story.submit(4)
    small = story.submit(retries={"preemptions": 0})
    assert story.state(small) == "running"
    assert not story.is_told_to_stop(small)
    story.exit(ahead, "SUCCEEDED")
    latecomer = story.submit()
    story.exit(small, "STOPPED")
    assert [story.state(job) for job in (large, small, latecomer)] == ["running", *["queued"] * 2]


def test_a_job_that_lost_its_host_does_not_displace_an_equal(story):
    story.join("a", "b")
    older, younger = story.submit(2), story.submit(2)
    story.lose(story.hosts(older)[0])
    assert not story.is_told_to_stop(younger)


def test_using_up_the_preemption_budget_fails_the_job(story):
    story.join("a")
    low = story.submit(2, retries={"preemptions": 0})
    story.submit(2, priority=1)
    story.exit(low, "STOPPED")
    assert "retries.preemptions (0)" in low.error


def test_a_burst_of_urgent_jobs_displaces_as_many(story):
    count = 2 * MAX_PREEMPTIONS + 1
    story.join("a", devices=count + 1)
    lows = [story.submit() for _ in range(count + 1)]
    for _ in range(count):
        story.submit(priority=1, settle=False)
    story.settle()
    assert sum(map(story.is_told_to_stop, lows)) == count
