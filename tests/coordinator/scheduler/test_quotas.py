import pytest

from quadriga.coordinator.scheduler.plan import Quotas


@pytest.fixture(autouse=True)
def eight_devices_and_four_for_ada(story):
    story.cluster.quotas = Quotas({"ada": 4})
    story.join("a", "b", "c", "d")


def test_a_job_over_its_users_quota_says_so_and_starts_when_there_is_room(story):
    first, second = story.submit(4, user="ada"), story.submit(2, user="ada")
    assert story.view(second).wait_reason == (
        "Waiting for 2 devices: the quota of ada is 4. That user's jobs hold 4."
    )
    story.exit(first, "SUCCEEDED")
    assert story.state(second) == "running"


def test_it_neither_blocks_nor_displaces_other_users_jobs_whatever_its_priority(story):
    own = story.submit(4, user="ada")
    waiting = story.submit(4, user="ada", priority=9)
    other = story.submit(4, user="bo")
    assert [story.state(job) for job in (own, waiting, other)] == ["running", "queued", "running"]
    assert not (own.attempt.stop or other.attempt.stop or other.attempt.backfilled)


def test_a_users_small_jobs_cannot_starve_a_large_one_of_the_quota(story):
    small, large, later = (story.submit(count, user="ada") for count in (2, 4, 2))
    assert story.view(later).wait_reason.endswith("hold 2, and others of them wait ahead of it.")
    story.exit(small, "SUCCEEDED")
    assert (story.state(large), story.state(later)) == ("running", "queued")


def test_a_job_that_could_never_run_says_why_and_holds_nothing_up(story):
    too_large = story.submit(6, user="ada")
    homeless = story.submit(4, user="ada", resources={"platform": "tpu"})
    assert story.state(story.submit(4, user="ada")) == "running"
    assert "It needs 6 devices, and the quota of ada is 4" in story.view(too_large).wait_reason
    assert story.view(homeless).wait_reason == "No worker has the platform tpu."


def test_a_job_within_the_quota_of_a_full_cluster_waits_for_devices(story):
    story.submit(8, user="bo")
    assert "other jobs hold" in story.view(story.submit(4, user="ada")).wait_reason


def test_an_elastic_job_starts_and_grows_only_as_far_as_the_quota(story):
    fixed, elastic = story.submit(2, user="ada"), story.submit((1, 8), user="ada")
    story.train(elastic, to_step=1)
    story.advance(60)
    assert (elastic.attempt.device_count, elastic.attempt.stop) == (2, None)
    story.exit(fixed, "SUCCEEDED")
    story.advance(15)
    story.exit(elastic, "STOPPED")
    story.train(elastic, to_step=2)
    story.advance(60)
    assert (elastic.attempt.device_count, elastic.attempt.stop) == (4, None)


def test_the_default_quota_is_for_each_user_who_is_not_named(story):
    story.cluster.quotas = Quotas({"ada": 4}, default=2)
    jobs = [story.submit(2, user=user) for user in ("bo", "bo", "cy", "ada", "ada")]
    assert [story.state(job) == "running" for job in jobs] == [True, False, True, True, True]


def test_a_lowered_quota_stops_nothing_that_runs(story):
    job = story.submit(4, user="ada")
    story.cluster.quotas = Quotas({"ada": 2})
    assert story.state(story.submit(1, user="ada")) == "queued"
    assert not job.attempt.stop
