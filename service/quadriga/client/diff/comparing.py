"""Fetches what two jobs' coordinators know of them, and compares it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from quadriga.client.connection import Connection
from quadriga.client.diff import settings
from quadriga.client.diff.code import compare_files
from quadriga.client.diff.history import compare_histories, is_compared
from quadriga.client.diff.report import CodeDiff, HistoryDiff, JobDiff, JobSummary
from quadriga.client.diff.settings import Lineage
from quadriga.client.errors import AccessError, NotFoundError, StateError
from quadriga.client.records import JobStatus, job_status
from quadriga.v1 import job_service_pb2 as rpc
from quadriga.wire import metric_names
from quadriga.wire.bundles import archive
from quadriga.wire.bundles.read_sets import EVERYTHING
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.labels import main_metric
from quadriga.wire.step_blocks import StepBlock

if TYPE_CHECKING:
    from quadriga.client.client import Client

TOLERANCE = 1e-3
BFLOAT16_TOLERANCE = 1e-2

_PAGE_STEPS = 10_000
_TIMEOUT_SECONDS = 60.0
_TRIES = 3


class Side(NamedTuple):
    client: Client
    connection: Connection
    id: str


def compare(a: Side, b: Side, tolerance: float | None) -> JobDiff:
    if tolerance is not None and not 0 <= tolerance < 1:
        raise InputError(f"The tolerance is {tolerance}. Give a share from 0 to 1, such as 0.001.")
    for _ in range(_TRIES):
        first, second = _lineage(a), _lineage(b)
        a, b = a._replace(id=first.job.id), b._replace(id=second.job.id)
        history = _history(a, b, first.job, second.job, tolerance)
        if not (_may_have_rolled_back(a, first.job) or _may_have_rolled_back(b, second.job)):
            break
    else:
        history = HistoryDiff(history.tolerance, unavailable="A job keeps restarting. Try again.")
    return JobDiff(
        a=_summary(first.job),
        b=_summary(second.job),
        settings=settings.compare_settings(first, second),
        code=_code(a, b, first, second),
        versions=settings.compare_versions(first, second),
        history=history,
    )


def _lineage(side: Side) -> Lineage:
    request = rpc.GetLineageRequest(id=side.id)
    first, *rest = side.connection.call(
        lambda stub: list(stub.GetLineage(request, timeout=_TIMEOUT_SECONDS))
    )
    return Lineage(job_status(first.job), [part.leg for part in rest])


def _may_have_rolled_back(side: Side, before: JobStatus) -> bool:
    """Tells whether the steps that were read may be of two different runs of them."""
    stepped = {past.number for past in before.attempts if past.last_step > past.restored_step}
    now = side.client.job(side.id).status()
    return now.step < before.step or any(
        attempt.restored_step < min(before.step, attempt.last_step)
        for attempt in now.attempts
        if attempt.number not in stepped and not attempt.is_replay
    )


def _summary(job: JobStatus) -> JobSummary:
    rolled_back_to, reached = [], 0
    for attempt in job.attempts:
        if attempt.last_step > attempt.restored_step and not attempt.is_replay:
            rolled_back_to += [attempt.restored_step] if attempt.restored_step < reached else []
            reached = attempt.last_step
    metric = main_metric(job.spec, job.metrics).name
    return JobSummary(
        id=job.id,
        name=job.name,
        state=job.state,
        step=job.step,
        steps=job.steps,
        main_metric=metric,
        main_value=job.metrics.get(metric),
        forked_from=job.forked_from,
        rolled_back_to=rolled_back_to,
    )


def _history(
    a: Side, b: Side, first: JobStatus, second: JobStatus, tolerance: float | None
) -> HistoryDiff:
    if tolerance is None:
        is_narrow = any(job.spec.get("precision") == "bfloat16" for job in (first, second))
        tolerance = BFLOAT16_TOLERANCE if is_narrow else TOLERANCE
    if not (last := min(first.step, second.step)):
        return HistoryDiff(tolerance)
    try:
        found = compare_histories(_blocks(a, last), _blocks(b, last), tolerance)
    except StateError as error:  # It has expired.
        return HistoryDiff(tolerance, unavailable=str(error))
    of_a, of_b = (
        set(filter(is_compared, job.metrics)) - {metric_names.SKIPPED} for job in (first, second)
    )
    return dataclasses.replace(
        found, last_step=last, only_a=sorted(of_a - of_b), only_b=sorted(of_b - of_a)
    )


def _blocks(side: Side, last_step: int) -> Iterator[StepBlock]:
    request = rpc.ListMetricsRequest(id=side.id, page_size=_PAGE_STEPS, as_blocks=True)
    for page in side.connection.pages(lambda stub: stub.ListMetrics, request):
        for block in map(StepBlock.from_message, page.blocks):
            yield block.up_to(last_step)
            if block.last_step >= last_step:
                return


def _code(a: Side, b: Side, first: Lineage, second: Lineage) -> CodeDiff:
    bundles = settings.compare_bundles(first, second)
    if first.job.bundle_digest == second.job.bundle_digest:
        return CodeDiff(bundles=bundles)
    try:
        files = _files(a, first.job), _files(b, second.job)
    except AccessError as error:
        return CodeDiff(bundles=bundles, unavailable=f"Their files differ. {error}")
    except NotFoundError:
        return CodeDiff(bundles=bundles, unavailable="Their files differ, but have expired.")
    read = {*_files_read(first.job), *_files_read(second.job)}
    return CodeDiff(compare_files(*files, read), bundles)


def _files(side: Side, job: JobStatus) -> dict[str, archive.File]:
    return archive.files(side.client.bundle(job.bundle_digest)) if job.bundle_digest else {}


def _files_read(job: JobStatus) -> list[str]:
    """Until its own code has taken a step, a job may yet read anything."""
    has_stepped = job.step > (job.forked_from.step if job.forked_from else 0)
    return job.files_read if has_stepped else [EVERYTHING]
