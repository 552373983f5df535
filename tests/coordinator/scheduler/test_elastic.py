import pytest

from quadriga.coordinator.scheduler.growth import STEADY_SECONDS


@pytest.mark.parametrize(
    ("free", "fields", "taken"),
    [
        (7, {}, 4),
        (3, {}, 3),
        (8, {}, 8),
        (8, {"batch_size": 12, "microbatch_size": 1}, 6),
        (8, {"batch_size": 12, "microbatch_size": 12}, 2),
        (5, {"batch_size": 12, "microbatch_size": 1, "deterministic": True}, 3),
    ],
)
def test_an_elastic_job_takes_no_device_that_would_not_make_it_faster(story, free, fields, taken):
    story.join("a", devices=free)
    assert story.submit((2, 8), **fields).attempt.device_count == taken


def test_a_lost_host_resumes_the_job_on_the_hosts_that_remain(story):
    story.join("a", "b")
    job = story.submit((2, 4))
    story.lose("b")
    assert story.placement(job) == {"a": [0, 1]}
    assert story.causes(job) == [("worker_lost", "b")]


def test_a_job_grows_once_there_has_been_room_for_a_while(story):
    story.join("a")
    job = story.submit((2, 4), retries={"preemptions": 0})
    story.train(job, 5)
    story.join("b")
    story.advance(STEADY_SECONDS - 1)
    visitor = story.submit(2)
    story.exit(visitor, "SUCCEEDED")
    story.advance(STEADY_SECONDS - 1)
    assert not story.is_told_to_stop(job)
    story.advance(2)
    story.exit(job, "STOPPED")
    assert story.causes(job) == [("resized", "")]
    assert job.attempt.device_count == 4


def test_a_host_that_comes_and_goes_is_trusted_ever_later(story):
    story.join("a")
    job = story.submit((2, 4))
    waits = []
    for step in (1, 2, 3):
        story.train(job, step, save=True)
        story.join("flaky")
        joined = story.now
        while not story.is_told_to_stop(job):
            story.advance(1)
        waits.append(round((story.now - joined) / STEADY_SECONDS))
        story.exit(job, "STOPPED")
        story.lose("flaky")
    assert waits == [1, 2, 4]


def test_a_job_that_is_nearly_done_does_not_grow(story):
    story.join("a")
    job = story.submit((2, 4), steps=100)
    story.train(job, 90)
    story.join("b")
    story.advance(STEADY_SECONDS + 2)
    assert not story.is_told_to_stop(job)


def test_two_jobs_do_not_both_stop_for_the_same_devices(story):
    story.join("a")
    first = story.submit((2, 4))
    story.join("b")
    second = story.submit((2, 4))
    story.train(first, 1)
    story.train(second, 1)
    story.join("c")
    story.advance(3 * STEADY_SECONDS)
    assert [story.is_told_to_stop(job) for job in (first, second)] == [True, False]


def test_an_urgent_elastic_job_displaces_others_only_for_its_minimum(story):
    story.join("a", "b")
    lows = [story.submit(2), story.submit(2)]
    story.submit((2, 4), priority=1)
    assert sum(map(story.is_told_to_stop, lows)) == 1


@pytest.mark.parametrize(
    ("hosts", "taken"), [([7], 4), ([3, 3], 4), ([1, 1, 1], 2), ([5, 5], 8), ([3], 2)]
)
def test_a_job_with_tensor_takes_whole_groups_of_devices(story, hosts, taken):
    for index, devices in enumerate(hosts):
        story.join(f"host-{index}", devices=devices)
    assert story.submit((2, 8), parallelism={"tensor": 2}).attempt.device_count == taken


def test_a_job_with_tensor_and_no_resources_takes_one_group(story):
    story.join("a", devices=8)
    assert story.submit(parallelism={"tensor": 4}).attempt.device_count == 4
