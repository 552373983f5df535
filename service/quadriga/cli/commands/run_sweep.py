"""What `run` and `resume` do with a sweep."""

import os
from collections.abc import Sequence
from pathlib import Path

from quadriga.cli.local.home import Home
from quadriga.cli.local.resources import check_offered
from quadriga.cli.local.run import LocalRun
from quadriga.cli.local.service import LocalDevices
from quadriga.cli.local.sweep_resources import microbatch_size_alone
from quadriga.cli.terminal import sweep_text
from quadriga.cli.terminal.consent import ask_to_run_here
from quadriga.cli.terminal.continuing import as_options, command
from quadriga.cli.terminal.output import exit_unless_succeeded, note, show_result
from quadriga.cli.terminal.watch_sweep import note_how_to_go_on
from quadriga.client import Sweep, SweepStatus
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, parse_spec
from quadriga.wire.jobs.trial_specs import trial_spec


def check_unchanged(id: str, *changes: object) -> None:
    if any(changes):
        raise InputError(
            f"{id} is a sweep, which continues as it was. To change one trial, resume that job: "
            f"`quadriga status {id}` lists them."
        )


def resume_here(
    local: LocalRun, sweep: Sweep, workers: int | None, cpu_devices: int | None, *, trust: bool
) -> Sweep:
    from quadriga.cli.local.sweep import continue_sweep  # Late, since it loads YAML and tar.

    earlier = sweep.summary()
    if earlier.state == "SUCCEEDED":
        raise InputError(
            f"Sweep {sweep.id} has run all its trials. To go on with one, resume that job: "
            f"`{local.home.command('status', sweep.id)}` lists them."
        )
    if not trust and not local.client.is_own(earlier):
        ask_to_run_here(earlier)
    spec = parse_spec(earlier.spec)
    check_offered(spec, os.environ)
    local.start_workers(workers, cpu_devices, spec)
    local.wait_for_workers()
    return continue_sweep(local, sweep.id)


def command_for_best(
    sweep: SweepStatus, spec: JobSpec, devices: LocalDevices, job_file: Path, options: Sequence[str]
) -> str | None:
    """Returns the command that gives the best trial's result as a job of its own."""
    if not sweep.best:
        return None
    values = dict(sweep.best.parameters or {})
    size = sweep.best.microbatch_size
    if size and size != microbatch_size_alone(trial_spec(spec, values), devices):
        values["microbatch_size"] = size
    settings = [f"{key}={sweep_text.exact(value)}" for key, value in values.items()]
    return command("run", job_file, *options, *as_options({"--set": settings}))


def finish_sweep(
    sweep: SweepStatus,
    home: Home,
    as_json: bool,
    run_best: str | None = None,
    *,
    is_repeatable: bool = True,
) -> None:
    """Prints how the sweep ended and exits. See `run.finish` for `is_repeatable`."""
    show_result(sweep, as_json, sweep_text.summarize)
    if as_json and sweep.error:
        note(f"The sweep failed: {sweep.error}")
    note(f"To open its web page again: {home.command('ui')}")
    is_over = sweep.state in ("SUCCEEDED", "FAILED")
    if is_over:
        note_how_to_go_on(sweep, ["--home", str(home.path)])
        if run_best:
            note(f"To run the best one by itself: {run_best}")
        note(f"To look at it again: {home.command('status', sweep.id)}")
    else:
        again = ", run the same command again, or" if is_repeatable else ""
        note(f"To continue{again}: {home.command('resume', sweep.id)}")
    exit_unless_succeeded(sweep)
