"""Decides when a run stops for its time limit, and whether Slurm is to start it again."""

import dataclasses
import enum
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quadriga.cli.local.home import Home
from quadriga.cli.slurm.allocation import Allocation, SlurmJob
from quadriga.cli.slurm.homes import digest
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import write_private

SAVE_VARIABLE = "QUADRIGA_SLURM_SAVE_SECONDS"
SAVE_SECONDS = 120.0
# A second try may get further, since it finds the first one's compiled programs.
MAX_STALLS = 2
# With more time left than this, SIGTERM is from `kill` or `timeout`, and not Slurm's warning.
_WARNING_SECONDS = 1800


class Next(enum.Enum):
    """What follows a run that Slurm has stopped. The value tells the user."""

    REQUEUE = "Requeued Slurm job {id}, which goes on from here by itself."
    REQUEUED = "Slurm has requeued its job {id}, which goes on from here by itself."
    ENDED = "Slurm job {id} was ended, so it is not requeued."
    NOT_ASKED = "Slurm job {id} is not requeued, since the run is interactive or was sent a `kill`."
    FORBIDDEN = "Slurm job {id} cannot be requeued. That needs `sbatch --requeue`."
    STALLED = (
        f"Slurm job {{id}} is not requeued, since it has saved no new step in {MAX_STALLS} "
        "allocations in a row. Give it a longer --time."
    )
    HOME_LOST = (
        "Slurm job {id} is not requeued, since it found nothing of its last run in this home, "
        "which is on one node's own disk. Give a --home on a shared file system."
    )


@dataclass(frozen=True)
class Record:
    """What one command of a batch script leaves in the home for its next start."""

    job_id: str | None = None
    stalls: int = 0
    """The allocations in a row that ran out of time without saving a new step."""
    restarts: int = 0
    """The start of the script that last used this record."""

    @classmethod
    def read(cls, file: Path) -> "Record | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(file.read_text()))
        return None

    def write(self, file: Path) -> None:
        try:
            write_private(file, json.dumps(dataclasses.asdict(self)))
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}.") from None


def record_file(home: Home, allocation: Allocation, command: Sequence[str]) -> Path:
    """Each command of a script has its own, and so does each turn of a loop that repeats one."""
    for turn in itertools.count():
        file = home.path / "slurm" / f"job-{allocation.id}-{digest(command)}-{turn}.json"
        if not (record := Record.read(file)) or record.restarts != allocation.restarts:
            break
    return file


def has_run_beside(home: Home, allocation: Allocation) -> bool:
    """Tells whether another command of the script has left a record on this disk."""
    return any(home.path.parent.glob(f"*/slurm/job-{allocation.id}-*.json"))


def save_seconds(environ: Mapping[str, str]) -> float | None:
    """Returns the time for saving that the user has set, if any. Raises InputError."""
    if not (text := environ.get(SAVE_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"{SAVE_VARIABLE} is {text!r}. Give a number of seconds, such as 300.")


def seconds_until_stop(job: SlurmJob, save_seconds: float | None) -> float:
    if job.limit_seconds is None:
        return math.inf
    if save_seconds is None:
        save_seconds = min(SAVE_SECONDS, job.limit_seconds / 4)
    return job.limit_seconds - job.used_seconds - save_seconds


def is_plain_kill(job: SlurmJob) -> bool:
    """Tells whether Slurm has no reason to send SIGTERM now."""
    return not job.is_preempted and seconds_until_stop(job, 0) > _WARNING_SECONDS


def decide(
    allocation: Allocation,
    job: SlurmJob,
    stalls: int,
    *,
    is_home_lost: bool,
    is_wanted: bool = True,
) -> Next:
    """`stalls` includes this allocation, if it has saved no new step."""
    if job.restarts > allocation.restarts:
        return Next.REQUEUED
    if not (job.is_running or job.has_timed_out):
        return Next.ENDED
    if not is_wanted:
        return Next.NOT_ASKED
    if not job.can_requeue:
        return Next.FORBIDDEN
    if job.is_preempted:  # That is no fault of the job's, however often it happens.
        return Next.REQUEUE
    if is_home_lost:
        return Next.HOME_LOST
    return Next.STALLED if stalls >= MAX_STALLS else Next.REQUEUE
