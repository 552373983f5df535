"""Decides whether an attempt is over, and tells the root cause from the failures it set off."""

from operator import attrgetter

from quadriga.coordinator.model import goodput
from quadriga.coordinator.model.entities import Attempt, Cause, Job
from quadriga.v1 import job_pb2

# After one rank dies, wait this long for the report of an earlier death that is still on its way.
SETTLE_SECONDS = 0.25
# After a stall or a lost peer, wait this long for the other ranks' stacks or the root cause.
INQUIRY_SECONDS = 5.0
# The time from a request to stop until the trainers are killed. A person waits for a cancel.
CANCEL_SECONDS = 30.0
STOP_SECONDS = 120.0
SAVE_SECONDS = 600.0

_ORDERLY = (job_pb2.OUTCOME_SUCCEEDED, job_pb2.OUTCOME_STOPPED)
_earliest = attrgetter("time")


def decide_end_cause(job: Job, everyone_answered: bool, now: float) -> Cause | None:
    """Returns the cause of the newest attempt's end, or None if it is too early to say.

    `everyone_answered` says that each worker with a live rank has called since the first failure.
    """
    attempt = job.attempt
    if success := success_of(attempt):
        return success
    if attempt.stop:
        return attempt.stop if _has_stopped(job, attempt.stop, now) else None
    if attempt.trouble_time is None:
        return None
    causes = primary_causes(attempt)
    if lost := [cause for cause in causes if cause.outcome == job_pb2.OUTCOME_WORKER_LOST]:
        # A lost worker's peers fail long before it times out, so it is the cause even if later.
        return min(lost, key=_earliest)
    has_death = any(cause.outcome != job_pb2.OUTCOME_HUNG for cause in causes)
    patience = SETTLE_SECONDS if has_death else INQUIRY_SECONDS
    has_waited = everyone_answered and now >= attempt.trouble_time + patience
    if has_waited or all(rank.exit or rank.stall for rank in attempt.ranks):
        return min(causes, key=_earliest) if causes else _cause_of_peer_losses(attempt)
    return None


def success_of(attempt: Attempt) -> Cause | None:
    """Returns rank 0's exit if it succeeded. That is enough: it commits the last checkpoint."""
    cause = attempt.ranks[0].exit
    return cause if cause and cause.outcome == job_pb2.OUTCOME_SUCCEEDED else None


def primary_causes(attempt: Attempt) -> list[Cause]:
    """Returns the ranks' failures and stalls, other than those of merely losing a peer."""
    return [
        cause
        for rank in attempt.ranks
        for cause in (rank.exit, rank.stall)
        if cause and cause.outcome not in (*_ORDERLY, job_pb2.OUTCOME_PEER_LOST)
    ]


def _has_stopped(job: Job, stop: Cause, now: float) -> bool:
    attempt = job.attempt
    exits = [rank.exit for rank in attempt.ranks if rank.exit]
    # A gang that is no longer whole, or has not begun to train, has no checkpoint to wait for.
    cannot_save = attempt.trouble_time is not None or (bool(exits) and not attempt.started)
    if cannot_save or len(exits) == len(attempt.ranks):
        return True
    if attempt.saving:
        return now >= stop.time + (job.spec.save_timeout_seconds or SAVE_SECONDS)
    speed = goodput.steps_per_second(job, now)
    grace = CANCEL_SECONDS if job.cancel_requested else STOP_SECONDS
    return now >= stop.time + grace + (3 / speed if speed else 0.0)


def _cause_of_peer_losses(attempt: Attempt) -> Cause:
    alive = [rank.worker_id for rank in attempt.ranks if not rank.exit]
    if len(alive) == 1:
        detail = f"The trainer on {alive[0]} is alive, but stopped answering its peers."
        return Cause(job_pb2.OUTCOME_HUNG, detail, alive[0])
    exits = (rank.exit for rank in attempt.ranks if rank.exit)
    first = min((cause for cause in exits if cause.outcome not in _ORDERLY), key=_earliest)
    detail = "The trainers lost each other though every worker is up. Check the network. "
    return Cause(job_pb2.OUTCOME_PEER_LOST, (detail + first.detail).strip())
