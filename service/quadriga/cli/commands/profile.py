"""The `profile` command, which traces a running job."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.connection import connect
from quadriga.cli.options import AsJson, Coordinator, JobId, RunHome
from quadriga.cli.terminal.output import note, show, show_json
from quadriga.wire.errors import InputError


def profile(
    id: JobId,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="Trace at least this many steps.")
    ] = 10,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy the trace here from the job's checkpoint folder."),
    ] = None,
    coordinator: Coordinator = None,
    home: RunHome = None,
    as_json: AsJson = False,
) -> None:
    """Trace a running job on all its hosts, without stopping it."""
    if output and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} is not an empty folder. Name a new one.")
    with connect(coordinator, home) as service:
        if not service.has_workers:
            raise InputError(f"No run is live in {home}. Only a running job can be profiled.")
        path = service.client.job(id).profile(steps)
    if output:
        path = _copy(path, output)
    if as_json:
        show_json({"path": path})
        return
    show(path)
    note("Perfetto: open a rank-*.perfetto.json.gz from that folder at https://ui.perfetto.dev")
    note(f"XProf, for all hosts: pip install xprof && xprof --logdir {shlex.quote(path)}")


def _copy(path: str, output: Path) -> str:
    import fsspec  # Slow to load, and only this needs it.

    try:
        files, root = fsspec.url_to_fs(path)
        files.get(f"{root}/", f"{output}/", recursive=True)
    except Exception as error:  # Each bucket client has exceptions of its own.
        raise InputError(
            f"The trace is in {path}, but cannot be copied to {output} from this machine: {error}"
        ) from error
    return str(output)
