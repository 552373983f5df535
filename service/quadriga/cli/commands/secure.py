"""The `secure` command."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.options import AsJson
from quadriga.cli.terminal.output import show, show_json, table

_USES = (
    ("coordinator", "quadriga coordinator --credentials FOLDER"),
    ("worker", "quadriga worker --credentials FOLDER, on every worker"),
    ("admin", "export QUADRIGA_CREDENTIALS=FOLDER, then: quadriga tokens create NAME --out DIR"),
    ("user", "submits jobs"),
    ("viewer", "Prometheus and the web page"),
    ("authority", "signs certificates: keep it off the cluster"),
)


def secure(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Gets a folder for each role.")],
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host", metavar="NAME", help="A name or address of the coordinator. Repeatable."
        ),
    ] = None,
    renew: Annotated[
        bool, typer.Option("--renew", help="Sign the certificates again, with the same CA.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a cluster's certificates and first tokens. Keys and tokens that exist are kept."""
    # Imported here so that client commands do not pay for cryptography.
    from quadriga.coordinator.access import folders

    result = folders.secure(folder.expanduser(), hosts or (), datetime.now(UTC), renew=renew)
    if as_json:
        written = [str(file) for file in result.written]
        show_json({"hosts": result.hosts, "expiry": result.expiry.timestamp(), "written": written})
        return
    if any(file.name == folders.CA_KEY_FILE for file in result.written):
        show(table((folder / name, use) for name, use in _USES))
    elif result.written:
        show("\n".join(f"Wrote {file}" for file in result.written))
        show("Copy these to where they are used. A coordinator or worker reads them as it starts.")
    else:
        show(f"{folder} is complete, so nothing was changed.")
    show(f"The certificate is for {', '.join(result.hosts)}, until {result.expiry:%Y-%m-%d}.")
