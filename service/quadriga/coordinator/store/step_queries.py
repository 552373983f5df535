"""Finds a job's steps, whichever rows they lie in."""

from collections.abc import Iterable, Iterator, Sequence

from sqlalchemy import Connection, Select, func, select

from quadriga.coordinator.store import step_rows
from quadriga.coordinator.store.engine import BINARY_RESULTS
from quadriga.coordinator.store.schema import steps
from quadriga.coordinator.store.step_rows import Stored, window_end
from quadriga.v1.job_pb2 import StepMetrics
from quadriga.wire.metric_names import SKIPPED

# Each of these may be half a mebibyte, and PostgreSQL's driver holds a whole result in memory.
_ROWS_PER_FETCH = 250
_FIRST_STEP = func.coalesce(steps.c.first_step, steps.c.step)


def rows_at(connection: Connection, job_number: int, wanted: Sequence[int]) -> Iterable[Stored]:
    """Reads in order the rows that hold the ascending steps `wanted`, and perhaps some others."""
    if not wanted:
        return ()
    if wanted[-1] - wanted[0] + 1 == len(wanted):
        query = _up_to(job_number, wanted[-1]).where(steps.c.step >= wanted[0])
        return connection.execute(query.order_by(steps.c.step), execution_options=BINARY_RESULTS)
    # A row is keyed by its last step, so a step's row is the first from that step on. The SQL is
    # spelled out because SQLAlchemy would compile it anew each time.
    of_job = f"FROM steps WHERE job_number = {job_number:d}"
    values = ", ".join(f"({step:d})" for step in wanted)
    return connection.exec_driver_sql(
        f"WITH wanted (since) AS (VALUES {values}) SELECT first_step, message {of_job} "
        f"AND step IN (SELECT (SELECT step {of_job} AND step >= since ORDER BY step LIMIT 1) "
        "FROM wanted) ORDER BY step",
        execution_options=BINARY_RESULTS,
    )


def steps_at(
    connection: Connection, job_number: int, wanted: Sequence[int]
) -> Iterator[StepMetrics]:
    """Yields those of the ascending steps `wanted` that are stored."""
    for start in range(0, len(wanted), _ROWS_PER_FETCH):
        some = list(wanted[start : start + _ROWS_PER_FETCH])  # A range is slow to bisect.
        # Fetch them all now: a cursor that the caller abandons would keep SQLite's snapshot open.
        yield from step_rows.steps_of(list(rows_at(connection, job_number, some)), some)


def last_steps(
    connection: Connection, job_number: int, until: int, count: int
) -> list[StepMetrics]:
    """Reads the last `count` steps up to `until`, oldest first, passing over gaps."""
    found: list[StepMetrics] = []
    while len(found) < count:
        newest = _up_to(job_number, until).with_only_columns(steps.c.step)
        if not (top := connection.scalar(newest.order_by(steps.c.step.desc()).limit(1))):
            break
        wanted = range(1, min(top, until) + 1)[len(found) - count :]
        found[:0] = steps_at(connection, job_number, wanted)
        until = wanted[0] - 1
    return found


def last_evaluation(connection: Connection, job_number: int, until: int) -> StepMetrics | None:
    # The last row may have its evaluations only after `until`.
    query = _up_to(job_number, until).where(steps.c.evaluated).order_by(steps.c.step.desc())
    for row in connection.execute(query.limit(2)).all():
        (block,) = step_rows.blocks_of([row])
        measured = block.up_to(until).only(filter(step_rows.is_of_evaluation, block.names))
        if len(found := measured.present.nonzero()[0]):
            return next(step_rows.steps_of([row], [block.first_step + int(found[-1])]))
    return None


def skipped_after(connection: Connection, job_number: int, after: int) -> Iterator[int]:
    query = select(steps.c.first_step, steps.c.message).order_by(steps.c.step)
    later = query.where(steps.c.job_number == job_number, steps.c.step > after)
    rows = connection.execution_options(yield_per=_ROWS_PER_FETCH, **BINARY_RESULTS).execute(later)
    name = SKIPPED.encode()
    for row in rows:
        if name in row[1]:
            (block,) = step_rows.blocks_of([row])
            numbers, values = block.after(after).column(SKIPPED)
            yield from numbers[values != 0].tolist()


def _up_to(job_number: int, step: int) -> "Select[int | None, bytes]":
    """Selects the rows that hold any step up to this one."""
    # The window's end bounds the scan of the index.
    begun = steps.c.step <= window_end(step), step >= _FIRST_STEP
    return select(steps.c.first_step, steps.c.message).where(
        steps.c.job_number == job_number, *begun
    )
