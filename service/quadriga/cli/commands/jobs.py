"""The commands that submit jobs and sweeps, look at them and stop them."""

import contextlib
import itertools
import posixpath
import shlex
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.connection import Cluster, ClusterOrHome, ServiceClient
from quadriga.cli.options import AsJson, JobFile, JobId, JobOrSweepId, Overrides
from quadriga.cli.terminal import job_text, sweep_text
from quadriga.cli.terminal.continuing import as_options, command, note_how_to_fork
from quadriga.cli.terminal.job_list import job_table
from quadriga.cli.terminal.output import (
    EXIT_JOB_UNFINISHED,
    exit_unless_succeeded,
    note,
    show,
    show_json,
    show_result,
    table,
)
from quadriga.cli.terminal.watch import note_page, watch_job
from quadriga.cli.terminal.watch_sweep import note_how_to_go_on, watch_sweep
from quadriga.client import Client, CoordinatorError, Job, JobStatus, Sweep, SweepStatus
from quadriga.wire import metric_names
from quadriga.wire.errors import InputError

EXIT_TIMED_OUT = 124
_CANCEL_WAIT_SECONDS = 10.0
_TABLE_ROWS = 20
_INTERRUPTED = "Its run was interrupted. The same `quadriga run`, or `resume`, continues it."

Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", min=0, max=1e9, help="Give up then, with exit status 124."),
]


def submit(
    target: Cluster,
    job_file: JobFile,
    overrides: Overrides = None,
    request_id: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Submitting again under this id gives the same job."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Queue a job or a sweep, and print its id."""
    with target.connect() as client:
        job = client.submit(job_file, overrides=overrides or (), request_id=request_id)
        if as_json:
            show_json(job.status())
        else:
            show(job.id)
            note_page(job)


def status(target: ClusterOrHome, id: JobOrSweepId, as_json: AsJson = False) -> None:
    """Show where a job stands, its attempts and its error, or a sweep's ranking."""
    with target.connect() as client:
        found = client.find(id)
        latest = found.status()
        if isinstance(latest, SweepStatus):
            show_result(latest, as_json, sweep_text.describe)
        else:
            latest = latest if client.has_workers else job_text.as_killed(latest)
            show_result(latest, as_json, job_text.describe)
        if client.has_workers and not as_json:  # Without workers, its page ends with this command.
            note_page(found)
    if not as_json:
        _note_next_steps(target, latest)
    if not client.has_workers and not latest.has_ended:
        note(_INTERRUPTED)


def wait(
    target: ClusterOrHome, id: JobOrSweepId, timeout: Timeout = None, as_json: AsJson = False
) -> None:
    """Wait quietly for a job or a sweep to end, and show how it did."""
    with target.connect() as client, _exit_on_timeout():
        found = _find_to_follow(client, id)
        if isinstance(found, Sweep):
            _finish(target, found.wait(timeout), as_json)
            return
        reason = None
        for job in found.watch(timeout):
            if job.wait_reason != reason and _waits_for_repair(client, job):
                note(f"Queued: {job.wait_reason}")
            reason = job.wait_reason
        _finish(target, job, as_json)


def _find_to_follow(client: ServiceClient, id: str) -> Job | Sweep:
    """Exits where no run is live, since waiting would have no end."""
    found = client.find(id)
    if not client.has_workers and not found.status().has_ended:
        note(_INTERRUPTED)
        raise typer.Exit(EXIT_JOB_UNFINISHED)
    return found


def _waits_for_repair(client: Client, job: JobStatus) -> bool:
    """Tells whether the job waits for an unhealthy worker, which somebody has to repair."""
    if job.wait_reason:
        with contextlib.suppress(CoordinatorError):
            unhealthy = (worker for worker in client.workers() if worker.state == "UNHEALTHY")
            # The API has no field for the workers that a job waits for, but quotes their reasons.
            return any(worker.reason and worker.reason in job.wait_reason for worker in unhealthy)
    return False


def watch(
    target: ClusterOrHome, id: JobOrSweepId, timeout: Timeout = None, as_json: AsJson = False
) -> None:
    """Show a job's progress or a sweep's ranking until it ends. With --json, print each change."""
    with target.connect() as client, _exit_on_timeout():
        found = _find_to_follow(client, id)
        if as_json:
            for update in found.watch(timeout):
                show_json(update)
            exit_unless_succeeded(update)
        elif isinstance(found, Sweep):
            _finish(target, watch_sweep(found, timeout=timeout), as_json)
        else:
            _finish(target, watch_job(found, timeout=timeout), as_json)


def logs(
    target: ClusterOrHome,
    id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a job's trainers printed."""
    with target.connect() as client:
        for line in client.find_job(id).logs(follow and client.has_workers):
            show_result(line, as_json, job_text.log_text)


def metrics(
    target: ClusterOrHome,
    id: JobId,
    points: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=10_000,
            help=f"At most N evenly spaced steps. Default: {_TABLE_ROWS}, or all with --json.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's history: a short table, or with --json every metric of every step."""
    with target.connect() as client:
        job = client.find_job(id)
        if as_json:
            for row in job.iter_metrics(max_points=points or 0):
                show_json(row)
        else:
            show(_history_table(job.metrics(max_points=points or _TABLE_ROWS)))


def cancel(target: ClusterOrHome, id: JobOrSweepId, as_json: AsJson = False) -> None:
    """Make a job, or all trials of a sweep, save and stop. `resume` continues it."""
    with target.connect() as client:
        found = client.find(id)
        latest = found.cancel()
        try:
            # Waits for it to stop, so that a `resume` can follow at once.
            if client.has_workers:
                latest = found.wait(_CANCEL_WAIT_SECONDS)
        except TimeoutError:
            latest = found.status()
            waiting = command("wait", found.id, *_place(target))
            note(f"It is still saving. `{waiting}` returns once it has stopped.")
    show_result(latest, as_json, _summary)


def delete(
    target: ClusterOrHome,
    id: JobOrSweepId,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Delete its checkpoints too.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove an ended job or sweep, with its log and history. Its checkpoints stay unless asked."""
    with target.connect() as client:
        gone = client.find(id).delete(checkpoints=checkpoints)
    if isinstance(gone, SweepStatus):
        what = f"sweep {gone.id} with {job_text.count(len(gone.trials), 'trial')}"
        saved = (job.checkpoint_location for job in gone.trials if job.checkpoint)
        location = posixpath.dirname(next(saved, ""))
    else:
        what, location = f"job {gone.id}", gone.checkpoint_location if gone.checkpoint else ""
    if as_json:
        show_json(gone)
    elif checkpoints:
        show(f"Deleted {what} and its checkpoints.")
    elif location:
        show(f"Deleted {what}. Its checkpoints stay in {location}.")
    else:
        show(f"Deleted {what}.")


def profile(
    target: ClusterOrHome,
    id: JobId,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="Trace at least this many steps.")
    ] = 10,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy the trace here from the job's checkpoint folder."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Trace a running job on all its hosts, without stopping it."""
    if output and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} is not an empty folder. Name a new one.")
    with target.connect() as client:
        if not client.has_workers:
            raise InputError(
                f"No run is live in {target.home}. Only a running job can be profiled."
            )
        path = client.find_job(id).profile(steps)
    if output:
        path = _copy_trace(path, output)
    if as_json:
        show_json({"path": path})
        return
    show(path)
    note("Perfetto: open a rank-*.perfetto.json.gz from that folder at https://ui.perfetto.dev")
    note(f"XProf, for all hosts: pip install xprof && xprof --logdir {shlex.quote(path)}")


def list_jobs(
    target: ClusterOrHome,
    states: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help="Only jobs in this state. Repeatable."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**31, help="Only the newest N.")
    ] = None,
    only_sweeps: Annotated[bool, typer.Option("--sweeps", help="Only sweeps.")] = False,
    with_trials: Annotated[
        bool, typer.Option("--trials", help="List the sweeps' trials too, as --json does.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List sweeps and jobs, newest first, with the settings that tell those of one name apart."""
    with target.connect() as client:
        found = () if only_sweeps else client.iter_jobs(states or ())
        shown = (job for job in found if with_trials or as_json or not job.trial)
        jobs = list(itertools.islice(shown, limit))
        listed = client.iter_sweeps(states or ()) if only_sweeps or not as_json else ()
        sweeps = list(itertools.islice(listed, limit))
    if as_json:
        show_json(sweeps if only_sweeps else jobs)
        return
    tables = [sweep_text.sweep_table(sweeps, time.time())] if sweeps or only_sweeps else []
    if jobs or not tables:
        tables.append(job_table(jobs, shutil.get_terminal_size().columns, time.time()))
    show("\n\n".join(tables))


def _finish(target: ClusterOrHome, ended: JobStatus | SweepStatus, as_json: bool) -> None:
    show_result(ended, as_json, _summary)
    _note_next_steps(target, ended)
    exit_unless_succeeded(ended)


def _summary(latest: JobStatus | SweepStatus) -> str:
    if isinstance(latest, SweepStatus):
        return sweep_text.summarize(latest)
    return job_text.summarize(latest)


def _note_next_steps(target: ClusterOrHome, latest: JobStatus | SweepStatus) -> None:
    if isinstance(latest, SweepStatus):
        note_how_to_go_on(latest, _place(target))
    else:
        note_how_to_fork(latest, _place(target))


def _place(target: ClusterOrHome) -> list[str]:
    return as_options({"--home": target.home}) + target.options()


@contextlib.contextmanager
def _exit_on_timeout() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        note(str(error))
        raise typer.Exit(EXIT_TIMED_OUT) from None


def _history_table(rows: list[dict[str, float]]) -> str:
    present = {name for row in rows for name in row}
    columns = [metric_names.LOSS, *sorted(filter(metric_names.is_aux, present))]
    columns += [metric_names.GRAD_NORM, metric_names.LEARNING_RATE]
    columns += sorted(name for name in present if name.startswith(f"{metric_names.EVAL}/"))
    body = [(row[metric_names.STEP], *(_cell(row, name) for name in columns)) for row in rows]
    return table([(metric_names.STEP, *columns), *body])


def _cell(values: dict[str, float], name: str) -> str:
    return job_text.number(values[name]) if name in values else "-"


def _copy_trace(path: str, output: Path) -> str:
    import fsspec  # Slow to load, and only this needs it.

    try:
        files, root = fsspec.url_to_fs(path)
        files.get(f"{root}/", f"{output}/", recursive=True)
    except Exception as error:  # Each bucket client has exceptions of its own.
        raise InputError(
            f"The trace is in {path}, but cannot be copied to {output} from this machine: {error}"
        ) from error
    return str(output)
