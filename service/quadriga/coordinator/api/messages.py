"""Describes the coordinator's jobs, workers, tokens and assignments as protocol messages."""

import math

import msgspec

from quadriga.coordinator.access.tokens import Token
from quadriga.coordinator.api.sweep_messages import trial_message
from quadriga.coordinator.api.timestamps import timestamp
from quadriga.coordinator.model import goodput, lost_steps
from quadriga.coordinator.model.entities import Attempt, Job, Worker
from quadriga.coordinator.model.fork import Fork
from quadriga.coordinator.model.training import Checkpoint
from quadriga.coordinator.scheduler.reasons import missing_grant, wait_reason, who_is_ahead
from quadriga.coordinator.state import profiles
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import access_service_pb2, job_pb2, spec_pb2, trainer_pb2, worker_pb2
from quadriga.wire.errors import without_frames
from quadriga.wire.jobs.spec_message import set_fields

# Only the newest attempts keep their whole detail, so that a job with many fits in a message.
DETAILED_ATTEMPTS = 10
SHORT_DETAIL_LENGTH = 300


def job_message(cluster: Cluster, job: Job, now: float) -> job_pb2.Job:
    training = job.training
    seconds = goodput.seconds_spent(job, now)
    message = job_pb2.Job(
        id=job.id,
        request_id=job.request_id,
        user=job.user,
        spec=job.spec,
        bundle_digest=job.bundle_digest,
        state=job.state,
        step=training.step,
        metrics=training.metrics,
        checkpoint=_checkpoint(training.checkpoint),
        best_checkpoint=_checkpoint(training.best_checkpoint),
        attempts=[_attempt(attempt, len(job.attempts)) for attempt in job.attempts],
        error=job.error,
        create_time=timestamp(job.create_time),
        end_time=timestamp(job.end_time),
        steps_per_second=goodput.steps_per_second(job, now),
        events=[
            job_pb2.JobEvent(kind=e.kind, step=e.step, time=timestamp(e.time), message=e.message)
            for e in training.events
        ],
        checkpoint_location=job.checkpoint_location,
        seconds_spent=seconds,
        goodput=goodput.goodput(seconds),
        skipped_steps=training.skipped_in_history,
        lost_steps=lost_steps.lost_steps(job),
        files_read=job.files_read,
        stopped_early=training.stopped_early if job.state == job_pb2.JOB_STATE_SUCCEEDED else "",
        forked_from=_origin(job.fork) if job.fork else None,
        trial=trial_message(job.trial) if job.trial else None,
    )
    if job.submitted_keys:
        submitted_keys = set_fields(job.spec) | job.submitted_keys
        message.submitted_spec.CopyFrom(spec_pb2.JobSpec(**submitted_keys))
    if training.setup:
        message.setup.CopyFrom(job_pb2.TrainingSetup(**msgspec.structs.asdict(training.setup)))
    if job.state == job_pb2.JOB_STATE_QUEUED:
        message.queue_position, message.wait_reason = _place_in_line(cluster, job, now)
    return message


def _place_in_line(cluster: Cluster, job: Job, now: float) -> tuple[int, str]:
    line, plan = cluster.line(now), cluster.plan
    position = line.position(job, cluster.queue.count_by_user[job.user])
    lacking = missing_grant(job, cluster.accounts)
    if job.lacks_secrets:
        return position, lacking
    ahead = who_is_ahead(job, position, line, plan)
    reason = wait_reason(job, plan, cluster.workers.values(), ahead, now)
    return position, f"{reason} {lacking}".rstrip()


def worker_message(worker: Worker, now: float) -> worker_pb2.Worker:
    return worker_pb2.Worker(
        info=worker.info,
        state=worker.state,
        reason=_why_not_ready(worker, now),
        device_jobs=worker.device_jobs,
        last_seen_time=timestamp(worker.last_seen_time),
    )


def token_message(token: Token) -> access_service_pb2.Token:
    return access_service_pb2.Token(
        id=token.id,
        name=token.name,
        role=token.role,
        create_time=timestamp(token.create_time),
        revoke_time=timestamp(token.revoke_time),
    )


def assignment(job: Job, worker: Worker) -> trainer_pb2.Assignment:
    attempt, rank = job.attempt, worker.ranks[job.id]
    message = trainer_pb2.Assignment(
        job_id=job.id,
        attempt=attempt.number,
        spec=job.spec_to_run,
        bundle_digest=job.bundle_to_run,
        leg=_leg(job.fork) if job.fork and job.fork.step else None,
        devices=attempt.ranks[rank].devices,
        rank=rank,
        gang_size=len(attempt.ranks),
        rendezvous_address=attempt.rendezvous_address,
        checkpoint_location=job.checkpoint_location,
        checkpoint=_checkpoint(attempt.checkpoint),
        history_step=attempt.history_step,
        stop=attempt.stop is not None,
        user=job.user,
        has_others_code=bool(job.fork and job.fork.has_others_code),
    )
    if profile := profiles.newest(job):
        message.profile.number, message.profile.steps = profile.number, profile.steps
        message.profile.path = profiles.path(job, profile)
    if job.allows_changed_data:
        message.spec.checkpoint.allow_changed_data = True
    return message


def _origin(fork: Fork) -> job_pb2.ForkOrigin:
    return job_pb2.ForkOrigin(
        id=fork.parent_id,
        step=fork.step,
        has_others_code=fork.has_others_code,
        root_create_time=timestamp(fork.root_create_time),
    )


def _leg(fork: Fork) -> trainer_pb2.Leg:
    source = trainer_pb2.Inheritance(**fork.inheritance._asdict()) if fork.inheritance else None
    if not (replay := fork.replay):
        return trainer_pb2.Leg(after_step=fork.step, inheritance=source, parent_id=fork.parent_id)
    return trainer_pb2.Leg(
        after_step=replay.after_step,
        replay_until=replay.last_step,
        recorded=fork.recorded if replay.last_step == fork.step else None,
        inheritance=source,
    )


def _attempt(attempt: Attempt, newest_number: int) -> job_pb2.Attempt:
    message = job_pb2.Attempt(
        number=attempt.number,
        placements=[
            job_pb2.Placement(worker_id=rank.worker_id, devices=rank.devices)
            for rank in attempt.ranks
        ],
        start_time=timestamp(attempt.start_time),
        end_time=timestamp(attempt.end_time),
        restored_step=attempt.restored_step,
        last_step=attempt.last_step,
        is_replay=attempt.is_replay,
    )
    if attempt.end_time is not None and (cause := attempt.cause):
        is_old = attempt.number <= newest_number - DETAILED_ATTEMPTS
        message.outcome, message.cause_worker_id = cause.outcome, cause.worker_id
        message.detail = cause.detail
        if is_old:
            message.detail = without_frames(cause.detail)[:SHORT_DETAIL_LENGTH]
    return message


def _why_not_ready(worker: Worker, now: float) -> str:
    if worker.lost:
        return "Its agent has shut down." if worker.has_left else "Its agent has fallen silent."
    if worker.drained:
        return "An operator drained it."
    if worker.draining:
        return "Its agent is shutting down."
    if worker.unhealthy_reason:
        return worker.unhealthy_reason
    if worker.quarantined_until is not None:
        return (
            f"Jobs {', '.join(worker.strikes)} all failed on it before their first step. "
            f"It is tried again in {max(0, math.ceil(worker.quarantined_until - now))} s."
        )
    return "" if worker.has_called else "It has not called since this coordinator started."


def _checkpoint(checkpoint: Checkpoint | None) -> job_pb2.Checkpoint | None:
    if not checkpoint:
        return None
    return job_pb2.Checkpoint(
        step=checkpoint.step, path=checkpoint.path, create_time=timestamp(checkpoint.time)
    )
