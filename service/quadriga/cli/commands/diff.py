"""The command that compares two jobs."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.connection import ClusterOrHome
from quadriga.cli.local.home import Home
from quadriga.cli.options import AsJson
from quadriga.cli.terminal.diff_text import describe_diff
from quadriga.cli.terminal.output import show_json


def diff(
    target: ClusterOrHome,
    a: Annotated[str, typer.Argument(metavar="A", help="A job's id, or its first characters.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The job to compare it with.")],
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The relative difference at which histories count as parted. Default: 0.001, or "
            "0.01 with bfloat16.",
        ),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Shorten nothing, and show unread files' diffs too.")
    ] = False,
    home_of_b: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The home of B, if A is kept elsewhere.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two jobs' settings, code and versions, and find where their histories part."""
    with contextlib.ExitStack() as stack:
        of_a = of_b = stack.enter_context(target.connect())
        if home_of_b and Home.at(home_of_b) != (target.home and Home.at(target.home)):
            other = dataclasses.replace(target, home=home_of_b, coordinator=None)
            of_b = stack.enter_context(other.connect())
        found = of_a.job(a).diff(of_b.job(b), tolerance=tolerance)
    if as_json:
        show_json(found)
    else:
        # It drops the colours unless a terminal shows them.
        color = False if os.environ.get("NO_COLOR") else None
        typer.echo(describe_diff(found, full=full), color=color)
