"""Batches that delete, each small enough not to hold up the commits behind it."""

from collections.abc import Iterable, Iterator

from sqlalchemy import Column, Delete, delete, exists, select

from quadriga.coordinator.store.schema import bundle_chunks, bundles, log_lines, remains, steps
from quadriga.coordinator.store.write_batch import WriteBatch

ROWS_PER_BATCH = 1_000


def purge_batch(job_number: int) -> WriteBatch:
    """Deletes some of a job's steps and log lines, and with the last ones its row in `remains`."""
    finished = delete(remains).where(
        remains.c.job_number == job_number,
        *(~exists().where(table.c.job_number == job_number) for table in (steps, log_lines)),
    )
    first_rows = (_first_rows(key, job_number) for key in (steps.c.step, log_lines.c.sequence))
    return WriteBatch(deletions=[*first_rows, finished])


def bundle(digest: str, positions: Iterable[int]) -> Iterator[WriteBatch]:
    """Deletes the bundle's own row first, so that it is never taken for whole with chunks gone."""
    yield WriteBatch(deletions=[delete(bundles).where(bundles.c.digest == digest)])
    of_bundle = delete(bundle_chunks).where(bundle_chunks.c.digest == digest)
    for position in positions:
        yield WriteBatch(deletions=[of_bundle.where(bundle_chunks.c.position == position)])


def _first_rows(key: Column[int], job_number: int) -> Delete:
    of_job = key.table.c.job_number == job_number
    first = select(key).where(of_job).order_by(key).limit(ROWS_PER_BATCH).correlate(None)
    return delete(key.table).where(of_job, key.in_(first))
