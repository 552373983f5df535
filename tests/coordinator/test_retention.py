"""A leader in this process, on each database, with the time given to the collector by hand."""

import asyncio

import pytest
from sqlalchemy import func, select

from quadriga.coordinator import request_ids
from quadriga.coordinator.access.authorizer import Caller
from quadriga.coordinator.api import bundles, forking, grants, validation
from quadriga.coordinator.api.lookup import find_by_request
from quadriga.coordinator.election import Election
from quadriga.coordinator.model.entities import Attempt, Rank
from quadriga.coordinator.model.seen_ids import SeenIds
from quadriga.coordinator.model.training import TrainerSetup
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.coordinator.retention import UNUSED_BUNDLE_SECONDS, clean
from quadriga.coordinator.settings import parse_settings
from quadriga.coordinator.state import jobs
from quadriga.coordinator.store import schema, write_batch
from quadriga.coordinator.store.engine import create_engine
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.store.write_batch import bundle_batches
from quadriga.v1 import job_pb2
from quadriga.v1.job_service_pb2 import ForkJobRequest
from quadriga.wire.security.tokens import Role
from quadriga.wire.step_blocks import from_rows
from tests.support.service.trainer_events import job_spec

DAY = 24 * 3600
DIGEST = "d" * 64


async def nothing(*_):
    pass


class Term:
    def __init__(self, leader, engine, settings):
        self.settings = settings
        self.leader, self.cluster, self.reader = leader, leader.cluster, StoreReader(engine)
        self._engine = engine

    def submit(self, name, bundle=""):
        spec = validation.completed_spec(job_spec())
        fields = {"spec": spec, "checkpoint_location": "/", "bundle_digest": bundle}
        return jobs.submit(self.cluster, 0, job_id=name, **fields)

    async def ended_job(self, name, day, rows=3, bundle=""):
        job, changes = self.submit(name, bundle), self.cluster.changes
        # With gaps between them, the steps get a row each.
        changes.steps[job.number] = from_rows(
            job_pb2.StepMetrics(step=2 * n + 1) for n in range(rows)
        )
        changes.media[job.number] = [job_pb2.Media(step=n, name="a") for n in range(rows)]
        changes.logs += [(job.number, job_pb2.LogLine(sequence=n)) for n in range(rows)]
        jobs.cancel(self.cluster, job, day * DAY)
        await self.leader.durable()
        return job

    async def upload(self, digest=DIGEST, whole=True):
        for batch in list(bundle_batches(digest, b"data", now=0))[: None if whole else -1]:
            await self.leader.write(batch)

    async def clean(self, now, retention_days=None):
        await self.leader.durable()
        await clean(self.leader, retention_days and retention_days * DAY, now)

    def count(self, *tables):
        with self._engine.connect() as connection:
            queries = (select(func.count()).select_from(getattr(schema, name)) for name in tables)
            return [connection.scalar(query) for query in queries]


@pytest.fixture(params=["sqlite", "postgres"])
def term(request, tmp_path, monkeypatch):
    """Runs a coroutine function that takes the Term."""
    monkeypatch.setattr("quadriga.coordinator.retention.run", nothing)
    is_sqlite = request.param == "sqlite"
    settings = parse_settings(
        listen="127.0.0.1:0",
        http="127.0.0.1:0",
        home=tmp_path,
        database=None if is_sqlite else request.getfixturevalue("postgres").empty_database(),
        checkpoints=None,
        worker_timeout_seconds=20,
        insecure=False,
    )
    engine = create_engine(settings.database)

    async def lead(story):
        election = Election(settings, Timings(), nothing)
        await election.try_to_lead()
        leading = asyncio.create_task(election.run(nothing))
        await story(Term(election.leader, engine, settings))
        leading.cancel()

    yield lambda story: asyncio.run(lead(story))
    engine.dispose()


def test_without_a_retention_nothing_of_a_job_is_ever_collected(term):
    @term
    async def story(term):
        await term.upload()
        await term.ended_job("old", day=1, bundle=DIGEST)
        await term.clean(now=10_000 * DAY)
        assert term.count("jobs", "steps", "log_lines", "bundle_chunks") == [1, 3, 3, 1]


def test_only_jobs_that_ended_long_ago_expire_and_a_shared_bundle_goes_with_the_last(term):
    @term
    async def story(term):
        await term.upload()
        await term.ended_job("old", day=1, bundle=DIGEST)
        await term.ended_job("recent", day=20, rows=5, bundle=DIGEST)
        term.submit("queued")
        await term.clean(now=32 * DAY, retention_days=30)
        stored = term.reader.jobs_with_ids(["old", "recent", "queued"])
        assert [job.id for job in stored if job.expired] == ["old"]
        assert term.count("jobs", "steps", "media", "log_lines", "bundles") == [3, 5, 5, 5, 1]
        await term.clean(now=51 * DAY, retention_days=30)
        assert term.count("jobs", "steps", "bundles", "bundle_chunks") == [3, 0, 0, 0]


def test_a_deleted_job_goes_in_batches_and_its_number_is_not_reused_meanwhile(term):
    @term
    async def story(term):
        job = await term.ended_job("long", day=1, rows=write_batch.ROWS_PER_PURGE + 1)
        jobs.delete(term.cluster, job, now=2 * DAY)
        await term.leader.durable()
        await term.leader.write(write_batch.purge_batch(job.number))
        left = write_batch.ROWS_PER_PURGE + 1 - write_batch.BLOCKS_PER_PURGE
        assert term.count("jobs", "steps", "log_lines", "remains") == [0, left, 1, 1]
        assert term.reader.snapshot(ended_since=0).last_turn == job.number
        await term.clean(now=2 * DAY)
        assert term.count("steps", "media", "log_lines", "remains") == [0, 0, 0, 0]


def test_a_query_that_was_under_way_does_not_bring_a_deleted_job_back(term):
    @term
    async def story(term):
        job = await term.ended_job("old", day=1)
        if job.id in term.cluster.jobs:
            term.cluster.forget(job)
        finding = asyncio.create_task(term.leader.find_jobs(["old"]))
        await asyncio.sleep(0)
        jobs.delete(term.cluster, job, now=float("inf"))
        assert await finding == []


def test_an_unused_bundle_has_an_hour_and_a_broken_off_upload_none(term):
    @term
    async def story(term):
        await term.upload()
        await term.upload("broken off", whole=False)
        await term.clean(now=UNUSED_BUNDLE_SECONDS - 1)
        assert term.count("bundles", "bundle_chunks") == [1, 1]
        await term.clean(now=UNUSED_BUNDLE_SECONDS + 1)
        assert term.count("bundles", "bundle_chunks") == [0, 0]


def test_a_bundle_that_a_job_takes_up_while_it_is_being_collected_stays(term):
    @term
    async def story(term):
        await term.upload()
        asked, lock_of = asyncio.Event(), term.leader.bundle_lock
        async with bundles.locked(term.leader, DIGEST):
            term.leader.bundle_lock = lambda digest: asked.set() or lock_of(digest)
            collecting = asyncio.create_task(term.clean(now=DAY))
            await asked.wait()
            term.submit("new", bundle=DIGEST)
        await collecting
        assert term.reader.bundle_chunk(DIGEST, 0) == b"data"


def test_a_fork_keeps_its_history_and_its_parents_bundle_until_it_goes_itself(term, monkeypatch):
    for module in (forking, grants):
        monkeypatch.setattr(module, "current_caller", lambda: Caller("", Role.ADMIN))

    @term
    async def story(term):
        await term.upload()
        parent = await term.ended_job("parent", day=1, rows=6, bundle=DIGEST)
        parent.attempts = [Attempt(1, [Rank("a", [0])], 0, False, None, 0, started=True)]
        parent.training.step, parent.training.setup = 5, TrainerSetup()
        term.cluster.save(parent, parent.attempt)
        request = ForkJobRequest(id="parent", step=3, bundle_digest="")
        fork = await forking.fork(term.leader, term.settings, request)
        jobs.delete(term.cluster, parent, now=2 * DAY)
        await term.clean(now=3 * DAY)
        assert term.count("jobs", "steps", "media", "bundles", "remains") == [1, 2, 3, 1, 0]
        assert term.reader.jobs_with_ids([fork.id])[0].fork.legs[0].bundle_digest == DIGEST

        jobs.cancel(term.cluster, fork, 3 * DAY)
        await term.clean(now=40 * DAY, retention_days=30)
        assert term.count("steps", "media", "bundles", "inherited_bundles") == [0, 0, 0, 0]


def test_a_request_id_that_only_the_database_holds_is_still_found(term, monkeypatch):
    monkeypatch.setattr(request_ids, "IDS_PER_READ", 2)

    async def story(term):
        for name in "cab":
            job = term.submit(name)
            job.request_id = f"request {name}"
            jobs.cancel(term.cluster, job, 0)
            await term.leader.durable()
            if name in term.cluster.jobs:
                term.cluster.forget(job)
        seen = term.cluster.seen_requests = SeenIds()
        assert (await find_by_request(term.leader, "request a")).id == "a"
        await request_ids.load(term.leader)
        for name in "abc":
            assert (await find_by_request(term.leader, f"request {name}")).id == name
        assert seen.is_new("request d")

    term(story)
