"""The command that continues a job or a sweep, in a cluster's queue or on this machine."""

import dataclasses
import os
from typing import Annotated, Any

import typer

from quadriga.cli.commands.run import (
    CpuDevices,
    HistoryFile,
    WorkerCount,
    continued_after_requeue,
    finish,
)
from quadriga.cli.commands.run_sweep import check_unchanged, finish_sweep, resume_here
from quadriga.cli.connection import ClusterOrHome
from quadriga.cli.local.history_file import check_writable
from quadriga.cli.local.resources import as_first_asked, check_offered, fit
from quadriga.cli.options import AsJson, JobOrSweepId
from quadriga.cli.slurm.entry import open_run
from quadriga.cli.terminal.consent import Trust, ask_to_run_here
from quadriga.cli.terminal.continuing import as_options, note_how_to_fork
from quadriga.cli.terminal.output import note, show_result
from quadriga.client import JobStatus, Sweep, SweepStatus
from quadriga.wire.errors import InputError, stopped_early_advice
from quadriga.wire.jobs.spec import JobSpec, parse_spec, spec_to_dict


def resume(
    target: ClusterOrHome,
    id: JobOrSweepId,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**31 - 1, help="A new total of steps.")
    ] = None,
    epochs: Annotated[
        float | None, typer.Option(metavar="N", help="A new total of epochs, in place of steps.")
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=2**31 - 1, help="Continue on this many devices."),
    ] = None,
    allow_changed_data: Annotated[
        bool, typer.Option("--allow-changed-data", help="Even if the training data has changed.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change parallelism, precision, microbatch_size or deterministic. Repeatable.",
        ),
    ] = None,
    workers: WorkerCount = None,
    cpu_devices: CpuDevices = None,
    history: HistoryFile = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Continue a job or a sweep from its checkpoints. With --home, train it here as `run` does."""
    overrides = overrides or []
    changes: dict[str, Any] = {"allow_changed_data": allow_changed_data, "overrides": overrides}
    changes["epochs"] = epochs
    given = (steps, epochs, devices, allow_changed_data, overrides)
    if home := target.open_home():
        if continued_after_requeue(home, workers, cpu_devices, history, as_json):
            return
        with home.lock() as lock:
            if not isinstance(lock, str):
                check_writable(history)
                with open_run(home, lock) as local:
                    # The workers offer the job's secrets, so they start only once it is known.
                    local.connect()
                    if isinstance(found := local.client.find(id), Sweep):
                        check_unchanged(found.id, *given)
                        resume_here(local, found, workers, cpu_devices, trust=trust)
                        finish_sweep(local.run_sweep_to_end(found, history), home, as_json)
                        return
                    earlier = found.status()
                    if not trust and not local.client.is_own(earlier):
                        ask_to_run_here(earlier)
                    spec = _spec_to_resume(earlier, steps, epochs, devices, overrides)
                    local.start_workers(workers, cpu_devices, spec)
                    local.wait_for_workers()
                    resources = fit(spec, local.devices)
                    local.prepare_for_job(earlier)
                    job = local.resume(earlier.id, resources, steps, **changes)
                    status = local.run_to_end(job, history)
                options = {"--home": home.path, "--workers": workers, "--cpu-devices": cpu_devices}
                finish(status, home, as_json, lambda: note_how_to_fork(status, as_options(options)))
                return
    if workers or cpu_devices or history:
        raise InputError("--workers, --cpu-devices and --history need a --home with no live run.")
    with target.connect() as client:
        queued: JobStatus | SweepStatus
        if isinstance(found := client.find(id), Sweep):
            check_unchanged(found.id, *given)
            queued = found.resume()
        else:
            queued = found.resume(steps, resources={"devices": devices}, **changes)
    if home:
        note("A run is live in that home. The job joins its queue, and stops when that run ends.")
    show_result(queued, as_json, lambda job: job.id)


def _spec_to_resume(
    job: JobStatus,
    steps: int | None,
    epochs: float | None,
    devices: int | None,
    overrides: list[str],
) -> JobSpec:
    from quadriga.wire.jobs.job_file import step_settings  # Late, since it loads YAML.

    if job.stopped_early:
        raise InputError(stopped_early_advice(job.id))
    if job.state == "SUCCEEDED" and epochs is None and (steps or 0) <= (job.steps or 0):
        option = "--epochs" if "epochs" in job.spec and not steps else "--steps"
        raise InputError(f"Job {job.id} has done its {job.steps} steps. Give more with {option}.")
    spec = as_first_asked(job, parse_spec(job.spec))
    spec = dataclasses.replace(spec, **vars(step_settings(spec_to_dict(spec), overrides)))
    if devices:
        resources = dataclasses.replace(
            spec.resources, devices=devices, min_devices=None, max_devices=None
        )
        spec = dataclasses.replace(spec, resources=resources)
    check_offered(spec, os.environ)
    return spec
