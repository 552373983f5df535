"""What grants do to the jobs that a cluster already holds."""

import pytest

from quadriga.coordinator.model.accounts import Accounts, Grant
from quadriga.coordinator.model.fork import Fork, Leg
from quadriga.coordinator.state.cluster import Cluster
from quadriga.wire.jobs.spec_message import set_fields


@pytest.fixture(autouse=True)
def secured_with_one_device(story):
    story.cluster.accounts.admins = frozenset(["root"])
    story.join("a", devices=1, secrets=["KEY"])


def grant(story, user, **granted):
    story.cluster.set_grant(user, Grant(**granted), story.now)
    story.settle()


def test_a_job_without_its_secret_waits_for_the_grant_and_holds_nothing_up(story):
    job = story.submit(user="ada", secrets=["KEY"])
    assert story.view(job).wait_reason == (
        "It cannot start, since ada has no grant for the secret KEY. An admin can give it with "
        "`quadriga grants add ada --secret KEY`."
    )
    other = story.submit(user="bo")
    assert not other.attempt.backfilled
    story.exit(other, "SUCCEEDED")
    grant(story, "ada", secrets=["KEY"])
    assert story.state(job) == "running"


def test_a_running_job_goes_on_without_its_grant_but_does_not_start_again(story):
    grant(story, "ada", secrets=["KEY"])
    job = story.submit(user="ada", secrets=["KEY"])
    grant(story, "ada")
    assert not job.attempt.stop
    story.exit(job, "CRASHED")
    assert story.state(job) == "queued"


def test_a_priority_counts_only_as_far_as_it_is_granted(story):
    grant(story, "ada", priority=9)
    grant(story, "bo", priority=5)
    high, low = story.submit(user="ada", priority=9), story.submit(user="bo", priority=5)
    waiting = story.submit(user="ada", priority=8)
    grant(story, "ada", priority=2)
    assert story.is_told_to_stop(high)
    assert "priority counts as 2" in story.view(waiting).wait_reason
    assert "`quadriga grants add ada --priority 8`" in story.view(waiting).wait_reason
    story.exit(high, "STOPPED")
    assert story.state(low) == "running"


@pytest.mark.parametrize("user", ["root", ""])
def test_admins_jobs_and_those_from_before_tokens_need_no_grant(story, user):
    job = story.submit(user=user, secrets=["KEY"], priority=9)
    assert (story.state(job), job.priority) == ("running", 9)


@pytest.mark.parametrize("granted", [[], ["KEY"]])
def test_a_forks_replay_gets_its_parents_secret_only_by_the_forkers_grant(story, granted):
    grant(story, "bo", secrets=granted)
    parent = story.submit(1, user="root", secrets=["KEY"])
    story.exit(parent, "SUCCEEDED")
    fork = story.submit(user="bo")
    leg = Leg(0, 5, set_fields(parent.spec), "")
    fork.fork = Fork(parent_id=parent.id, step=5, legs=[leg], recorded={})
    story.train(fork, to_step=1)
    story.exit(fork, "CRASHED")
    assert fork.attempt.is_replay
    assert story.agents["a"].assignments[fork.id].spec.secrets == granted


def test_jobs_stored_before_there_were_grants_lose_their_privileges_and_nothing_else(story):
    story.cluster.accounts.admins = None
    wishes = {"user": "ada", "priority": 9, "secrets": ["KEY"]}
    running, queued = story.submit(**wishes), story.submit(**wishes)
    accounts = Accounts()
    accounts.admins = frozenset()
    old, story.cluster = story.cluster, Cluster(20, accounts=accounts)
    story.cluster.restore(old.workers.values(), old.jobs.values(), {}, 2, [], [], story.now)
    story.advance(10)
    assert (running.priority, running.attempt.stop) == (0, None)
    assert accounts.usage_of("ada", story.now) == pytest.approx(10, rel=1e-3)
    story.exit(running, "SUCCEEDED")
    assert "`quadriga grants add ada --priority 9 --secret KEY`" in story.view(queued).wait_reason
