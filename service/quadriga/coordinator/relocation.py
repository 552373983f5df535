"""Makes a home that was moved or copied use its own files, and never those of the original.

The database holds absolute paths, since workers need them, and each job records the home that
they lie in. Before it leads, a coordinator rewrites the paths of jobs from any other home.
"""

import copy
import ctypes
import functools
import logging
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path

from quadriga.coordinator.model import goodput
from quadriga.coordinator.model.entities import Cause, Job
from quadriga.coordinator.model.training import Event
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state.cluster import Changes
from quadriga.coordinator.store import upgrades
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.store.write_batch import batch_of
from quadriga.coordinator.store.writer import StoreWriter
from quadriga.coordinator.sweeps import progress
from quadriga.v1 import job_pb2

# From <fcntl.h> and <linux/stat.h>.
_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80

log = logging.getLogger(__name__)


def adopt_home(settings: Settings, reader: StoreReader, writer: StoreWriter) -> None:
    """Rewrites the jobs of other homes in one commit, so that a crash leaves none half done."""
    home = settings.home
    if not home or not (jobs := reader.jobs_of_other_homes(str(home))):
        return
    # A rename keeps a file's time of birth, and every way of copying gives it a new one.
    copy_time, now = _birth_time(home / "quadriga.db.lock"), time.time()
    found = {job.id: _former_home(job, home, settings.checkpoint_root) for job in jobs}
    former_homes = {*filter(None, found.values()), *(Path(job.home) for job in jobs if job.home)}
    for job in jobs:
        if not job.home:
            upgrades.complete(job, reader)
        if former := found[job.id] or _former_home_of_other_jobs(job, former_homes):
            _move_in(job, former, home, now)
        elif copy_time > job.create_time:
            _share(job, now)
        elif not _may_yet_turn_up(job.checkpoint_location, settings.checkpoint_root):
            job.home = str(home)
    changes = Changes()
    for job in jobs:
        _follow_init_from(job, former_homes - {home}, home)
        changes.jobs[job.number] = job
        changes.attempts |= {(job.number, attempt.number): attempt for attempt in job.attempts}
    _adopt_sweeps(reader, jobs, former_homes - {home}, home, changes)
    writer.commit(batch_of(changes))


def with_paths_in(home: Path, job: Job) -> Job:
    """Gives a job, in memory only, the paths that it will have once this home has adopted it."""
    if job.home != str(home) and (former := _former_home(job, home, str(home / "checkpoints"))):
        job.move_checkpoints(str(home / Path(job.checkpoint_location).relative_to(former)))
        _follow_init_from(job, {former} - {home}, home)
    return job


def _adopt_sweeps(
    reader: StoreReader, jobs: list[Job], former_homes: set[Path], home: Path, changes: Changes
) -> None:
    """A sweep whose trials belong to the original home is cancelled with them."""
    shared = set()
    for job in jobs:
        if trial := job.trial:
            if job.shares_checkpoints and not trial.has_ended:
                shared.add(trial.sweep_id)
            progress.follow(trial, job)
            changes.trials[trial.sweep_id, trial.number] = trial
    for sweep in reader.sweeps_with_ids({job.sweep_id for job in jobs}):
        sweep.cancel_requested |= sweep.id in shared
        if sweep.spec.init_from:
            sweep.spec.init_from = _moved(sweep.spec.init_from, former_homes, home)
        changes.sweeps[sweep.id] = sweep


def _former_home(job: Job, home: Path, checkpoint_root: str) -> Path | None:
    """Finds where the home was when the job was submitted. None if its checkpoints lie outside."""
    if "://" in job.checkpoint_location:
        return None
    location = Path(job.checkpoint_location)
    # The first release recorded no home, so any folder above its checkpoints may have been it.
    for former in location.parents:
        own = home / location.relative_to(former)
        is_inside = Path(os.path.realpath(own)).is_relative_to(home)
        if job.home in ("", str(former)) and is_inside and _is_folder(own):
            return former
    if job.home:
        was_inside = location.is_relative_to(job.home)
        return Path(job.home) if was_inside and not _is_folder(location) else None
    is_usual = location.parent.name == "checkpoints" and str(location.parent) != checkpoint_root
    has_no_folder = not job.training.checkpoint and not _is_folder(location)
    return location.parent.parent if is_usual and has_no_folder else None


def _former_home_of_other_jobs(job: Job, former_homes: Iterable[Path]) -> Path | None:
    """Finds the former home of a job that has no folder yet, among those of the other jobs."""
    location = Path(job.checkpoint_location)
    is_unused = not job.training.checkpoint and not _is_folder(location)
    return next((f for f in former_homes if is_unused and location.is_relative_to(f)), None)


def _may_yet_turn_up(location: str, checkpoint_root: str) -> bool:
    """Whether the folder is missing for now, so that we cannot tell which home it belongs to."""
    is_known = "://" in location or location.startswith(f"{checkpoint_root}/")
    return not is_known and not _is_folder(location)


def _move_in(job: Job, former: Path, home: Path, now: float) -> None:
    if former != home:
        job.move_checkpoints(str(home / Path(job.checkpoint_location).relative_to(former)))
        _requeue(job, f"Its home was moved or copied from {former}.", now)
        log.info("Job %s has its checkpoints in %s", job.id, job.checkpoint_location)
    job.home, job.shares_checkpoints = str(home), False


def _share(job: Job, now: float) -> None:
    """Marks a job's folder as read-only here, since the original home may still write to it."""
    if job.shares_checkpoints:
        return
    job.shares_checkpoints = True
    message = (
        f"This home is a copy, and {job.checkpoint_location} belongs to the original. "
        "Resuming the job copies its checkpoints to a folder of its own."
    )
    job.training.add_event(Event(job_pb2.JOB_EVENT_KIND_WARNING, job.training.step, now, message))
    if not job.has_ended:
        _requeue(job, message, now)
        job.state, job.end_time = job_pb2.JOB_STATE_CANCELLED, now


def _requeue(job: Job, detail: str, now: float) -> None:
    """A trainer that still runs writes to the old folder, so its attempt cannot go on here."""
    if job.state == job_pb2.JOB_STATE_RUNNING:
        job.attempt.cause = Cause(job_pb2.OUTCOME_STOPPED, detail, time=now)
        job.attempt.end_time = now
        goodput.record_end(job, now)
        job.state, job.queued_time = job_pb2.JOB_STATE_QUEUED, now
        if job.cancel_requested:
            job.state, job.end_time = job_pb2.JOB_STATE_CANCELLED, now


def _moved(text: str, former_homes: Iterable[Path], home: Path) -> str:
    for former in former_homes:
        if Path(text).is_relative_to(former) and not Path(text).is_relative_to(home):
            inside = Path(text).relative_to(former)
            # Look for the source job's folder, since the checkpoint may have been pruned.
            if _is_folder(home.joinpath(*inside.parts[:2])):
                return str(home / inside)
    return text


def _follow_init_from(job: Job, former_homes: Iterable[Path], home: Path) -> None:
    moved = functools.partial(_moved, former_homes=former_homes, home=home)
    if fork := job.fork:
        for leg in filter(None, [*fork.legs, fork.replay]):
            if "init_from" in leg.spec:
                leg.spec["init_from"] = moved(leg.spec["init_from"])
        if pending := fork.inheritance:
            fork.inheritance = pending._replace(location=moved(pending.location))
    if job.training.setup:
        job.training.setup.init_from = moved(job.training.setup.init_from)
    if (source := moved(job.spec.init_from)) != job.spec.init_from:
        spec = copy.deepcopy(job.spec)
        spec.init_from = source
        job.redefine(spec, job.turn)


def _is_folder(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises where access is denied


def _birth_time(file: Path) -> float:
    """Returns when the file was created, or where that is not kept its ctime, which is later."""
    status = ctypes.create_string_buffer(_STATX_BYTES)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if statx and statx(_AT_FDCWD, bytes(file), 0, _STATX_BTIME, status) == 0:
        (filled,) = struct.unpack_from("I", status)
        seconds, nanoseconds = struct.unpack_from("qI", status, _BTIME_OFFSET)
        if filled & _STATX_BTIME:
            return float(seconds + nanoseconds / 1e9)
    return file.stat().st_ctime
