"""Asks before a command runs the code of a job that may be someone else's."""

import sys
from typing import Annotated

import typer

from quadriga.cli.terminal.output import note
from quadriga.client import JobStatus, SweepSummary
from quadriga.wire.errors import InputError

Trust = Annotated[
    bool,
    typer.Option("--trust", help="Run the job's code here even if someone else submitted it."),
]


def ask_to_run_here(job: JobStatus | SweepSummary) -> None:
    """Returns if the user agrees at a terminal. Raises InputError."""
    origin = f"was submitted by {job.user}" if job.user else "may have been submitted by anyone"
    if isinstance(job, JobStatus) and job.forked_from and job.forked_from.has_others_code:
        origin = "is a fork of another user's job"
    variables = ", ".join(sorted(job.spec.get("env", {})))
    kind = "Job" if isinstance(job, JobStatus) else "Sweep"
    risk = (
        f"{kind} {job.id} {origin}. This would run its code on this machine, as you"
        f"{f', with its own {variables}' if variables else ''}."
    )
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{risk} If you trust it, pass --trust.")
    note(risk)
    if not typer.confirm("Run it?", err=True):
        raise InputError("Nothing was run.")
