from quadriga.coordinator.api.messages import worker_message
from quadriga.coordinator.state.quarantine import QUARANTINE_SECONDS, STRIKES


def run_to_the_end(story, job, bad_hosts):
    while not job.has_ended:
        if story.state(job) == "queued":
            story.advance(1)
        elif story.hosts(job)[0] in bad_hosts:
            story.exit(job, "CRASHED")
        else:
            story.train(job, 1)
            story.exit(job, "SUCCEEDED")


def test_a_host_that_fails_every_job_is_quarantined_for_a_while(story):
    story.join("bad", devices=1)
    story.join("good")
    for _ in range(STRIKES):
        job = story.submit()
        run_to_the_end(story, job, ["bad"])
        assert story.causes(job) == [("crashed", "bad"), ("succeeded", "")]
    assert story.worker_state("bad") == "quarantined"
    assert job.id in worker_message(story.cluster.workers["bad"], story.now).reason
    story.lose("good")
    waiting = story.submit()
    assert "1 quarantined" in story.view(waiting).wait_reason
    story.advance(QUARANTINE_SECONDS, stride=10)
    assert story.hosts(waiting) == ["bad"]


def test_a_bad_host_in_a_full_cluster_is_quarantined_before_any_job_has_failed_for_good(story):
    story.join("bad", devices=1)
    waiting = [story.submit() for _ in range(STRIKES)]
    while story.worker_state("bad") == "ready":
        for job in waiting:
            if story.state(job) == "running":
                story.exit(job, "HOST_FAULT")
        story.advance(0.1)
    assert [story.state(job) for job in waiting] == ["queued"] * STRIKES


def test_two_bad_hosts_do_not_excuse_each_other(story):
    story.join("bad", "worse", devices=1)
    story.join("good")
    for _ in range(STRIKES):
        run_to_the_end(story, story.submit(), ["bad", "worse"])
    assert [story.worker_state(host) for host in ("bad", "worse")] == ["quarantined"] * 2


def test_jobs_that_crash_everywhere_quarantine_nobody(story):
    story.join("a", "b")
    for _ in range(2 * STRIKES):
        job = story.submit(retries={"failures": 4})
        run_to_the_end(story, job, ["a", "b"])
        assert story.state(job) == "failed"
        assert [story.worker_state(host) for host in "ab"] == ["ready"] * 2


def test_one_bad_job_cannot_quarantine_the_only_host(story):
    story.join("a")
    run_to_the_end(story, story.submit(), ["a"])
    assert story.worker_state("a") == "ready"


def test_jobs_that_are_killed_now_and_then_quarantine_nobody(story):
    story.join("a", devices=STRIKES)
    running = [story.submit() for _ in range(STRIKES)]
    for job in running:
        story.train(job, 1)
    for job in running:
        story.exit(job, "CRASHED")
    assert story.worker_state("a") == "ready"
