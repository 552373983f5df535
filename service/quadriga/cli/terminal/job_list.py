"""Formats the table that `list` prints."""

import textwrap
import time
from collections.abc import Sequence

from quadriga.cli.terminal import job_text
from quadriga.cli.terminal.output import table
from quadriga.client import JobStatus
from quadriga.wire.jobs.labels import Variant, labels, main_metric
from quadriga.wire.terminal_text import escape_controls

_INDENT = "    "


def job_table(newest_first: Sequence[JobStatus], width: int, now: float) -> str:
    """Puts what tells like-named jobs apart after their names, or below if `width` lacks room."""
    heading = ["ID", "STATE", "STEP", "METRIC", "SUBMITTED", "USER", "NAME"]
    rows = [heading, *(_row(job, now) for job in newest_first)]
    if not any(job.user for job in newest_first):
        rows = [[*figures, name] for *figures, _user, name in rows]
    # Oldest first, so that a new job does not renumber the values of `env`.
    variants = [_variant(job) for job in reversed(newest_first)]
    texts = (" ".join(label) for label in reversed(labels(variants)))
    notes = [escape_controls(text).replace("\n", "\\n") for text in texts]
    titles = ["SETTINGS" if any(notes) else "", *notes]
    beside = table([*row, title] for row, title in zip(rows, titles, strict=True))
    if _fits(beside, width):
        return beside
    if not _fits(table(rows), width):  # The names go below too.
        notes = [f"{row[-1]}  {note}" for row, note in zip(rows[1:], notes, strict=True)]
        rows = [row[:-1] for row in rows]
    lines = []
    for line, note in zip(table(rows).split("\n"), ["", *notes], strict=True):
        wrapped = textwrap.wrap(note, max(width - len(_INDENT), 20), break_on_hyphens=False)
        lines += [line, *(_INDENT + part for part in wrapped)]
    return "\n".join(lines)


def _fits(text: str, width: int) -> bool:
    return max(map(len, text.split("\n"))) <= width


def _variant(job: JobStatus) -> Variant:
    parent = job.forked_from
    return Variant(job.spec, job.bundle_digest or "", (parent.id, parent.step) if parent else None)


def _row(job: JobStatus, now: float) -> list[str]:
    name = main_metric(job.spec, job.metrics).name
    metric = f"{name} {job_text.number(job.metrics[name])}" if name in job.metrics else "-"
    submitted = short_time(job.create_time or now, now)
    return [
        job.id,
        job.state,
        job_text.fraction_text(job),
        metric,
        submitted,
        job.user or "-",
        job.name,
    ]


def short_time(unix_seconds: float, now: float) -> str:
    """Gives the time for today, the day for this year, and else the date."""
    then, today = time.localtime(unix_seconds), time.localtime(now)
    if then.tm_year != today.tm_year:
        return time.strftime("%Y-%m-%d", then)
    return time.strftime("%H:%M" if then.tm_yday == today.tm_yday else "%b %d", then)
