"""Tracks the files that a job has read, so that a resume can replace those that it has not.

A file that is only in the new bundle cannot have been read, but the task may have looked for it.
So that bundle is on trial until a step completes: a task that opens such a file as it starts
would have opened it before too, and is no longer the task that the checkpoint came from.
"""

from collections.abc import Sequence

from quadriga.coordinator.model.entities import Attempt, Cause, Job, Rank
from quadriga.coordinator.model.training import Event
from quadriga.coordinator.state import jobs
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import job_pb2
from quadriga.wire.bundles.read_sets import EVERYTHING, covers, with_names


def change_bundle(job: Job, digest: str, new_files: Sequence[str]) -> None:
    job.trial_bundle_digest, job.new_files = digest, with_names([], new_files)
    if not new_files:
        job.adopt_trial_bundle()


def note_reads(
    cluster: Cluster, job: Job, attempt: Attempt, rank: Rank, paths: Sequence[str], now: float
) -> None:
    rank.is_watched = True
    new = [path for path in paths if covers(job.new_files, path)]
    new = [path for path in new if not covers(job.files_read, path)]
    job.files_read = with_names(job.files_read, paths)
    if not new or attempt.end_time is not None:
        return
    found = f"The task reads {new[0]}, which was added after the job had begun."
    if job.trial_bundle_digest:
        job.trial_bundle_digest, job.new_files = "", []
        jobs.abort(cluster, job, Cause(job_pb2.OUTCOME_CANCELLED, found, time=now))
    else:
        job.training.add_event(Event(job_pb2.JOB_EVENT_KIND_WARNING, attempt.last_step, now, found))


def note_progress(job: Job, rank: Rank) -> None:
    """Assumes that everything was read if the agent is too old to report a trainer's reads."""
    if job.bundle_digest and not rank.is_watched:
        job.files_read = [EVERYTHING]
