"""The `worker` command."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.children import PYTHON_MODULE


def worker(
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
    worker_id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="Default: made once and kept in the home folder."),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For jobs' resources.labels. Repeatable."),
    ] = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Offer this environment variable to jobs. Repeatable."),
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
    no_spare: Annotated[
        bool, typer.Option("--no-spare", help="Keep no trainer process waiting for the next job.")
    ] = False,
    grace_seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long trainers get to save on SIGTERM.")
    ] = 25.0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the worker's id and devices as one line of JSON.")
    ] = False,
) -> None:
    """Offer this host's devices to a coordinator, and train the jobs that it assigns."""
    options = {
        "coordinator": coordinator,
        "credentials": str(credentials) if credentials else None,
        "insecure": insecure,
        "cpu_devices": cpu_devices,
        "home": str(home),
        "http": http,
        "id": worker_id,
        "labels": label or [],
        "secrets": secret or [],
        "compile_cache": compile_cache,
        "host": host,
        "keep_spare": not no_spare,
        "grace_seconds": grace_seconds,
        "print_json": as_json,
    }
    # The agent takes this process's place, so that it gets the signals and any parent's channel.
    os.execv(sys.executable, [*PYTHON_MODULE, "quadriga.agent", json.dumps(options)])
