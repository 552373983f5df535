"""The command that branches a new job off another."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quadriga.cli.commands.run import (
    Checkpoints,
    CpuDevices,
    HistoryFile,
    WorkerCount,
    continued_after_requeue,
    finish,
)
from quadriga.cli.connection import ClusterOrHome
from quadriga.cli.local.fork import forked_line, start_fork, with_parents_secrets
from quadriga.cli.local.history_file import check_writable
from quadriga.cli.local.resources import check_offered, without_fitted_devices
from quadriga.cli.local.run import LocalRun
from quadriga.cli.options import AsJson, JobId, Overrides
from quadriga.cli.slurm.entry import open_run
from quadriga.cli.terminal.consent import Trust, ask_to_run_here
from quadriga.cli.terminal.continuing import as_options, note_how_to_fork
from quadriga.cli.terminal.output import note, show_result
from quadriga.cli.terminal.watch import note_page
from quadriga.client import Job, JobStatus
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import MAX_COUNT, parse_spec

if TYPE_CHECKING:
    from quadriga.client.submission import Submission


def fork(
    target: ClusterOrHome,
    id: JobId,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=MAX_COUNT,
            help="Branch after this step, saved or not. Default: the newest sound one.",
        ),
    ] = None,
    job_file: Annotated[
        Path | None,
        typer.Option("--job", metavar="FILE", help="Take this job file's settings and folder."),
    ] = None,
    overrides: Overrides = None,
    request_id: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Forking again under this id gives the same job."),
    ] = None,
    workers: WorkerCount = None,
    cpu_devices: CpuDevices = None,
    history: HistoryFile = None,
    checkpoints: Checkpoints = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Start a new job from another's whole state and history. With --home, train it here."""
    from quadriga.client.forking import prepare_fork  # Late, since it loads YAML and tar.

    home = target.open_home()
    outputs = [*(home.contents if home else ()), *(Path(p) for p in (history, checkpoints) if p)]

    def prepare(parent: JobStatus) -> "Submission":
        return prepare_fork(parent, job_file, None, overrides or (), outputs)

    if home and continued_after_requeue(
        home, workers, cpu_devices, history, as_json, checkpoints=checkpoints
    ):
        return
    with home.lock() if home else contextlib.nullcontext() as lock:
        if home and lock is not None and not isinstance(lock, str):
            if request_id:
                raise InputError("--request-id is for a cluster. Leave it out with --home.")
            check_writable(history)
            with open_run(home, lock, checkpoints=checkpoints) as local:
                job = _start_here(local, id, prepare, step, workers, cpu_devices, trust=trust)
                status = local.run_to_end(job, history)
            options = as_options({"--job": job_file, "--set": overrides if job_file else None})
            options += as_options({"--home": home.path, "--workers": workers})
            options += as_options({"--cpu-devices": cpu_devices, "--checkpoints": checkpoints})
            on_failure = functools.partial(note_how_to_fork, status, options)
            finish(status, home, as_json, on_failure, is_repeatable=False)
            return
    if workers or cpu_devices or history or checkpoints:
        raise InputError(
            "--workers, --cpu-devices, --history and --checkpoints need a --home with no live run."
        )
    with target.connect() as client:
        parent = client.find_job(id).status()
        job = client.send_fork(parent.id, prepare(parent), step, request_id)
        status = job.status()
        note(forked_line(status))
        if not as_json:
            note_page(job)
    if home:
        note("A run is live in that home. The job joins its queue, and stops when that run ends.")
    show_result(status, as_json, lambda job: job.id)


def _start_here(
    local: LocalRun,
    id: str,
    prepare: Callable[[JobStatus], "Submission"],
    step: int | None,
    workers: int | None,
    cpu_devices: int | None,
    *,
    trust: bool,
) -> Job:
    local.connect()
    parent = local.client.find_job(id).status()
    if not trust and not local.client.is_own(parent):
        ask_to_run_here(parent)
    asked = prepare(_as_asked(parent))
    check_offered(asked.spec, os.environ)
    # The workers offer the jobs' secrets, so they start only once those are known.
    local.start_workers(workers, cpu_devices, with_parents_secrets(asked.spec, parent))
    local.wait_for_workers()
    return start_fork(local, parent, asked, step)


def _as_asked(job: JobStatus) -> JobStatus:
    """Drops a device count that `run` chose, so that the fork is fitted to these workers."""
    resources = without_fitted_devices(job, parse_spec(job.spec)).resources
    return dataclasses.replace(job, spec=job.spec | {"resources": dataclasses.asdict(resources)})
