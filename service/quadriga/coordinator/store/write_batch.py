"""Copies changes into the rows of one commit, so the state may change while they are written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Delete, Table, delete

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.state.cluster import Changes
from quadriga.coordinator.store import schema
from quadriga.coordinator.store.records import encode
from quadriga.v1 import job_pb2
from quadriga.wire import metric_names
from quadriga.wire.bundles.archive import CHUNK_BYTES

Row = dict[str, Any]


@dataclass
class WriteBatch:
    """One commit's work. The deletions run first, and a row replaces the one with its key."""

    deletions: list[Delete] = field(default_factory=list)
    rows: dict[Table, list[Row]] = field(default_factory=dict)


def batch_of(changes: Changes) -> WriteBatch:
    rows: dict[Table, list[Row]] = {
        schema.jobs: [_job_row(job) for job in changes.jobs.values()],
        schema.attempts: [
            {"job_number": job_number, "number": number, "record": encode(attempt)}
            for (job_number, number), attempt in changes.attempts.items()
        ],
        schema.workers: [
            {"id": worker.id, "info": worker.info.SerializeToString(), "record": encode(worker)}
            for worker in changes.workers.values()
            if worker
        ],
        schema.steps: [
            _step_row(job_number, metrics)
            for job_number, steps in changes.steps.items()
            for metrics in steps
        ],
        schema.log_lines: [
            {"job_number": number, "sequence": line.sequence, "message": line.SerializeToString()}
            for number, line in changes.logs
        ],
        schema.remains: [{"job_number": number} for number in changes.jobs_to_purge],
    }
    return WriteBatch(list(_deletions(changes)), rows)


def bundle_batches(digest: str, data: bytes | bytearray, now: float) -> Iterator[WriteBatch]:
    """Yields a commit for each chunk, so that a large bundle does not hold up other writes."""
    starts = range(0, len(data), CHUNK_BYTES)
    for position, start in enumerate(starts):
        chunk = bytes(data[start : start + CHUNK_BYTES])
        row = {"digest": digest, "position": position, "data": chunk}
        yield WriteBatch(rows={schema.bundle_chunks: [row]})
    whole = {"digest": digest, "chunk_count": len(starts), "store_time": now}
    yield WriteBatch(rows={schema.bundles: [whole]})


def _deletions(changes: Changes) -> Iterator[Delete]:
    steps = schema.steps
    for number, step in changes.void_after.items():
        yield delete(steps).where(steps.c.job_number == number, steps.c.step > step)
    for worker_id, worker in changes.workers.items():
        if not worker:
            yield delete(schema.workers).where(schema.workers.c.id == worker_id)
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


def _step_row(job_number: int, metrics: job_pb2.StepMetrics) -> Row:
    return {
        "job_number": job_number,
        "step": metrics.step,
        "evaluated": metric_names.EVAL_LOSS in metrics.values,
        "message": metrics.SerializeToString(),
    }
