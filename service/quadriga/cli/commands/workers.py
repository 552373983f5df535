"""The commands that start a worker, list workers and drain them."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.children import PYTHON_MODULE
from quadriga.cli.connection import Cluster
from quadriga.cli.options import AsJson
from quadriga.cli.terminal.output import show_result, table
from quadriga.client import WorkerStatus


def worker(
    invocation: typer.Context,
    coordinator: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            envvar="QUADRIGA_COORDINATOR",
            help="The coordinator, or several separated by commas.",
        ),
    ] = "127.0.0.1:7460",
    credentials: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            envvar="QUADRIGA_CREDENTIALS",
            help="The worker's folder from `quadriga secure`. Turns on TLS and tokens.",
        ),
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure",
            help="Without credentials, go beyond loopback or serve another user's coordinator.",
        ),
    ] = False,
    cpu_devices: Annotated[
        int | None,
        typer.Option(metavar="K", help="Offer K CPU devices instead of the accelerators."),
    ] = None,
    home: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds the worker's id, caches and jobs' folders.")
    ] = Path("~/.quadriga/worker"),
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics and /healthz here.")
    ] = None,
    id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="Default: made once and kept in the home folder."),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            "--label", metavar="KEY=VALUE", help="For jobs' resources.labels. Repeatable."
        ),
    ] = None,
    secrets: Annotated[
        list[str] | None,
        typer.Option(
            "--secret", metavar="NAME", help="Offer this environment variable to jobs. Repeatable."
        ),
    ] = None,
    compile_cache: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="JAX's compilation cache. Default: in the home folder."),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Where other workers reach this one. Default: the way to the coordinator.",
        ),
    ] = None,
    writable: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Let all confined jobs write here. Repeatable."),
    ] = None,
    readable: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Let them read this, if they could not. Repeatable."),
    ] = None,
    hide: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Keep them from reading this. Repeatable."),
    ] = None,
    unconfined: Annotated[
        bool,
        typer.Option("--unconfined", help="With credentials, let jobs do all that the worker can."),
    ] = False,
    no_spare: Annotated[
        bool, typer.Option("--no-spare", help="Keep no trainer process waiting for the next job.")
    ] = False,
    grace_seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long trainers get to save on SIGTERM.")
    ] = 25.0,
    print_json: Annotated[
        bool, typer.Option("--json", help="Print the worker's id and devices as one line of JSON.")
    ] = False,
) -> None:
    """Offer this host's devices to a coordinator, and train the jobs that it assigns."""
    # The parameters have the names of those of `quadriga.agent.settings.Settings`.
    options = {name: value for name, value in invocation.params.items() if value is not None}
    options["keep_spare"] = not options.pop("no_spare")
    # The agent takes this process's place, so that it gets the signals and any parent's channel.
    os.execv(sys.executable, [*PYTHON_MODULE, "quadriga.agent", json.dumps(options, default=str)])


def workers(target: Cluster, as_json: AsJson = False) -> None:
    """List workers, their devices and the jobs on them."""
    with target.connect() as client:
        show_result(client.workers(), as_json, _table)


def drain(
    target: Cluster,
    id: Annotated[str, typer.Argument(metavar="WORKER", help="The id that `workers` shows.")],
    undo: Annotated[
        bool, typer.Option("--undo", help="End a drain or a quarantine instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a worker's jobs save and move away, and give it no more."""
    with target.connect() as client:
        worker = client.drain(id, undo=undo)
    show_result(worker, as_json, lambda worker: _table([worker]))


def _table(workers: list[WorkerStatus]) -> str:
    header = ("ID", "STATE", "DEVICES", "FREE", "JOBS", "LABELS", "NOTE")
    return table([header, *map(_row, workers)])


def _row(worker: WorkerStatus) -> tuple[object, ...]:
    devices = f"{worker.devices} x {worker.device_kind or worker.platform}"
    labels = ",".join(f"{name}={value}" for name, value in worker.labels.items())
    jobs = ",".join(worker.jobs)
    note = " ".join(filter(None, [worker.reason, worker.confinement_gap]))
    return worker.id, worker.state, devices, worker.free_devices, jobs or "-", labels or "-", note
