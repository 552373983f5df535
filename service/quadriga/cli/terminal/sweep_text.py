"""Formats a sweep's ranking, its best trial and its failures as text."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quadriga.cli.terminal.job_list import short_time
from quadriga.cli.terminal.job_text import count, number
from quadriga.cli.terminal.output import table
from quadriga.client import SweepStatus, SweepSummary, Trial
from quadriga.wire.errors import listed
from quadriga.wire.jobs.labels import short_keys

_STATES = ("completed", "stopped", "diverged", "failed", "cancelled", "running", "queued")
_UNDER_WAY = ("RUNNING", "QUEUED")
_SUMMARY_ROWS = 20
_MOST_CAUSES = 5
_VALUE_CHARACTERS = 24


def describe(sweep: SweepStatus, rows: int | None = None) -> str:
    """Returns the full report that `status` prints."""
    trials = [job.trial for job in sweep.trials if job.trial]
    sections = [headline(sweep), ranking(sweep.metric, trials, rows)]
    if not any(trial.state == "RUNNING" for trial in trials):
        reasons = (job.wait_reason for job in sweep.trials if job.wait_reason)
        sections += [f"Waiting: {reason}" for reason in [next(reasons, None)] if reason]
    sections += [*_failures(trials), *_best(sweep), *_error(sweep)]
    return "\n".join(filter(None, sections))


def summarize(sweep: SweepStatus) -> str:
    """Returns the shorter report that a command prints once the sweep has ended."""
    return describe(sweep, _SUMMARY_ROWS)


def headline(sweep: SweepStatus | SweepSummary) -> str:
    return f"Sweep {sweep.id} ({sweep.name}): {sweep.state}, {progress_text(sweep)}"


def progress_text(sweep: SweepStatus | SweepSummary) -> str:
    counts = ", ".join(f"{sweep.counts[s]:,} {s}" for s in _STATES if sweep.counts.get(s))
    return count(sweep.total_trials, "trial") + (f": {counts}" if counts else "")


def ended_count(sweep: SweepSummary) -> int:
    return sum(amount for state, amount in sweep.counts.items() if state.upper() not in _UNDER_WAY)


def ranking(metric: str, ranked: Sequence[Trial], rows: int | None = None) -> str:
    """Where `rows` are too few for all, half of them may go to running trials further down."""
    if not ranked:
        return ""
    places = list(range(len(ranked)))
    if rows is not None and len(ranked) > rows:
        running = [place for place in places if ranked[place].state == "RUNNING"][: rows // 2]
        places = sorted([*running, *(place for place in places if place not in running)][:rows])
    keys = short_keys(ranked[0].parameters)

    def row(rank: int, trial: Trial) -> tuple[object, ...]:
        standing = trial.state.lower(), _fraction(trial), _value(trial)
        values = (_cell(trial.parameters.get(key)) for key in keys)
        return rank, trial.number, trial.job_id, *standing, *values

    body = (row(place + 1, ranked[place]) for place in places)
    heading = ("RANK", "TRIAL", "JOB", "STATE", "STEP", metric, *keys.values())
    more = f"\n  and {len(ranked) - len(places):,} more" if len(places) < len(ranked) else ""
    return table([heading, *body], "  ") + more


def change_lines(
    before: SweepSummary | None, after: SweepSummary, *, only_failures: bool = False
) -> Iterator[str]:
    """Yields a line for each trial that has started or ended."""
    known = {trial.number: trial.state for trial in before.trials} if before else {}
    for trial in sorted(after.trials, key=lambda trial: trial.number):
        is_old = known.get(trial.number) == trial.state if before else trial.state != "RUNNING"
        if is_old or trial.state == "QUEUED" or (only_failures and not _has_failed(trial)):
            continue
        title = f"Trial {trial.number} (job {trial.job_id})"
        if trial.state == "RUNNING":
            yield f"{title} runs with {_settings(trial.parameters)}"
        elif _has_failed(trial):
            settings = _settings(trial.parameters)
            yield f"{title} {trial.state.lower()}, with {settings}: {trial.reason}"
        else:
            value = "" if trial.value is None else f": {after.metric} {_value(trial)}"
            yield f"{title} {trial.state.lower()} at step {_fraction(trial)}{value}"


def progress_line(sweep: SweepSummary) -> str:
    running = sorted((t for t in sweep.trials if t.state == "RUNNING"), key=lambda t: t.number)
    steps = listed([f"trial {trial.number} at {_fraction(trial)}" for trial in running], most=4)
    leader = sweep.best
    best = f"best {sweep.metric} {_value(leader)} (trial {leader.number})" if leader else ""
    ended = f"{ended_count(sweep)}/{sweep.total_trials} trials ended"
    return "  ".join(filter(None, [ended, best, steps]))


def sweep_table(newest_first: Sequence[SweepSummary], now: float) -> str:
    """Returns the sweeps' part of what `list` prints."""
    rows = [["SWEEP", "STATE", "TRIALS", "BEST", "SUBMITTED", "USER", "NAME"]]
    for sweep in newest_first:
        ended = f"{ended_count(sweep)}/{sweep.total_trials}"
        best = f"{sweep.metric} {_value(sweep.best)}" if sweep.best else "-"
        submitted = short_time(sweep.create_time or now, now)
        rows.append([sweep.id, sweep.state, ended, best, submitted, sweep.user or "-", sweep.name])
    if not any(sweep.user for sweep in newest_first):
        rows = [[*figures, name] for *figures, _user, name in rows]
    return table(rows)


def check_text(report: Mapping[str, Any]) -> str:
    end = "lowest" if report["mode"] == "min" else "highest"
    stops = "Trials that fall behind stop early."
    if not report["stops_early"]:
        stops = "No trial stops early, which takes sweep.stop_early and eval_every."
    return (
        f"Sweep: {count(report['trials'], 'trial')} by {report['method']}, for the {end} "
        f"{report['metric']}. {stops}\nThe trial above has {_settings(report['checked'])}."
    )


def exact(value: object) -> str:
    """Writes a parameter in full, as `--set` reads it back."""
    is_word = isinstance(value, str) and value.isascii() and value.isalpha()
    if is_word and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _best(sweep: SweepStatus) -> Iterator[str]:
    if not (job := sweep.best) or not (trial := job.trial):
        return
    title = "Best" if sweep.state == "SUCCEEDED" else "Best so far"
    yield f"{title}: trial {trial.number}, job {job.id}, with {sweep.metric} {_value(trial)}"
    rows = [(key, exact(value)) for key, value in trial.parameters.items()]
    saved = {"checkpoint": job.checkpoint, "best checkpoint": job.best_checkpoint}
    yield table([*rows, *((label, path) for label, path in saved.items() if path)], "  ")
    if job.step > trial.step:
        yield f"  It was ranked at step {trial.step}, and has since gone on to {job.step}."


def _failures(trials: Sequence[Trial]) -> Iterator[str]:
    alike: defaultdict[tuple[str, str | None], list[str]] = defaultdict(list)
    for trial in sorted(filter(_has_failed, trials), key=lambda trial: trial.number):
        alike[trial.state.lower(), trial.reason].append(str(trial.number))
    for (state, reason), numbers in list(alike.items())[:_MOST_CAUSES]:
        yield f"Trial{'s' * (len(numbers) > 1)} {listed(numbers)} {state}: {reason}"
    if len(alike) > _MOST_CAUSES:
        yield "Other trials had other causes, which `quadriga status JOB` shows."


def _error(sweep: SweepStatus) -> list[str]:
    return ["Error", textwrap.indent(sweep.error.rstrip(), "  ")] if sweep.error else []


def _has_failed(trial: Trial) -> bool:
    return trial.state in ("FAILED", "DIVERGED")


def _fraction(trial: Trial) -> str:
    return f"{trial.step}/{trial.steps or '?'}"


def _value(trial: Trial) -> str:
    return "-" if trial.value is None else number(trial.value)


def _settings(parameters: Mapping[str, Any]) -> str:
    keys = short_keys(parameters)
    return " ".join(f"{short}={_cell(parameters[key])}" for key, short in keys.items())


def _cell(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else exact(value)
    half = _VALUE_CHARACTERS // 2
    return text if len(text) <= _VALUE_CHARACTERS + 3 else f"{text[:half]}...{text[-half:]}"
