import pytest

from quadriga.coordinator.model.end_cause import INQUIRY_SECONDS, SETTLE_SECONDS
from quadriga.coordinator.state.deadlines import ANSWER_SECONDS
from tests.support.service.trainer_events import exited, log, rendezvous, saved, stalled


@pytest.fixture
def gang(story):
    story.join("a", "b", "c")
    job = story.submit(6)
    assert story.hosts(job) == ["a", "b", "c"]
    story.train(job, 5)
    return job


def test_every_rank_learns_where_rank_0_waits(story, gang):
    story.say(gang, rendezvous("a:1234"))
    assert story.agents["c"].assignments[gang.id].rendezvous_address == "a:1234"


def test_an_echo_that_arrives_first_is_not_the_cause(story, gang):
    story.say(gang, exited("PEER_LOST"), on="a")
    story.say(gang, exited("PEER_LOST"), on="c")
    story.say(gang, exited("CRASHED", "SIGKILL"), on="b")
    assert story.causes(gang) == [("crashed", "b")]
    assert gang.attempt.number == 2


def test_an_exception_that_follows_a_death_is_an_echo_though_it_is_heard_first(story, gang):
    death = exited("CRASHED")
    death.time.FromSeconds(int(story.now) - 1)
    story.say(gang, exited("FAILED", "Connection closed by peer"), on="a")
    story.say(gang, death, on="b")
    story.advance(SETTLE_SECONDS)
    assert (story.state(gang), story.causes(gang)) == ("running", [("crashed", "b")])


def test_a_death_does_not_wait_for_peers_that_have_not_noticed(story, gang):
    story.say(gang, exited("FAILED", "Traceback"), on="c")
    story.advance(SETTLE_SECONDS)
    assert (gang.error, story.causes(gang)) == ("Traceback", [("failed", "c")])
    assert not story.agents["a"].assignments


@pytest.mark.parametrize("echo", ["PEER_LOST", "CRASHED", "FAILED"])
def test_a_silent_host_is_the_cause_of_its_peers_deaths_and_is_soon_given_up(story, gang, echo):
    story.cut_off("b")
    story.exit(gang, echo)
    story.advance(ANSWER_SECONDS - 1)
    assert story.causes(gang) == []
    story.advance(2)
    assert (story.state(gang), story.causes(gang)) == ("queued", [("worker_lost", "b")])


def test_a_restarted_agent_explains_the_echoes_at_once(story, gang):
    story.say(gang, exited("PEER_LOST"), on="a")
    story.join("b")
    assert story.causes(gang) == [("worker_lost", "b")]
    assert gang.attempt.number == 2


def test_trainers_that_only_lost_each_other_blame_no_host(story, gang):
    story.exit(gang, "PEER_LOST")
    assert story.causes(gang) == [("peer_lost", "")]


def test_the_one_trainer_that_outlives_the_echoes_has_hung(story, gang):
    story.say(gang, exited("PEER_LOST"), on="a")
    story.say(gang, exited("PEER_LOST"), on="c")
    story.advance(INQUIRY_SECONDS)
    assert story.causes(gang) == [("hung", "b")]


@pytest.mark.parametrize("all_stall", [True, False])
def test_a_hang_waits_briefly_for_every_ranks_stacks(story, gang, all_stall):
    story.say(gang, stalled(), on="b")
    story.advance(1)
    story.say(gang, stalled(), on="a")
    assert story.causes(gang) == []
    if all_stall:
        story.say(gang, stalled(), on="c")
    else:
        story.advance(INQUIRY_SECONDS)
    assert (story.causes(gang), gang.attempt.number) == ([("hung", "b")], 2)


def test_rank_0s_success_stands_whatever_its_peers_do(story, gang):
    story.say(gang, exited("SUCCEEDED"), on="c")
    story.advance(10)
    assert story.state(gang) == "running"
    story.agents["b"].add(gang.id, log("shutdown barrier failed"), exited("FAILED"))
    story.say(gang, exited("SUCCEEDED"), on="a")
    assert story.causes(gang) == [("succeeded", "")]
    assert [line.text for _, line in story.cluster.changes.logs] == ["shutdown barrier failed"]


def test_a_gang_stopped_from_outside_is_given_time_to_save(story, gang):
    story.say(gang, exited("STOPPED"), on="b")
    story.advance(10)
    story.say(gang, saved(5), exited("STOPPED"), on="a")
    story.say(gang, exited("STOPPED"), on="c")
    assert story.causes(gang) == [("stopped", "b")]
    assert gang.attempt.checkpoint.step == 5


def test_a_stop_before_training_waits_for_nobody(story):
    story.join("a", "b")
    job = story.submit(4, retries={"failures": 0})
    story.say(job, exited("PEER_LOST"), on="a")
    story.say(job, exited("STOPPED"), on="b")
    story.say(job, exited("STOPPED"), on="b")
    assert story.causes(job) == [("stopped", "b")] * 2


def test_a_cancel_during_a_crash_is_not_followed_by_a_restart(story, gang):
    story.say(gang, exited("CRASHED"), on="b")
    story.cancel(gang)
    story.advance(1)
    assert (story.state(gang), story.causes(gang)) == ("cancelled", [("crashed", "b")])


def test_any_ranks_storage_fault_is_the_cause_of_the_deaths_that_follow_it(story, gang):
    story.say(gang, exited("PEER_LOST"), on="a")
    story.say(gang, exited("STORAGE_FAULT"), on="b")
    story.say(gang, exited("CRASHED"), on="c")
    assert (story.causes(gang), gang.retries.failures) == ([("storage_fault", "b")], 0)
