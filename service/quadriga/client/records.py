"""Jobs, workers and log lines as plain values. Their fields are the keys of the CLI's JSON.

Times are Unix seconds, and what is not known is None.
"""

import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from quadriga.v1 import access_service_pb2, job_pb2, worker_pb2
from quadriga.wire import metric_names
from quadriga.wire.jobs.spec_message import spec_keys

FINAL_STATES = frozenset({"SUCCEEDED", "FAILED", "CANCELLED"})


@dataclass(frozen=True)
class Attempt:
    number: int
    devices: int
    workers: dict[str, list[int]]
    start_time: float | None
    end_time: float | None
    restored_step: int
    last_step: int
    outcome: str | None
    detail: str | None
    cause_worker_id: str | None
    is_replay: bool = False


@dataclass(frozen=True)
class Event:
    kind: str
    step: int
    time: float | None
    message: str


@dataclass(frozen=True)
class LostSteps:
    first: int
    last: int
    reason: str


@dataclass(frozen=True)
class ForkOrigin:
    id: str
    step: int
    has_others_code: bool = False
    root_create_time: float | None = None


@dataclass(frozen=True)
class Trial:
    """A job as its sweep sees it."""

    sweep_id: str
    job_id: str
    number: int
    parameters: dict[str, Any]
    state: str
    value: float | None
    step: int
    steps: int | None
    reason: str | None


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    user: str | None
    state: str
    step: int
    steps: int | None
    """None for a job with `epochs`, until its trainer has counted them."""
    stopped_early: str | None
    skipped_steps: int
    lost_steps: LostSteps | None
    metrics: dict[str, float]
    checkpoint: str | None
    checkpoint_step: int | None
    best_checkpoint: str | None
    checkpoint_location: str
    init_from: str | None
    forked_from: ForkOrigin | None
    attempts: list[Attempt]
    error: str | None
    wait_reason: str | None
    queue_position: int | None
    batch_size: int
    microbatch_size: int | None
    trained_parameters: int | None
    steps_per_second: float | None
    tokens_per_second: float | None
    goodput: float | None
    seconds_spent: dict[str, float]
    events: list[Event]
    create_time: float | None
    end_time: float | None
    request_id: str
    bundle_digest: str | None
    files_read: list[str]
    spec: dict[str, Any]
    submitted_spec: dict[str, Any]
    parameters: dict[str, Any] | None = None
    trial: Trial | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True)
class LogLine:
    sequence: int
    attempt: int
    rank: int
    time: float | None
    text: str


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    state: str
    reason: str | None
    hostname: str
    platform: str
    device_kind: str
    devices: int
    free_devices: int
    jobs: dict[str, list[int]]
    jax_version: str
    labels: dict[str, str]
    secrets: list[str]
    http: str | None
    confines: bool
    confinement_gap: str | None
    last_seen_time: float | None


@dataclass(frozen=True)
class GrantStatus:
    user: str
    priority: int
    secrets: list[str]


@dataclass(frozen=True)
class TokenStatus:
    id: str
    name: str
    role: str
    create_time: float | None
    revoke_time: float | None


def job_status(job: job_pb2.Job) -> JobStatus:
    lost = job.lost_steps
    submitted = job.submitted_spec if job.HasField("submitted_spec") else job.spec
    trial = trial_record(job.trial) if job.HasField("trial") else None
    return JobStatus(
        id=job.id,
        name=job.spec.name,
        user=job.user or None,
        state=job_pb2.JobState.Name(job.state).removeprefix("JOB_STATE_"),
        step=job.step,
        steps=job.spec.steps or job.setup.steps or None,
        stopped_early=job.stopped_early or None,
        skipped_steps=job.skipped_steps,
        lost_steps=LostSteps(lost.first, lost.last, lost.reason) if lost.last else None,
        metrics=dict(sorted(job.metrics.items())),
        checkpoint=job.checkpoint.path or None,
        checkpoint_step=job.checkpoint.step if job.checkpoint.path else None,
        best_checkpoint=job.best_checkpoint.path or None,
        checkpoint_location=job.checkpoint_location,
        init_from=job.setup.init_from or None,
        forked_from=_origin(job.forked_from) if job.HasField("forked_from") else None,
        attempts=[_attempt(attempt) for attempt in job.attempts],
        error=job.error or None,
        wait_reason=job.wait_reason or None,
        queue_position=job.queue_position or None,
        batch_size=job.spec.batch_size,
        microbatch_size=job.setup.microbatch_size or job.spec.microbatch_size or None,
        trained_parameters=job.setup.trained_parameters or None,
        steps_per_second=job.steps_per_second or None,
        tokens_per_second=job.steps_per_second * job.setup.tokens_per_step or None,
        goodput=job.goodput if job.HasField("goodput") else None,
        seconds_spent=dict(sorted(job.seconds_spent.items())),
        events=[_event(event) for event in job.events],
        create_time=unix_seconds(job.create_time),
        end_time=unix_seconds(job.end_time),
        request_id=job.request_id,
        bundle_digest=job.bundle_digest or None,
        files_read=list(job.files_read),
        spec=spec_keys(job.spec),
        submitted_spec=spec_keys(submitted),
        parameters=trial.parameters if trial else None,
        trial=trial,
    )


def trial_record(trial: job_pb2.Trial) -> Trial:
    return Trial(
        sweep_id=trial.sweep_id,
        job_id=trial.job_id,
        number=trial.number,
        parameters=json.loads(trial.parameters_json or "{}"),
        state=job_pb2.TrialState.Name(trial.state).removeprefix("TRIAL_STATE_"),
        value=trial.value if trial.HasField("value") else None,
        step=trial.step,
        steps=trial.steps or None,
        reason=trial.reason or None,
    )


def history_row(step: job_pb2.StepMetrics) -> dict[str, float]:
    values = dict(sorted(step.values.items()))
    return {metric_names.STEP: step.step, metric_names.TIME: step.time} | values


def log_line(line: job_pb2.LogLine) -> LogLine:
    return LogLine(line.sequence, line.attempt, line.rank, unix_seconds(line.time), line.text)


def worker_status(worker: worker_pb2.Worker) -> WorkerStatus:
    jobs: dict[str, list[int]] = {}
    for device, job_id in sorted(worker.device_jobs.items()):
        jobs.setdefault(job_id, []).append(device)
    return WorkerStatus(
        id=worker.info.id,
        state=worker_pb2.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_"),
        reason=worker.reason or None,
        hostname=worker.info.hostname,
        platform=worker.info.platform,
        device_kind=worker.info.device_kind,
        devices=worker.info.device_count,
        free_devices=worker.info.device_count - len(worker.device_jobs),
        jobs=jobs,
        jax_version=worker.info.jax_version,
        labels=dict(sorted(worker.info.labels.items())),
        secrets=list(worker.info.secrets),
        http=worker.info.http_address or None,
        confines=worker.info.confines,
        confinement_gap=worker.info.confinement_gap or None,
        last_seen_time=unix_seconds(worker.last_seen_time),
    )


def grant_status(grant: access_service_pb2.Grant) -> GrantStatus:
    return GrantStatus(grant.user, grant.priority, list(grant.secrets))


def token_status(token: access_service_pb2.Token) -> TokenStatus:
    times = map(unix_seconds, (token.create_time, token.revoke_time))
    return TokenStatus(token.id, token.name, token.role, *times)


def _origin(origin: job_pb2.ForkOrigin) -> ForkOrigin:
    time = unix_seconds(origin.root_create_time)
    return ForkOrigin(origin.id, origin.step, origin.has_others_code, time)


def _attempt(attempt: job_pb2.Attempt) -> Attempt:
    outcome = job_pb2.Outcome.Name(attempt.outcome).removeprefix("OUTCOME_")
    return Attempt(
        number=attempt.number,
        devices=sum(len(placement.devices) for placement in attempt.placements),
        workers={placement.worker_id: list(placement.devices) for placement in attempt.placements},
        start_time=unix_seconds(attempt.start_time),
        end_time=unix_seconds(attempt.end_time),
        restored_step=attempt.restored_step,
        last_step=attempt.last_step,
        outcome=outcome if attempt.outcome else None,
        detail=attempt.detail or None,
        cause_worker_id=attempt.cause_worker_id or None,
        is_replay=attempt.is_replay,
    )


def _event(event: job_pb2.JobEvent) -> Event:
    kind = job_pb2.JobEventKind.Name(event.kind).removeprefix("JOB_EVENT_KIND_")
    return Event(kind, event.step, unix_seconds(event.time), event.message)


def unix_seconds(time: Timestamp) -> float | None:
    return time.ToMicroseconds() / 1e6 or None
