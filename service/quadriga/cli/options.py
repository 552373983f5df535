"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, as `list` shows it.")]
JobOrSweepId = Annotated[
    str, typer.Argument(metavar="ID", help="A job's or a sweep's id, or the start of it.")
]
JobFile = Annotated[
    Path,
    typer.Argument(metavar="JOB", help="A YAML or JSON job file. Its folder travels with it."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in steps=100. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
HttpAddress = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="Where to serve the web page and /metrics.")
]
