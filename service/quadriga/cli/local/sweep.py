"""Starts or continues a sweep on a local coordinator and workers."""

import dataclasses
from pathlib import Path

from quadriga.cli.local.run import LocalRun
from quadriga.cli.local.sweep_choice import choose_sweep
from quadriga.cli.local.sweep_resources import cannot_accumulate, fit_sweep, new_request_id
from quadriga.cli.terminal import sweep_text
from quadriga.cli.terminal.job_text import count
from quadriga.cli.terminal.output import note
from quadriga.client import Sweep, SweepStatus
from quadriga.client.submission import Submission, named_paths
from quadriga.wire.errors import InputError, listed
from quadriga.wire.jobs.spec import JobSpec, most_devices, parse_spec


def run_sweep(
    local: LocalRun,
    job_file: Path,
    submission: Submission,
    history: Path | None,
    *,
    start_over: bool,
) -> SweepStatus:
    """Only a trial can tell that its loss cannot accumulate, and the sweep then starts again."""
    sweep = _start(local, job_file, submission, start_over=start_over)
    ended = local.run_sweep_to_end(sweep, history, cancel_if=cannot_accumulate)
    if local.is_interrupted or not cannot_accumulate(sweep.summary()):
        return ended
    note("The loss calls a collective, so each trial needs the devices of the job alone.")
    fitted = fit_sweep(submission.spec, local.devices, accumulates=False)
    return local.run_sweep_to_end(_submit(local, submission, fitted), history)


def _start(local: LocalRun, job_file: Path, submission: Submission, *, start_over: bool) -> Sweep:
    """Continues the earlier sweep with these settings and files, or else submits a new one."""
    client, spec = local.client, submission.spec
    choice = choose_sweep(
        submission,
        named_paths(spec, job_file.parent),
        client.iter_sweeps(),
        lambda id: client.sweep(id).status().trials,
        client.bundle,
    )
    if start_over:
        choice = dataclasses.replace(choice, differences=["--start-over is given"])
    try:
        fitted = fit_sweep(spec, local.devices)
    except InputError as error:
        raise InputError(f"{job_file}: {error}") from None
    if choice.continued:
        sweep = continue_sweep(local, choice.continued.id)
        if choice.unread_files:
            note(
                "It keeps the files that it began with. No trial has read these, which have "
                f"changed since: {listed(choice.unread_files)}. To use them, add --start-over."
            )
        return sweep
    local.prepare_for_job(None)
    if left := choice.sweep:
        note(
            f"Leaving sweep {left.id} ({left.name}) after {sweep_text.ended_count(left)} of its "
            f"trials, since {listed(choice.differences, separator='; ')}.\n"
            f"To continue that one as it was: {local.home.command('resume', left.id)}"
        )
    return _submit(local, submission, fitted)


def _submit(local: LocalRun, submission: Submission, fitted: JobSpec) -> Sweep:
    spec, request_id = submission.spec, new_request_id(submission.spec, fitted)
    sweep = local.client.send_sweep(dataclasses.replace(submission, spec=fitted), request_id)
    note(f"Submitted sweep {sweep.id} ({spec.name}): {_plan_text(spec, fitted)}")
    return sweep


def continue_sweep(local: LocalRun, id: str) -> Sweep:
    """Resumes the sweep, unless it has succeeded. The workers must have started."""
    sweep = local.client.sweep(id)
    earlier = sweep.summary()
    fit_sweep(parse_spec(earlier.spec), local.devices)  # Refuses trials that could never run here.
    local.prepare_for_job(earlier)
    local.wait_until(lambda: sweep.summary().has_ended)
    if sweep.summary().state != "SUCCEEDED":
        resumed = sweep.resume()
        note(f"Continuing sweep {id} ({resumed.name}), of {sweep_text.progress_text(resumed)}.")
    return sweep


def _plan_text(asked: JobSpec, fitted: JobSpec) -> str:
    assert asked.sweep and fitted.sweep
    text = f"{count(fitted.sweep.total, 'trial')} by {fitted.sweep.method}"
    if not any(key.startswith(("resources", "parallelism")) for key in fitted.sweep.parameters):
        text += f", on {count(most_devices(fitted), 'device')} each"
    if fitted.microbatch_size != asked.microbatch_size:
        text += f", in microbatches of {fitted.microbatch_size:,} as the job alone has here"
    if fitted.sweep.max_running != asked.sweep.max_running:
        text += f", {fitted.sweep.max_running} at a time (see sweep.max_running)"
    return f"{text}."
