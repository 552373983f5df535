"""JSON for the list of jobs, for one job and its log, and for a comparison."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

from starlette.requests import Request
from starlette.responses import Response

from quadriga.coordinator.api import messages, validation
from quadriga.coordinator.api.lookup import find_job
from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.api.sweep_messages import sweep_message
from quadriga.coordinator.leader import ClusterView
from quadriga.coordinator.model.entities import Job, JobState, job_state_name
from quadriga.coordinator.scheduler.line import Line
from quadriga.coordinator.store.reader import LOG_PAGE_LINES, Entry, StoreReader
from quadriga.coordinator.web import query, sweeps
from quadriga.coordinator.web.context import PageContext
from quadriga.coordinator.web.to_json import json_response, number, plain
from quadriga.v1 import job_pb2
from quadriga.v1.spec_pb2 import JobSpec
from quadriga.v1.sweep_service_pb2 import Sweep
from quadriga.wire import metric_names
from quadriga.wire.errors import InputError, without_frames
from quadriga.wire.jobs.labels import Variant, differences, labels, main_metric
from quadriga.wire.jobs.spec import JOB_ID
from quadriga.wire.jobs.spec_message import set_fields, spec_keys

PAGE_SIZE = 50

# The stored states that each tab of the list shows.
_Tabs = dict[str, list[JobState]]
_LIVE_TABS: _Tabs = {job_state_name(state): [state] for state in job_pb2.JobState.values() if state}
_LIVE_TABS["interrupted"] = []
_TABS_WITHOUT_RUN: _Tabs = _LIVE_TABS | {
    "running": [],
    "queued": [],
    "interrupted": [job_pb2.JOB_STATE_RUNNING, job_pb2.JOB_STATE_QUEUED],
}
_LEFT_OUT_OF_LISTS: Final = ("spec", "metrics", "attempts", "events", "seconds_spent")


def listing(context: PageContext, request: Request) -> Response:
    """Lists jobs and sweeps newest first, or queued jobs in the order in which they will start."""
    tabs = _LIVE_TABS if context.is_live else _TABS_WITHOUT_RUN
    state = query.choice(request, "state", tabs, default="")
    start = (query.whole_number(request, "page", 1, least=1) - 1) * PAGE_SIZE
    words = request.query_params.get("search", "").casefold().split()
    view = context.view()
    states = tabs.get(state, [])
    all_sweeps = context.on_loop(view.read(StoreReader.sweep_entries))
    counts = context.on_loop(_counts(view, tabs, all_sweeps))
    if state and not states:
        ids, total = [], 0
    elif state == "queued":
        ids = _matching(context.on_loop(_queue(view)), words)
        total = len(ids)
    else:
        limit = None if words else start + PAGE_SIZE
        entries = context.on_loop(view.read(StoreReader.job_entries, states, limit))
        entries += [sweep for sweep in all_sweeps if not states or sweep.state in states]
        entries.sort(reverse=True)
        if words:
            ids = _matching([(one.id, JobSpec.FromString(one.spec)) for one in entries], words)
            ids = ids or context.on_loop(_trial_with_id(view, " ".join(words), states))
            total = len(ids)
        else:
            ids, total = [one.id for one in entries], counts[state or "all"]
    shown = ids[start : start + PAGE_SIZE]
    page = context.on_loop(_messages(view, shown))
    # Oldest first, as in `quadriga list`, so that both give the values of `env` the same numbers.
    by_age = sorted(page, key=lambda message: message.create_time.ToNanoseconds())
    told = dict(zip((job.id for job in by_age), labels(list(map(_variant, by_age))), strict=True))
    rows = {message.id: _row(message, context) | {"label": told[message.id]} for message in page}
    sweep_ids = [one for one in shown if one not in rows]
    for message in context.on_loop(_sweep_messages(view, sweep_ids)):
        rows[message.id] = sweeps.row(message, is_live=context.is_live)
    listed = [rows[one] for one in shown if one in rows]
    all_count = counts.pop("all")
    paging = {"total": total, "page_size": PAGE_SIZE}
    return json_response({"jobs": listed, **paging, "counts": counts, "all_count": all_count})


def one(context: PageContext, request: Request) -> Response:
    """Answers for a sweep's id too, so that the page can go on to that sweep's."""
    job_id, view = request.query_params.get("id", ""), context.view()

    async def look() -> tuple[job_pb2.Job, dict[str, Any]]:
        job = await find_job(view, job_id)
        now = time.time() if context.is_live else _last_heard(job)
        message = messages.job_message(view.cluster, job, now)
        more = _standing(message, context)
        if job.steps:  # The page shows the steps that epochs come to.
            message.spec.steps = job.steps
        more |= {
            "now": now,
            "checkpoint_count": job.training.checkpoint_count,
            "checkpoint_seconds": number(job.training.checkpoint_seconds or 0.0),
            "expired": job.expired,
        }
        await view.durable()
        return message, more

    try:
        message, more = context.on_loop(look())
    except StatusError:
        if context.on_loop(view.find_sweeps([job_id])):
            return json_response({"is_sweep": True})
        raise
    if message.HasField("trial"):
        more["trial"] = plain(message.trial) | {"settings": sweeps.trial_settings(message.trial)}
    attempts = [plain(one) | _exception(one.detail) for one in message.attempts]
    more |= _exception(message.error) | ({"attempts": attempts} if attempts else {})
    return json_response(plain(message) | more)


def comparison(context: PageContext, request: Request) -> Response:
    """Returns the labels of the jobs with these `ids`, and the settings in which they differ."""
    job_ids = request.query_params.get("ids", "").split(",")
    if len(job_ids) > PAGE_SIZE:
        raise InputError(f"ids names {len(job_ids):,} jobs. Give at most {PAGE_SIZE}.")
    for job_id in filter(None, job_ids):
        validation.check_id("ids", job_id)
    found = context.on_loop(_messages(context.view(), job_ids))
    found.sort(key=lambda message: message.create_time.ToNanoseconds())
    variants = list(map(_variant, found))
    columns = differences(variants)
    jobs = {
        message.id: {"label": label, "values": [column[index] for column in columns.values()]}
        for index, (message, label) in enumerate(zip(found, labels(variants), strict=True))
    }
    return json_response({"keys": list(columns), "jobs": jobs})


def log(context: PageContext, request: Request) -> Response:
    """Returns a page of the lines `after` a sequence number. By default, it is the last page."""

    async def look(view: ClusterView) -> tuple[list[job_pb2.LogLine], int]:
        job = await find_job(view, request.query_params.get("id", ""))
        newest = job.log_sequence
        after = query.whole_number(request, "after", max(0, newest - LOG_PAGE_LINES))
        await view.durable()
        return await view.read(StoreReader.log, job.number, after), newest

    lines, newest = context.on_loop(look(context.view()))
    return json_response({"lines": [plain(line) for line in lines], "newest_sequence": newest})


def _matching(specs: Sequence[tuple[str, JobSpec]], words: Sequence[str]) -> list[str]:
    """Returns the ids of the jobs that have every word in their id, name or task."""
    texts = ((job_id, f"{job_id} {spec.name} {spec.task}".casefold()) for job_id, spec in specs)
    return [job_id for job_id, text in texts if all(word in text for word in words)]


async def _counts(view: ClusterView, tabs: _Tabs, all_sweeps: Sequence[Entry]) -> dict[str, int]:
    """Counts each tab's entries, and "all". Only the queue lists a sweep's trials singly."""
    trials = Counter(await view.read(StoreReader.trial_job_counts))
    jobs = Counter(view.cluster.job_counts)
    entries = jobs - trials + Counter(sweep.state for sweep in all_sweeps)
    return {"all": entries.total()} | {
        name: sum((jobs if name == "queued" else entries)[state] for state in states)
        for name, states in tabs.items()
    }


async def _trial_with_id(view: ClusterView, text: str, states: Sequence[JobState]) -> list[str]:
    found = await view.find_jobs([text]) if JOB_ID.fullmatch(text) else []
    return [job.id for job in found if not states or job.state in states]


async def _sweep_messages(view: ClusterView, sweep_ids: list[str]) -> list[Sweep]:
    page = []
    for sweep in await view.find_sweeps(sweep_ids):
        page.append(sweep_message(sweep, with_trials=False))
        await asyncio.sleep(0)  # Ranking a thousand trials takes long enough to hold up calls.
    await view.durable()
    return page


async def _queue(view: ClusterView) -> list[tuple[str, JobSpec]]:
    line = Line(view.cluster.fair_order(time.time()))
    return [(job.id, job.spec) for job in sorted(view.cluster.queue, key=line.position)]


async def _messages(view: ClusterView, job_ids: list[str]) -> list[job_pb2.Job]:
    found, now = await view.find_jobs(job_ids), time.time()
    page = [messages.job_message(view.cluster, job, now) for job in found]
    await view.durable()
    return page


def _variant(message: job_pb2.Job) -> Variant:
    parent = message.forked_from
    origin = (parent.id, parent.step) if parent.id else None
    return Variant(spec_keys(message.spec), message.bundle_digest, origin)


def _standing(message: job_pb2.Job, context: PageContext) -> dict[str, Any]:
    """Names the job's main metric, and calls it interrupted if its run ended before it did."""
    main = main_metric(set_fields(message.spec), message.metrics)
    is_interrupted = not context.is_live and not message.HasField("end_time")
    state = {"state": "interrupted", "steps_per_second": 0} if is_interrupted else {}
    return {"main_metric": main._asdict(), **state}


def _last_heard(job: Job) -> float:
    """Returns the time at which the clock of an interrupted job stands still."""
    if job.state == job_pb2.JOB_STATE_RUNNING:
        return job.attempt.start_time + job.attempt.accounted_seconds
    return job.end_time or job.queued_time


def _exception(detail: str) -> dict[str, str]:
    exception = without_frames(detail)
    return {"exception": exception} if exception != detail.strip() else {}


def _row(message: job_pb2.Job, context: PageContext) -> dict[str, Any]:
    standing, spec = _standing(message, context), message.spec
    steps = spec.steps or message.setup.steps
    metrics, shown = message.metrics, (metric_names.LOSS, standing["main_metric"]["name"])
    summary = standing | {
        "spec": {"name": spec.name, "steps": steps, "epochs": spec.epochs},
        "metrics": {name: number(metrics[name]) for name in shown if name in metrics},
        "attempts": [plain(attempt) for attempt in message.attempts[-1:]],
    }
    for field in _LEFT_OUT_OF_LISTS:
        message.ClearField(field)
    return plain(message) | summary
