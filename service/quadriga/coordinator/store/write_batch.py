"""Builds the work of each commit. Rows are copies, so the state may change while they are written.

Large writes and deletions come as several batches, so that none holds up the commits behind it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from sqlalchemy import Connection, Delete, Insert, Table, delete, exists, select, tuple_

from quadriga.coordinator.access.tokens import Token
from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.state.cluster import Changes
from quadriga.coordinator.store import schema, step_writes
from quadriga.coordinator.store.records import encode
from quadriga.coordinator.store.schema import bundle_chunks, bundles, log_lines, remains, steps
from quadriga.coordinator.store.upsert import Row
from quadriga.v1 import job_pb2
from quadriga.wire.bundles.archive import CHUNK_BYTES
from quadriga.wire.media_budget import MediaKey

ROWS_PER_PURGE = 1_000
# A block of steps may be half a mebibyte, and a row of media a whole one.
BLOCKS_PER_PURGE = 100
MEDIA_PER_PURGE = 50


@dataclass
class WriteBatch:
    """One commit's work. The deletions run first, and a row replaces the one with its key."""

    deletions: list[Delete] = field(default_factory=list)
    rows: dict[Table, list[Row]] = field(default_factory=dict)
    copies: list[Insert] = field(default_factory=list)
    # What has to read before it writes. These run last.
    edits: list[Callable[[Connection], None]] = field(default_factory=list)


def batch_of(changes: Changes) -> WriteBatch:
    rows: dict[Table, list[Row]] = {
        schema.jobs: [_job_row(job) for job in changes.jobs.values()],
        schema.attempts: [
            {"job_number": job_number, "number": number, "record": encode(attempt)}
            for (job_number, number), attempt in changes.attempts.items()
        ],
        schema.sweeps: [_sweep_row(sweep) for sweep in changes.sweeps.values()],
        schema.trials: [
            {"sweep_id": t.sweep_id, "number": t.number, "job_id": t.job_id, "record": encode(t)}
            for t in changes.trials.values()
        ],
        schema.workers: [
            {"id": worker.id, "info": worker.info.SerializeToString(), "record": encode(worker)}
            for worker in changes.workers.values()
            if worker
        ],
        schema.accounts: [
            {"name": user, "record": encode(account)} for user, account in changes.accounts.items()
        ],
        schema.media: [
            _media_row(job_number, item)
            for job_number, added in changes.media.items()
            for item in added
        ],
        log_lines: [
            {"job_number": number, "sequence": line.sequence, "message": line.SerializeToString()}
            for number, line in changes.logs
        ],
        remains: [{"job_number": number} for number in changes.jobs_to_purge],
    }
    return WriteBatch(list(_deletions(changes)), rows, edits=list(_step_edits(changes)))


def bundle_batches(digest: str, data: bytes | bytearray, now: float) -> Iterator[WriteBatch]:
    starts = range(0, len(data), CHUNK_BYTES)
    for position, start in enumerate(starts):
        chunk = bytes(data[start : start + CHUNK_BYTES])
        row = {"digest": digest, "position": position, "data": chunk}
        yield WriteBatch(rows={bundle_chunks: [row]})
    whole = {"digest": digest, "chunk_count": len(starts), "store_time": now}
    yield WriteBatch(rows={bundles: [whole]})


def token_batch(tokens: Iterable[Token]) -> WriteBatch:
    rows = [asdict(token) | {"role": token.role.value} for token in tokens]
    return WriteBatch(rows={schema.tokens: rows})


def purge_batch(job_number: int) -> WriteBatch:
    """Deletes some of a job's steps, media and log, and with the last its row in `remains`."""
    counts = {steps: BLOCKS_PER_PURGE, log_lines: ROWS_PER_PURGE, schema.media: MEDIA_PER_PURGE}
    counts[schema.inherited_bundles] = ROWS_PER_PURGE
    finished = delete(remains).where(
        remains.c.job_number == job_number,
        *(~exists().where(table.c.job_number == job_number) for table in counts),
    )
    first_rows = (_first_rows(table, job_number, count) for table, count in counts.items())
    unmerged = schema.unmerged_histories
    unlisted = delete(unmerged).where(unmerged.c.job_number == job_number)
    return WriteBatch(deletions=[*first_rows, unlisted, finished])


def media_deletions(job_number: int, keys: Sequence[MediaKey]) -> Iterator[WriteBatch]:
    """`keys` must be ascending."""
    step, name = schema.media.c.step, schema.media.c.name
    of_job = delete(schema.media).where(schema.media.c.job_number == job_number)
    for start in range(0, len(keys), MEDIA_PER_PURGE):
        some = keys[start : start + MEDIA_PER_PURGE]
        # Without the range, SQLite would look at all of the job's rows.
        among = step.between(some[0][0], some[-1][0]), tuple_(step, name).in_(some)
        yield WriteBatch(deletions=[of_job.where(*among)])


def bundle_deletions(digest: str, positions: Iterable[int]) -> Iterator[WriteBatch]:
    """Deletes the bundle's own row first, so that it is never taken for whole with chunks gone."""
    yield WriteBatch(deletions=[delete(bundles).where(bundles.c.digest == digest)])
    of_bundle = delete(bundle_chunks).where(bundle_chunks.c.digest == digest)
    for position in positions:
        yield WriteBatch(deletions=[of_bundle.where(bundle_chunks.c.position == position)])


def _first_rows(table: Table, job_number: int, count: int) -> Delete:
    of_job, key = table.c.job_number == job_number, list(table.primary_key)[1:]
    first = select(*key).where(of_job).order_by(*key).limit(count).correlate(None)
    return delete(table).where(of_job, tuple_(*key).in_(first))


def _step_edits(changes: Changes) -> Iterator[Callable[[Connection], None]]:
    for number, step in changes.void_after.items():
        yield partial(step_writes.cut, job_number=number, after=step)
    if added := {number: list(blocks) for number, blocks in changes.steps.items() if blocks}:
        yield partial(step_writes.add, added=added)


def _deletions(changes: Changes) -> Iterator[Delete]:
    media = schema.media
    for number, step in changes.void_media_after.items():
        yield delete(media).where(media.c.job_number == number, media.c.step > step)
    for worker_id, worker in changes.workers.items():
        if not worker:
            yield delete(schema.workers).where(schema.workers.c.id == worker_id)
    for number in changes.forks:
        yield delete(remains).where(remains.c.job_number == number)
    for sweep_id in changes.deleted_sweeps:
        yield delete(schema.sweeps).where(schema.sweeps.c.id == sweep_id)
        yield delete(schema.trials).where(schema.trials.c.sweep_id == sweep_id)
    for number in changes.deleted_jobs:
        yield delete(schema.jobs).where(schema.jobs.c.number == number)
        yield delete(schema.attempts).where(schema.attempts.c.job_number == number)


def _job_row(job: Job) -> Row:
    return {
        "number": job.number,
        "id": job.id,
        "request_id": job.request_id or None,
        "state": job.state,
        "turn": job.turn,
        "end_time": job.end_time,
        "spec": job.spec.SerializeToString(),
        "record": encode(job),
        "bundle_digest": job.bundle_digest or None,
        "expired": job.expired,
    }


def _sweep_row(sweep: Sweep) -> Row:
    return {
        "number": sweep.number,
        "id": sweep.id,
        "request_id": sweep.request_id or None,
        "end_time": sweep.end_time,
        "bundle_digest": sweep.bundle_digest or None,
        "spec": sweep.spec.SerializeToString(),
        "record": encode(sweep),
    }


def _media_row(job_number: int, item: job_pb2.Media) -> Row:
    return {
        "job_number": job_number,
        "step": item.step,
        "name": item.name,
        "message": item.SerializeToString(),
    }
