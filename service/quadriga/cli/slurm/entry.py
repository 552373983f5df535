"""Where the commands that train meet Slurm. Outside an allocation, all of this does nothing."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from quadriga.cli.local.home import Home, HomeLock
from quadriga.cli.local.run import LocalRun
from quadriga.cli.local.service import ANY_PORT
from quadriga.cli.slurm import controller
from quadriga.cli.slurm.allocation import Allocation
from quadriga.cli.slurm.homes import experiment_home
from quadriga.cli.slurm.requeue import Record, record_file
from quadriga.cli.terminal.output import note


def open_run(
    home: Home, lock: HomeLock, http: str = ANY_PORT, checkpoints: str | None = None
) -> LocalRun:
    found = Allocation.find(os.environ)
    if not (allocation := found and controller.confirm(found)):
        return LocalRun(home, lock, http, checkpoints)
    from quadriga.cli.slurm.run import SlurmRun  # Late, since it loads cryptography.

    return SlurmRun(home, lock, http, checkpoints, allocation, _record_file(home, allocation))


def leave_to_first_task() -> None:
    """Exits in all tasks but one, if `srun` has started the command several times."""
    if (allocation := Allocation.find(os.environ)) and allocation.task:
        if allocation.task == 1:
            note(
                f"srun has started this command {allocation.step_tasks} times. The first spans the "
                "nodes, and the others end. `quadriga` needs no srun before it."
            )
        raise typer.Exit


def default_home(job_file: Path, overrides: Sequence[str], *, continues: bool) -> Home:
    if Allocation.find(os.environ):
        return experiment_home(job_file, overrides, continues=continues)
    return Home.default_for(job_file.parent)


def requeued_job(home: Home) -> str | None:
    """Returns the id of what this very command was training before Slurm requeued its script."""
    if not (allocation := Allocation.find(os.environ)) or not allocation.restarts:
        return None
    record = Record.read(_record_file(home, allocation))
    return record.job_id if record else None


def _record_file(home: Home, allocation: Allocation) -> Path:
    return record_file(home, allocation, [str(Path.cwd()), *sys.argv[1:]])
