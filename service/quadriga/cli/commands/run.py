"""The command that trains on this machine, and how it and its relatives end."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quadriga.cli.commands.run_sweep import command_for_best, finish_sweep, resume_here
from quadriga.cli.local.fork import start_fork, with_parents_secrets
from quadriga.cli.local.history_file import check_writable, write_history, write_sweep_history
from quadriga.cli.local.home import Home, HomeLock
from quadriga.cli.local.resources import as_first_asked, check_offered, fit, new_request_id
from quadriga.cli.local.run import LocalRun
from quadriga.cli.local.secured_run import SecuredRun
from quadriga.cli.local.service import ANY_PORT
from quadriga.cli.options import AsJson, HttpAddress, JobFile, Overrides
from quadriga.cli.slurm.entry import default_home, leave_to_first_task, open_run, requeued_job
from quadriga.cli.terminal import job_text
from quadriga.cli.terminal.consent import Trust, ask_to_run_here
from quadriga.cli.terminal.continuing import as_options, command, note_how_to_fork
from quadriga.cli.terminal.output import exit_unless_succeeded, note, show, show_json
from quadriga.client import Job, JobStatus, Sweep
from quadriga.wire.errors import InputError, listed, without_frames
from quadriga.wire.jobs.spec import JobSpec, parse_spec

if TYPE_CHECKING:
    from quadriga.cli.local.run_choice import Choice
    from quadriga.client.submission import Submission

WorkerCount = Annotated[
    int | None,
    typer.Option(
        "--workers",
        metavar="N",
        min=1,
        max=64,
        help="Local workers. Default: 1, or under Slurm one on each node.",
    ),
]
CpuDevices = Annotated[
    int | None,
    typer.Option(
        metavar="K",
        min=1,
        help="Give each local worker K CPU devices, in place of the accelerators that it finds.",
    ),
]
Checkpoints = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A folder, gs:// or s3://. Default: HOME/checkpoints."),
]
HistoryFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write every step's metrics there, as JSON lines."),
]


def run(
    job_file: JobFile,
    workers: WorkerCount = None,
    cpu_devices: CpuDevices = None,
    home: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Holds the jobs, logs and checkpoints. Default: one under ~/.quadriga/runs for "
            "each job folder.",
        ),
    ] = None,
    history: HistoryFile = None,
    overrides: Overrides = None,
    http: HttpAddress = ANY_PORT,
    checkpoints: Checkpoints = None,
    start_over: Annotated[
        bool,
        typer.Option("--start-over", help="Start a new job, and leave the earlier one as it is."),
    ] = False,
    continues: Annotated[
        bool,
        typer.Option(
            "--continue", help="Fork the home's newest job, with the folder as it is now."
        ),
    ] = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Train a job or a sweep on this machine or in a Slurm allocation. Run it again to continue."""
    # Imported here so that the other commands do not pay for YAML and tar.
    from quadriga.cli.local.sweep import run_sweep
    from quadriga.client.forking import prepare_fork
    from quadriga.client.submission import prepare

    if continues and start_over:
        raise InputError("--continue and --start-over ask for opposite things. Give one of them.")
    run_home = (
        Home.at(home) if home else default_home(job_file, overrides or (), continues=continues)
    )
    if continued_after_requeue(run_home, workers, cpu_devices, history, as_json, http, checkpoints):
        return
    outputs = [*run_home.contents, *(Path(path) for path in (history, checkpoints) if path)]
    submission = prepare(job_file, overrides=overrides or (), exclude=outputs)
    spec = submission.spec
    if continues and spec.sweep:
        raise InputError(
            "--continue forks one job, and this is a sweep. Without it, the same command continues "
            "an interrupted sweep. To go on from a trial, use `quadriga fork`."
        )
    with _naming_in_errors(job_file):
        check_offered(spec, os.environ)
    check_writable(history)
    if not start_over:
        _check_database_is_there(run_home)
    run_home.create()
    options = as_options({"--set": overrides, "--home": run_home.path, "--workers": workers})
    options += as_options({"--cpu-devices": cpu_devices, "--checkpoints": checkpoints})
    with run_home.lock() as lock:
        held = _held(run_home, lock)
        if spec.sweep:
            with open_run(run_home, held, http, checkpoints) as local:
                local.start_workers(workers, cpu_devices, spec)
                local.connect()
                local.wait_for_workers()
                ended = run_sweep(local, job_file, submission, history, start_over=start_over)
            run_best = command_for_best(ended, spec, local.devices, job_file, options)
            finish_sweep(ended, run_home, as_json, run_best, is_repeatable=not start_over)
            return
        with open_run(run_home, held, http, checkpoints) as local:
            parent = _job_to_continue(local, trust) if continues else None
            local.start_workers(
                workers, cpu_devices, with_parents_secrets(spec, parent) if parent else spec
            )
            if not continues:
                local.connect()
            local.wait_for_workers()
            if parent:
                asked = prepare_fork(parent, job_file, None, overrides or (), outputs)
                status = local.run_to_end(start_fork(local, parent, asked), history)
            else:
                status = _run_to_end(local, job_file, submission, options, history, start_over)
            is_newest = status.state == "FAILED" and next(local.client.iter_jobs()).id == status.id

    def note_how_to_continue() -> None:
        if is_newest and (status.step or status.checkpoint):
            again = command("run", job_file, "--continue", *options)
            note(f"To continue once that is mended: {again}")
        else:
            note_how_to_fork(status, ["--job", str(job_file), *options])

    finish(status, run_home, as_json, note_how_to_continue, is_repeatable=not start_over)


def continued_after_requeue(
    home: Home,
    workers: int | None,
    cpu_devices: int | None,
    history: Path | None,
    as_json: bool,
    http: str = ANY_PORT,
    checkpoints: str | None = None,
) -> bool:
    """After a requeue, goes on with the job that this command began, whatever it would do now."""
    leave_to_first_task()
    if not (id := requeued_job(home)):
        return False
    with home.lock() as lock, open_run(home, _held(home, lock), http, checkpoints) as local:
        local.connect()
        if isinstance(found := local.client.find(id), Sweep):
            if (ended := found.status()).state == "SUCCEEDED":
                note(f"Sweep {id} had succeeded before Slurm started this script again.")
                write_sweep_history(local.client, found, history)
            else:
                resume_here(local, found, workers, cpu_devices, trust=True)
                ended = local.run_sweep_to_end(found, history)
            finish_sweep(ended, home, as_json)
            return True
        status = found.status()
        if status.state == "SUCCEEDED":
            note(f"Job {id} had succeeded before Slurm started this script again.")
            write_history(local.client.job(id), history)
        else:
            spec = as_first_asked(status, parse_spec(status.spec))
            local.start_workers(workers, cpu_devices, spec)
            local.wait_for_workers()
            resources = fit(spec, local.devices)
            local.prepare_for_job(status)
            status = local.run_to_end(local.resume(id, resources), history)
    finish(status, home, as_json, lambda: note_how_to_fork(status, ["--home", str(home.path)]))
    return True


def _held(home: Home, lock: HomeLock | str) -> HomeLock:
    if isinstance(lock, str):
        other = SecuredRun.find(home.path)
        where = f", in Slurm job {other.slurm_job}" if other else ""
        raise InputError(
            f"Another run is live in {home.path}{where}. Give this one its own --home."
        )
    return lock


def _job_to_continue(local: LocalRun, trust: bool) -> JobStatus | None:
    local.connect()
    if not (newest := next(local.client.iter_jobs(), None)):
        note(f"{local.home.path} has no job to continue, so this one starts from the beginning.")
    elif newest.trial:
        raise InputError(
            f"The newest job in {local.home.path} is a trial of a sweep. Choose one from "
            f"`{local.home.command('status', newest.trial.sweep_id)}`, and use `quadriga fork`."
        )
    elif not trust and not local.client.is_own(newest):
        ask_to_run_here(newest)
    return newest


def _run_to_end(
    local: LocalRun,
    job_file: Path,
    submission: "Submission",
    options: list[str],
    history: Path | None,
    start_over: bool,
) -> JobStatus:
    from quadriga.cli.local.run_choice import choose

    choice = choose(submission, local.client.iter_jobs(), local.client.bundle)
    if start_over:
        choice = dataclasses.replace(choice, differences=["--start-over is given"])
        options = []
    while True:
        job = _start(local, job_file, submission, choice, options)
        status = local.run_to_end(job, history)
        if status.state != "CANCELLED" or local.is_interrupted or not choice.continued:
            return status
        # The task may have turned out to read a file that is new, which cancels the job.
        choice = choose(submission, local.client.iter_jobs(), local.client.bundle)
        if choice.continued and choice.continued.id == job.id:
            return status


def _note_how_to_go_on(
    local: LocalRun, left: JobStatus | None, spec: JobSpec, options: list[str]
) -> None:
    """A new job is about to start. The user may have meant to build on an earlier one."""
    if not left:
        newest = next(local.client.iter_jobs(), None)
        if not newest or newest.name != spec.name or not _is_longer(spec, newest):
            return
        left = newest
        note(f"Job {left.id} ({left.name}) has ended at step {left.step}. This is a new job.")
    if left.step:
        note(
            "To go on from there with these changes, as `run --continue` would have, stop this "
            f"run and use: {command('fork', left.id, *options)}"
        )


def _is_longer(spec: JobSpec, job: JobStatus) -> bool:
    return spec.steps > job.step or bool(spec.epochs and spec.epochs > job.spec.get("epochs", 0))


def _start(
    local: LocalRun, job_file: Path, submission: "Submission", choice: "Choice", options: list[str]
) -> Job:
    """Continues the earlier job that was chosen, or else submits a new one."""
    from quadriga.cli.local.run_choice import settings_from_resume

    spec, earlier = submission.spec, choice.continued
    with _naming_in_errors(job_file):
        asked = as_first_asked(earlier, spec) if earlier else spec
        resources = fit(asked, local.devices)
    local.prepare_for_job(earlier)
    if not earlier:
        if left := choice.job:
            note(
                f"Leaving job {left.id} ({left.name}) at {job_text.steps_text(left)}, since "
                f"{listed(choice.differences, separator='; ')}.\n"
                f"To continue that one as it was: {local.home.command('resume', left.id)}"
            )
        if options:
            _note_how_to_go_on(local, choice.job, spec, ["--job", str(job_file), *options])
        fitted = dataclasses.replace(spec, resources=resources)
        request_id = new_request_id(spec)
        job = local.client.send(dataclasses.replace(submission, spec=fitted), request_id)
        note(f"Submitted job {job.id} ({spec.name}).")
        return job
    job = local.resume(
        earlier.id,
        resources,
        bundle=submission.bundle if choice.unread_files else b"",
        # A new file cannot invalidate the results of a job that has not trained yet.
        new_files=choice.new_files if earlier.step or earlier.checkpoint else (),
    )
    if choice.unread_files:
        names = listed(choice.unread_files)
        note(f"It has not read these files, and gets them as they are now: {names}")
    if kept := settings_from_resume(earlier, spec):
        note(f"It keeps what `resume` has set: {listed(kept)}")
    return job


def _check_database_is_there(home: Home) -> None:
    """Refuses a home with checkpoints but no database, where training would restart at step 1."""
    has_saved = (home.path / "run.lock").exists() and any(home.path.glob("checkpoints/*/step-*"))
    if has_saved and not (home.path / "quadriga.db").exists():
        raise InputError(
            f"{home.path} has checkpoints, but its quadriga.db is missing. Put that back, or add "
            "--start-over."
        )


def finish(
    job: JobStatus,
    home: Home,
    as_json: bool,
    note_how_to_continue: Callable[[], None],
    *,
    is_repeatable: bool = True,
) -> None:
    """Prints how the job ended and exits. `note_how_to_continue` is called if it failed.

    A command is not repeatable if running it again would leave this job and start another.
    """
    # The job's log, with the whole traceback, has just been printed.
    error = job.error and without_frames(job.error)
    if as_json:
        show_json(job)
        if error:
            note(f"The job failed: {error}")
        if job.lost_steps:
            note(f"Lost: {job_text.lost_text(job)}")
    else:
        show(job_text.summarize(dataclasses.replace(job, error=error)))
    note(f"To open its web page again: {home.command('ui')}")
    if job.state == "FAILED":
        note_how_to_continue()
    if job.state in ("SUCCEEDED", "FAILED"):
        note(f"To look at it again: {home.command('status', job.id)}")
    else:
        again = ", run the same command again, or" if is_repeatable else ""
        note(f"To continue{again}: {home.command('resume', job.id)}")
    exit_unless_succeeded(job)


@contextlib.contextmanager
def _naming_in_errors(job_file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{job_file}: {error}") from None
