"""Every test runs on SQLite and on PostgreSQL."""

import math

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import SQLAlchemyError

from quadriga.coordinator.api.messages import job_message
from quadriga.coordinator.state.cluster import Changes, Cluster
from quadriga.coordinator.store import schema
from quadriga.coordinator.store.reader import PAGE_BYTES
from quadriga.coordinator.store.write_batch import WriteBatch, batch_of, bundle_batches
from quadriga.coordinator.store.writer import StoreWriter
from quadriga.v1 import job_pb2
from quadriga.wire.bundles.archive import CHUNK_BYTES
from quadriga.wire.errors import InputError
from quadriga.wire.step_blocks import StepBlock, StepRecord
from tests.support.service.trainer_events import exited, saved, started, steps


@pytest.fixture
def commit(story, writer):
    def commit():
        changes, story.cluster.changes = story.cluster.changes, Changes()
        writer.commit(batch_of(changes))

    return commit


@pytest.fixture
def job(story):
    story.join("a")
    return story.submit()


def test_the_migrations_make_the_schema(engine, writer):
    writer.migrate()
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True})
        assert compare_metadata(context, schema.metadata) == []


def test_a_database_from_a_newer_version_is_refused(engine, writer):
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match=r"schema 9999.*Upgrade Quadriga"):
        writer.migrate()


def test_usage_is_neither_lost_nor_doubled_by_restarts(story, commit, reader):
    story.join("a")
    ended, _ = story.submit(user="ada"), story.submit(user="ada")
    story.advance(10, stride=10)
    story.exit(ended, "SUCCEEDED")
    for _ in range(2):
        story.advance(10, stride=10)
        commit()
        story.cluster = Cluster(20)
        story.cluster.restore(*reader.snapshot(ended_since=story.now), now=story.now)
    assert story.cluster.accounts.usage(story.now) == {"ada": pytest.approx(10 + 30, rel=1e-3)}


def test_a_restored_cluster_shows_the_same_jobs(story, job, commit, reader):
    story.say(job, started(tokens_per_step=7), steps(1, 3), saved(3), exited("CRASHED", "\0 é"))
    queued, cancelled = story.submit(8, name="'; DROP TABLE jobs"), story.submit(8)
    story.cancel(cancelled)
    commit()
    restored = Cluster(20)
    restored.restore(*reader.snapshot(ended_since=story.now + 1), now=story.now)
    restored.plan = story.cluster.plan
    assert list(restored.jobs) == [job.id, queued.id]
    assert restored.job_counts == story.cluster.job_counts
    assert restored.workers["a"].device_jobs == {0: job.id}
    assert restored.next_turn() == 4
    for copy in [*restored.jobs.values(), *reader.jobs_with_ids([cancelled.id])]:
        assert job_message(restored, copy, story.now) == story.view(story.cluster.jobs[copy.id])


def test_values_that_are_not_finite_survive(story, job, commit, reader):
    story.say(job, started(), steps(1, 1, lambda _: {"loss": math.nan, "grad_norm": -math.inf}))
    commit()
    [row], _ = reader.history(job.number, [1])
    for values in (row.values, reader.jobs_with_ids([job.id])[0].training.metrics):
        assert math.isnan(values["loss"])
        assert values["grad_norm"] == -math.inf


def test_a_rollback_voids_steps_whether_stored_or_about_to_be(story, job, commit, reader):
    story.say(job, started(), steps(1, 6))
    commit()
    story.say(job, steps(7, 9), exited("CRASHED"))
    story.say(job, started(4), steps(5, 5, lambda _: {"loss": 7}))
    commit()
    rows, _ = reader.history(job.number, range(1, 10))
    assert [row.values["loss"] for row in rows] == [1, 1 / 2, 1 / 3, 1 / 4, 7]


def test_the_skipped_steps_after_one_are_found(story, job, commit, reader):
    values = {3: {"skipped": 1}, 5: {"skipped_share": 1}, 300: {"skipped": 1}, 301: {"skipped": 1}}
    story.say(job, started(), steps(1, 400, lambda step: values.get(step, {})))
    commit()
    assert sorted(row.step for row in reader.skipped_after(job.number, 3)) == [300, 301]


def test_the_last_evaluation_is_found_however_far_back(story, job, commit, reader):
    story.say(job, started(), steps(1, 50, lambda n: {"eval/loss": n} if n in (2, 3, 45) else {}))
    commit()
    assert [row.step for row in reader.history_before(job.number, 40, 2)] == [3, 39, 40]


def test_a_run_of_steps_or_scattered_ones_are_read_in_order(story, job, commit, reader):
    story.say(job, started(), steps(1, 9))
    commit()
    for wanted, found in ((range(7, 12), [7, 8, 9]), ([2, 5, 11], [2, 5]), ([], [])):
        assert [row.step for row in reader.history_at(job.number, wanted)] == found


def test_the_specs_to_search_come_newest_first(story, job, commit, reader):
    waiting = story.submit(840, name="waiting")
    commit()
    assert [entry.id for entry in reader.job_entries([], None)] == [waiting.id, job.id]
    [entry] = reader.job_entries([job_pb2.JOB_STATE_RUNNING], 5)
    assert (entry.id, entry.spec) == (job.id, job.spec.SerializeToString())


def test_pages_are_bounded_in_bytes(story, job, commit, reader):
    large, changes = "x" * (PAGE_BYTES // 2 - 100), story.cluster.changes
    for n in range(1, 6):
        changes.steps[job.number].append(StepBlock.of(StepRecord(n, 0.0, {large: 1})))
        changes.logs.append((job.number, job_pb2.LogLine(sequence=n, text=large)))
    commit()
    rows, looked_for = reader.history(job.number, range(1, 5))
    assert (len(rows), looked_for) == (2, 2)
    assert [line.sequence for line in reader.log(job.number, after_sequence=1)] == [2, 3, 4]


def test_jobs_are_listed_newest_first_by_state(story, job, commit, reader):
    queued = [story.submit(8).id for _ in range(3)]
    commit()
    assert reader.newest_job_ids(4, [job_pb2.JOB_STATE_QUEUED], 9) == [queued[1], queued[0]]
    assert reader.newest_job_ids(9, [], 2) == [queued[2], queued[1]]


def test_a_bundle_exists_only_once_it_is_whole(writer, reader):
    *chunks, last = bundle_batches("digest", b"a" * CHUNK_BYTES + b"\0b", now=0)
    for batch in chunks:
        writer.commit(batch)
    assert reader.bundle_chunk_count("digest") is None
    writer.commit(last)
    assert (reader.bundle_chunk_count("digest"), reader.bundle_chunk("digest", 1)) == (2, b"\0b")


def test_a_step_that_arrives_twice_in_one_commit_is_stored_once(story, job, commit, reader):
    story.say(job, started(), steps(2, 3), steps(3, 600, lambda step: {"loss": 7}))
    commit()
    rows, _ = reader.history(job.number, range(1, 601))
    assert [row.step for row in rows] == list(range(2, 601))
    assert rows[1].values == {"loss": 7}


def test_a_commit_that_fails_leaves_nothing(story, job, writer, reader):
    batch = batch_of(story.cluster.changes)
    batch.rows[schema.bundles] = [{"digest": "d", "chunk_count": None, "store_time": 0}]
    with pytest.raises(SQLAlchemyError):
        writer.commit(batch)
    assert reader.snapshot(0).jobs == []


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_a_writer_that_lost_its_lock_can_write_nothing_more(
    postgres, engine, writer, reader, story, job
):
    assert StoreWriter.acquire(engine) is None
    postgres.drop_lock_holders()
    successor = StoreWriter.acquire(engine)
    for batch in (batch_of(story.cluster.changes), batch_of(story.cluster.changes), WriteBatch()):
        with pytest.raises(SQLAlchemyError):
            writer.commit(batch)
    assert reader.snapshot(0).jobs == []
    successor.close()
