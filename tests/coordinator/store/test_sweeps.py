"""Sweeps through a change of leader, on SQLite and on PostgreSQL."""

import pytest

from quadriga.coordinator.api.sweep_messages import sweep_message
from quadriga.coordinator.state import sweeps
from quadriga.coordinator.state.cluster import Changes, Cluster
from quadriga.coordinator.store.write_batch import batch_of, bundle_batches
from tests.support.service.story import WORKER_TIMEOUT_SECONDS
from tests.support.service.sweep_story import SweepStory, evaluated
from tests.support.service.trainer_events import started


@pytest.fixture
def story():
    story = SweepStory()
    story.join("a", devices=1)
    return story


@pytest.fixture
def take_over(story, writer, reader):
    def take_over():
        changes, story.cluster.changes = story.cluster.changes, Changes()
        writer.commit(batch_of(changes))
        story.cluster = Cluster(WORKER_TIMEOUT_SECONDS)
        story.cluster.restore(*reader.snapshot(ended_since=0), now=story.now)
        story.settle()

    return take_over


def test_a_sweep_with_a_new_leader_for_each_trial_goes_as_one_without(story, take_over):
    def run(story, between_trials):
        sweep_id = story.sweep({"args.x": {"min": 0.0, "max": 1.0}}, trials=7).id
        while story.cluster.running:
            between_trials()
            (job,) = story.cluster.running.values()
            story.run_trial(job, abs(job.trial.parameters["args.x"] - 0.3))
        between_trials()
        trials = sweep_message(story.cluster.sweeps[sweep_id]).trials
        return [(t.number, t.parameters_json, t.state, t.value, t.reason) for t in trials]

    undisturbed = SweepStory()
    undisturbed.join("a", devices=1)
    assert run(story, take_over) == run(undisturbed, lambda: None)
    assert [len(job.attempts) for job in story.cluster.jobs.values()] == [1] * 7


def test_a_rung_that_the_old_leader_had_not_judged_is_judged_by_the_new(story, take_over):
    sweep = story.sweep({"args.x": [1, 2]})
    story.run_trial(story.trial(sweep, 1), 1.0)
    second = story.trial(sweep, 2)
    story.agents["a"].add(second.id, started(), evaluated(1, 10, 2.0))
    story.call("a", schedule=False)
    assert not story.is_told_to_stop(second)
    take_over()
    assert story.is_told_to_stop(second)


def test_a_sweep_keeps_its_bundle_until_it_ends_and_leaves_no_row_when_deleted(
    story, take_over, writer, reader
):
    for batch in bundle_batches("digest", b"code", now=0):
        writer.commit(batch)
    sweep = story.sweep({"args.x": [1]})
    sweep.bundle_digest = "digest"  # Its trial has none, as if that had expired.
    take_over()
    assert reader.unused_bundles(stored_before=1) == []
    story.run_trials(lambda _: 1.0)
    take_over()
    assert reader.unused_bundles(stored_before=1) == ["digest"]
    assert reader.newest_job_ids(None, [], 9, sweep.id) == [sweep.trials[0].job_id]

    cluster = story.cluster
    sweeps.delete(cluster, cluster.sweeps[sweep.id], list(cluster.jobs.values()), story.now)
    take_over()
    assert (story.cluster.sweeps, story.cluster.jobs) == ({}, {})
