"""Fair shares between users, and the promise to a single job."""

import random
from collections import Counter

import pytest

from quadriga.coordinator.model.accounts import Usage
from quadriga.coordinator.scheduler.plan import Quotas
from quadriga.coordinator.state import clocks, jobs
from quadriga.coordinator.state.cluster import LINE_SECONDS, SHORT_QUEUE
from tests.support.service.sweep_story import SweepStory

DAY = 24 * 3600


@pytest.fixture
def story():
    return SweepStory()


def has_used(story, **device_seconds):
    for user, seconds in device_seconds.items():
        story.cluster.accounts.open(user, story.now).usage = Usage(seconds, story.now)


def sweep_of(story, user):
    """Starts a long sweep, and returns what gives its trials by number."""
    sweep = story.sweep({"args.x": list(range(20))}, user=user, stop_early=False)
    return lambda number: story.trial(sweep, number)


def running(story):
    return list(story.cluster.running.values())


def positions(story, *queued):
    return [story.view(job).queue_position for job in queued]


def test_usage_grows_as_a_job_runs_and_halves_in_a_day(story):
    story.join("a")
    job, accounts = story.submit(2, user="ada"), story.cluster.accounts
    story.advance(100, stride=10)
    assert accounts.usage_of("ada", story.now) == pytest.approx(200, rel=1e-3)
    by_minutes = sum(2 * 60 * 0.5 ** ((minute + 0.5) / 1440) for minute in range(1440))
    assert accounts.usage_of("ada", job.attempt.start_time + DAY) == pytest.approx(by_minutes)
    story.exit(job, "SUCCEEDED")
    jobs.delete(story.cluster, job, story.now)
    assert accounts.usage_of("ada", story.now + DAY) == pytest.approx(100, rel=1e-3)


def test_a_jump_of_the_clock_charges_nobody(story):
    story.join("a")
    story.submit(2, user="ada")
    clocks.follow_clock(story.cluster, DAY)
    assert story.cluster.accounts.usage_of("ada", story.now + DAY) < 1


def test_the_user_who_has_used_least_goes_first_within_a_priority(story):
    story.join("a", devices=1)
    first = story.submit(user="ada", priority=1)
    has_used(story, bo=50_000, cy=120)
    heavy, light = story.submit(user="bo"), story.submit(user="cy")
    urgent = story.submit(user="bo", priority=1)
    assert positions(story, urgent, light, heavy) == [1, 2, 3]
    assert story.view(light).wait_reason.endswith("is ahead of it, with a higher priority.")
    assert story.view(heavy).wait_reason == (
        f"Waiting for 1 device: other jobs hold the ones that suit it. Job {light.id} of cy is "
        "ahead of it, by fair share: of late, cy has used 120 device-seconds and bo 50,000."
    )
    for done, following in ((first, urgent), (urgent, light), (light, heavy)):
        story.exit(done, "SUCCEEDED")
        assert running(story) == [following]


def test_a_running_job_moves_its_user_back_and_is_not_preempted_for_it(story):
    story.join("a", devices=1)
    has_used(story, bo=30)
    first, own, other = (story.submit(user=user) for user in ("ada", "ada", "bo"))
    assert positions(story, own, other) == [1, 2]
    story.advance(40, stride=10)
    assert positions(story, own, other) == [2, 1]
    story.submit(user="cy")
    assert not first.attempt.stop


@pytest.mark.parametrize(
    ("usage", "expected"),
    [((0, 0), (4, 4)), ((90_000, 90_100), (4, 4)), ((90_000, 100_000), (8, 0))],
)
def test_devices_that_come_free_together_are_divided_among_near_equals(story, usage, expected):
    has_used(story, ada=usage[0], bo=usage[1])
    queued = [story.submit(user=user) for user in ["ada"] * 8 + ["bo"] * 8]
    foretold = {job.id for job in queued if story.view(job).queue_position <= 8}
    story.join("a", devices=8)
    users = Counter(job.user for job in running(story))
    assert (users["ada"], users["bo"]) == expected
    assert set(story.cluster.running) == foretold


# The user of the sweep and that of the job. Without tokens, neither has a name.
USERS = [("ada", "bo"), ("", ""), ("bo", "bo")]


@pytest.mark.parametrize("used", [0, 1e9])
@pytest.mark.parametrize(("sweeper", "user"), USERS)
def test_a_single_job_waits_for_one_trial_whatever_its_user_has_used(story, sweeper, user, used):
    story.join("a", devices=1)
    has_used(story, bo=used)
    trial = sweep_of(story, sweeper)
    single = story.submit(user=user)
    assert positions(story, single, trial(2)) == [1, 2]
    is_explained = "single job goes before trials" in story.view(trial(2)).wait_reason
    assert is_explained == bool(used and sweeper != user)
    story.run_trial(trial(1), 1.0)
    assert running(story) == [single]
    story.exit(single, "SUCCEEDED")
    assert running(story) == [trial(2)]


def test_a_job_is_single_although_its_user_has_a_sweep_too(story):
    story.join("a", devices=1)
    has_used(story, bo=1e9)
    trial = sweep_of(story, "ada")
    sweep_of(story, "bo")
    single = story.submit(user="bo")
    story.run_trial(trial(1), 1.0)
    assert running(story) == [single]


def test_without_tokens_a_job_is_single_whatever_else_runs_or_is_stuck(story):
    story.join("a")
    other, _ = story.submit(), story.submit(64)
    trial = sweep_of(story, "")
    single = story.submit()
    story.run_trial(trial(1), 1.0)
    assert running(story) == [other, single]


def test_a_heavy_users_many_jobs_do_not_pass_a_light_users_sweep(story):
    story.join("a", devices=1)
    has_used(story, bo=1e9)
    trial = sweep_of(story, "ada")
    story.submit(user="bo"), story.submit(user="bo")
    story.run_trial(trial(1), 1.0)
    assert running(story) == [trial(2)]


def test_single_jobs_that_follow_each_other_do_not_starve_a_sweep(story):
    story.join("a", devices=1)
    has_used(story, bo=1e9, cy=1e9)
    first, single = story.submit(user="bo"), story.submit(user="cy")
    trial = sweep_of(story, "ada")
    story.exit(first, "SUCCEEDED")
    assert running(story) == [trial(1)]
    story.run_trial(trial(1), 1.0)
    assert running(story) == [single]


@pytest.mark.parametrize(("sweeper", "user"), USERS)
def test_a_wide_single_job_waits_only_for_the_trials_that_it_found_running(story, sweeper, user):
    story.join("a", devices=3)
    has_used(story, bo=1e9)
    trial = sweep_of(story, sweeper)
    wide = story.submit(3, user=user)
    for number in (1, 2, 3):
        assert not any(job.attempt.stop for job in running(story))
        story.run_trial(trial(number), 1.0)
    for number in (4, 5):
        story.exit(trial(number), "STOPPED")
    assert running(story) == [wide]
    assert [trial(number).retries.preemptions for number in (4, 5)] == [0, 0]


def test_a_single_job_that_backfills_does_not_yield_to_the_trials_that_it_went_before(story):
    story.join("a", devices=1)
    story.join("b", devices=1, labels={"zone": "b"})
    for _ in range(2):
        story.submit(resources={"labels": {"zone": "b"}})
    trial = sweep_of(story, "")
    single = story.submit()
    story.run_trial(trial(1), 1.0)
    assert single.attempt.backfilled
    assert not single.attempt.stop


def test_a_trial_behind_its_users_single_job_is_said_to_wait_for_the_quota(story):
    story.cluster.quotas = Quotas({"ada": 1})
    story.join("a")
    trial = sweep_of(story, "ada")
    single = story.submit(user="ada")
    assert all("the quota of ada is 1" in story.view(job).wait_reason for job in (single, trial(2)))
    story.run_trial(trial(1), 1.0)
    assert running(story) == [single]


def test_a_job_that_is_ahead_for_a_later_ones_sake_is_said_to_keep_its_place(story):
    story.join("a", devices=1)
    story.submit(user="cy")
    has_used(story, bo=1e9)
    story.submit(user="bo")
    restarting = story.submit(user="bo")
    restarting.goes_first = True
    story.cluster.queue.note_kept_place(restarting)
    assert "keeps its place" in story.view(story.submit(user="ada")).wait_reason


def test_a_pass_looks_at_one_of_a_users_jobs_that_wait_for_the_same(story):
    queued = [story.submit(user=user) for user in ["ada", "bo"] * 3]
    offered = story.cluster.fair_order(story.now).candidates(0, is_hopeless=lambda job: True)
    assert list(offered) == queued[:2]


def test_a_backfilled_job_yields_only_to_the_job_that_it_overtook(story):
    story.join("a")
    has_used(story, bo=10, cy=1000)
    first, wide = story.submit(user="ada"), story.submit(2, user="bo")
    small = story.submit(user="cy")
    newcomer = story.submit(user="di")
    assert positions(story, newcomer, wide) == [1, 2]
    assert not small.attempt.stop
    story.cancel(newcomer)
    story.exit(first, "SUCCEEDED")
    latecomer = story.submit(user="di")
    assert "keeps its place" in story.view(latecomer).wait_reason
    story.exit(small, "STOPPED")
    assert running(story) == [wide]


def test_a_users_own_backfill_does_not_cost_their_wide_job_its_place(story):
    story.join("a", devices=4)
    has_used(story, bo=10, cy=20)
    first, wide = story.submit(user="ada"), story.submit(4, user="bo")
    story.submit(2, user="bo")
    story.advance(100, stride=10)
    story.submit(user="cy")
    story.exit(first, "SUCCEEDED")
    for job in running(story):
        story.exit(job, "STOPPED")
    assert running(story) == [wide]


def test_a_heavy_users_job_keeps_its_devices_through_a_crash_and_a_resize(story):
    story.join("a")
    has_used(story, bo=1e9)
    elastic, light = story.submit((2, 4), user="bo"), story.submit(4, user="ada")
    story.train(elastic, to_step=1)
    story.join("b")
    story.advance(15)
    story.exit(elastic, "STOPPED")
    assert elastic.attempt.device_count == 4
    story.exit(elastic, "CRASHED")
    assert (running(story), story.state(light)) == ([elastic], "queued")


def test_a_light_user_at_their_quota_holds_nobody_up(story):
    story.cluster.quotas = Quotas({"ada": 1})
    story.join("a")
    has_used(story, bo=1e9)
    story.submit(user="ada"), story.submit(user="ada")
    assert not story.submit(user="bo").attempt.backfilled
    assert "ahead" not in story.view(story.submit(user="bo")).wait_reason


def test_a_new_job_in_a_long_queue_is_given_its_place_at_once(story):
    has_used(story, ada=100, bo=1e6, cy=5000)
    for number in range(SHORT_QUEUE):
        story.submit(user=["ada", "bo"][number % 2], settle=False)
    story.view(story.submit(user="ada"))
    job = story.submit(user="cy")
    assert positions(story, job) == [SHORT_QUEUE // 2 + 2]
    assert story.cluster.line(story.now + LINE_SECONDS).position(job) == SHORT_QUEUE // 2 + 2


@pytest.mark.parametrize("seed", range(3))
def test_under_endless_load_nobody_starves_and_only_overtakers_are_preempted(story, seed):
    draw, cluster = random.Random(seed), story.cluster
    cluster.accounts.half_life_seconds = 60
    story.join("a", devices=4)
    has_used(story, ada=draw.uniform(0, 300), bo=draw.uniform(0, 300), cy=draw.uniform(0, 300))
    submitted = []
    for _ in range(120):
        for user, sizes in (("ada", [1]), ("bo", [1, 2, 4]), ("cy", [1, 3])):
            if cluster.queue.count_by_user[user] < 2:
                submitted.append(story.submit(draw.choice(sizes), user=user))
        story.advance(5, stride=5)
        story.exit(draw.choice(running(story)), "SUCCEEDED")
        while stopping := [job for job in running(story) if job.attempt.stop]:
            victim = stopping[0]
            assert victim.attempt.backfilled
            winner = cluster.jobs[victim.attempt.stop.detail.split()[5].rstrip(",")]
            assert winner.create_time <= victim.attempt.start_time
            story.exit(victim, "STOPPED")
    assert all(job.attempts for job in submitted[: len(submitted) * 2 // 3])
    usage = cluster.accounts.usage(story.now)
    assert max(usage.values()) < 3 * min(usage.values())
