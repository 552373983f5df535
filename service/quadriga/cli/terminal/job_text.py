"""Formats a job's status, attempts and events as text."""

import dataclasses
import json
import textwrap
import time
from collections.abc import Iterator, Mapping

from quadriga.cli.terminal.output import table
from quadriga.client import Attempt, Event, JobStatus, LogLine, LostSteps
from quadriga.wire import metric_names as names
from quadriga.wire.errors import without_frames

_TRAINING_METRICS = (names.LOSS, names.PERPLEXITY, names.REWARD, names.GRAD_NORM)
_RECENT = 10


def describe(job: JobStatus) -> str:
    """Returns the full report that `status` prints."""
    sections = [
        _headline(job),
        table([*_timing_rows(job), *_result_rows(job), *_setup_rows(job)], "  "),
    ]
    if job.attempts:
        sections += ["Attempts", table(map(_attempt_row, job.attempts[-_RECENT:]), "  ")]
    if job.events:
        sections += ["Events", *(f"  {event_line(event)}" for event in job.events[-_RECENT:])]
    return "\n".join(filter(None, [*sections, *_error(job)]))


def summarize(job: JobStatus) -> str:
    """Returns the short report that a command prints once the job has ended."""
    return "\n".join(filter(None, [_headline(job), table(_result_rows(job), "  "), *_error(job)]))


def progress_line(job: JobStatus) -> str:
    return "  ".join(filter(None, [steps_text(job), training_text(job), speed_text(job)]))


def steps_text(job: JobStatus) -> str:
    return f"step {fraction_text(job)}"


def fraction_text(job: JobStatus) -> str:
    return f"{job.step}/{job.steps or '?'}"


def training_text(job: JobStatus) -> str:
    shown = {name: job.metrics[name] for name in _TRAINING_METRICS if name in job.metrics}
    return _metrics_text(shown)


def speed_text(job: JobStatus) -> str:
    if not job.steps_per_second or not job.steps:
        return ""
    if job.tokens_per_second:
        rate = f"{number(job.tokens_per_second)} tokens/s"
    else:
        rate = f"{number(job.steps_per_second * job.batch_size)} examples/s"
    return f"{rate}  {duration((job.steps - job.step) / job.steps_per_second)} left"


def change_lines(before: JobStatus | None, after: JobStatus) -> Iterator[str]:
    """Yields a line for each notable change, or without `before` for the current state."""
    known = before.attempts if before else after.attempts[:-1]
    ended = {attempt.number for attempt in known if attempt.outcome}
    started = {attempt.number for attempt in known}
    for attempt in after.attempts:
        if attempt.number not in started and (before or not attempt.outcome):
            verb = "replays the parent" if attempt.is_replay else "runs"
            yield f"Attempt {attempt.number} {verb} on {_devices_text(attempt)}."
        is_retried = attempt is not after.attempts[-1] or not after.has_ended
        if before and attempt.outcome and attempt.number not in ended and is_retried:
            yield f"Attempt {attempt.number} ended: {_outcome_text(attempt)}"
    if after.wait_reason and not (before and _wait_gist(before) == _wait_gist(after)):
        yield f"Queued: {_waiting_text(after)}"
    if before:
        yield from (event_line(event) for event in after.events if event not in before.events)
        for initial in (True, False):
            was, now = (_evaluation_text(job, initial=initial) for job in (before, after))
            if now and now != was and not after.has_ended:
                yield now


def as_killed(job: JobStatus) -> JobStatus:
    """Adds the lost steps of a job whose trainers were killed before its coordinator knew."""
    saved = job.checkpoint_step or 0
    if job.has_ended or job.step <= saved:
        return job
    lost = LostSteps(saved + 1, job.step, "Its run was stopped without saving.")
    return dataclasses.replace(job, lost_steps=lost)


def event_line(event: Event) -> str:
    return f"step {event.step}, {_words(event.kind)}: {event.message}"


def log_text(line: LogLine) -> str:
    return f"[rank {line.rank}] {line.text}" if line.rank else line.text


def number(value: float) -> str:
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def local_time(unix_seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_seconds)) if unix_seconds else ""


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def _headline(job: JobStatus) -> str:
    unsaved = ""
    if job.lost_steps:
        saved = job.lost_steps.first - 1
        unsaved = f", saved up to step {saved}" if saved else ", with nothing saved"
    return f"Job {job.id} ({job.name}): {job.state} at {steps_text(job)}{unsaved}"


def lost_text(job: JobStatus) -> str:
    if not (lost := job.lost_steps):
        return ""
    steps = f"steps {lost.first} to {lost.last}" if lost.first < lost.last else f"step {lost.last}"
    return f"{steps}, which no checkpoint holds. {' '.join(lost.reason.splitlines())}"


def _skipped_text(job: JobStatus) -> str:
    if not job.skipped_steps:
        return ""
    spikes = " or spikes" if job.spec.get("bad_steps", {}).get("skip_spikes") else ""
    return f"{job.skipped_steps:,} of {count(job.step, 'step')}, as non-finite{spikes}"


def _timing_rows(job: JobStatus) -> Iterator[tuple[str, str]]:
    yield "submitted", local_time(job.create_time) + (f" by {job.user}" if job.user else "")
    if job.end_time:
        yield "ended", local_time(job.end_time)
    if job.wait_reason:
        yield "waiting", _waiting_text(job)
    if job.steps_per_second:
        yield "speed", f"{number(job.steps_per_second)} steps/s  {speed_text(job)}"
    if job.goodput is not None:
        yield "goodput", f"{job.goodput:.0%} of {duration(sum(job.seconds_spent.values()))}"


def _result_rows(job: JobStatus) -> Iterator[tuple[str, str]]:
    aux = {n: v for n, v in job.metrics.items() if names.is_aux(n) and n not in _TRAINING_METRICS}
    rows = {
        "training": f"{training_text(job)}  {_metrics_text(aux)}".strip(),
        "at the start": _evaluation_text(job, initial=True),
        "evaluation": _evaluation_text(job),
        "stopped early": job.stopped_early or _stopped_by_sweep(job),
        "skipped": _skipped_text(job),
        "lost": lost_text(job),
        "checkpoint": job.checkpoint,
        "best": job.best_checkpoint,
    }
    return ((label, text) for label, text in rows.items() if text)


def _stopped_by_sweep(job: JobStatus) -> str | None:
    return job.trial.reason if job.trial and job.trial.state == "STOPPED" else None


def _setup_rows(job: JobStatus) -> Iterator[tuple[str, str]]:
    if trial := job.trial:
        values = " ".join(f"{key}={json.dumps(value)}" for key, value in trial.parameters.items())
        yield "trial", f"{trial.number} of sweep {trial.sweep_id}, with {values}"
    if job.forked_from:
        yield "forked from", f"job {job.forked_from.id} at step {job.forked_from.step}"
    if job.init_from:
        yield "init_from", job.init_from
    if job.trained_parameters:
        yield "parameters", f"{job.trained_parameters:,} trained"
    microbatches = f" in microbatches of {job.microbatch_size:,}" if job.microbatch_size else ""
    yield "batch", count(job.batch_size, "example") + microbatches
    default = "JAX's default: float32, with TF32 products on a GPU and bfloat16 ones on a TPU"
    yield "precision", job.spec.get("precision") or default
    if (scale := job.metrics.get(names.GRAD_NOISE_SCALE, 0)) > 0:
        meaning = "the batch size beyond which more devices stop paying"
        yield "noise scale", f"about {number(scale)} examples: {meaning}"


def _error(job: JobStatus) -> list[str]:
    return ["Error", textwrap.indent(job.error.rstrip(), "  ")] if job.error else []


def _attempt_row(attempt: Attempt) -> tuple[int, str, str, str]:
    steps = f"steps {attempt.restored_step} to {max(attempt.last_step, attempt.restored_step)}"
    steps += ", replayed" if attempt.is_replay and attempt.last_step > attempt.restored_step else ""
    return attempt.number, _devices_text(attempt), steps, _outcome_text(attempt)


def _devices_text(attempt: Attempt) -> str:
    workers = list(attempt.workers)
    hosts = ", ".join(workers) if len(workers) <= 3 else count(len(workers), "worker")
    return f"{count(attempt.devices, 'device')} of {hosts}"


def _outcome_text(attempt: Attempt) -> str:
    has_stepped = attempt.last_step > attempt.restored_step
    if attempt.is_replay and attempt.outcome == "SUCCEEDED" and not has_stepped:
        return "checked the fork, whose step has to be replayed"
    outcome = _words(attempt.outcome or "RUNNING")
    if attempt.cause_worker_id and len(attempt.workers) > 1:
        outcome += f" on {attempt.cause_worker_id}"
    first_line = without_frames(attempt.detail or "").partition("\n")[0]
    return f"{outcome}. {first_line}" if first_line else outcome


def _waiting_text(job: JobStatus) -> str:
    place = f" Place {job.queue_position} in line." if job.queue_position else ""
    return f"{job.wait_reason}{place}"


def _wait_gist(job: JobStatus) -> tuple[str, int | None]:
    """Leaves out the users' device-seconds, which change all the time."""
    return (job.wait_reason or "").partition(": of late,")[0], job.queue_position


def _evaluation_text(job: JobStatus, *, initial: bool = False) -> str:
    """The newest evaluation, or the one before the first step."""
    evaluated = (name for name in job.metrics if name.startswith(f"{names.EVAL}/"))
    shown = (name for name in evaluated if name.startswith(f"{names.EVAL_INITIAL}/") == initial)
    return _metrics_text({name: job.metrics[name] for name in shown})


def _metrics_text(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in metrics.items())


def _words(constant: str) -> str:
    return constant.lower().replace("_", " ")
