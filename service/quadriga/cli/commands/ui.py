"""The `ui` command."""

import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.local.home import Home
from quadriga.cli.local.secured_run import SecuredRun
from quadriga.cli.local.service import ANY_PORT
from quadriga.cli.options import AsJson
from quadriga.cli.terminal.output import note, show_result
from quadriga.wire.parent import Parent
from quadriga.wire.security.credentials import Credentials


def ui(
    home: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A home of `quadriga run`. Default: that of the jobs in this folder, or else the "
            "one under ~/.quadriga/runs that was used last.",
        ),
    ] = None,
    http: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve. Port 0 is a free one.")
    ] = ANY_PORT,
    as_json: AsJson = False,
) -> None:
    """Serve the web page of a home's jobs until Ctrl-C, beside any run in it."""
    # Imported here so that client commands do not pay for SQLAlchemy.
    from quadriga.coordinator.web.home_page import serve

    def secured_run() -> tuple[str, Credentials] | None:
        run = SecuredRun.find(shown.path)
        return (
            (run.http, run.credentials() if run.http else Credentials())
            if run and not run.is_silent
            else None
        )

    stopped, parent = threading.Event(), Parent()
    parent.watch(stopped.set)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    shown = Home.at(home) if home else Home.last_used(Path.cwd())
    shown.check_has_jobs()
    url = serve(shown.path / "quadriga.db", http, secured_run)
    parent.send(result={"url": url})
    note(f"Showing the jobs in {shown.path}. Ctrl-C ends the page, and no run.")
    show_result({"url": url, "home": str(shown.path)}, as_json, lambda _: f"Web page: {url}")
    stopped.wait()
