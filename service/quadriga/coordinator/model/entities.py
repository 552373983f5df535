"""Jobs, their attempts, and workers. Times are Unix seconds.

Every field that a constructor takes is stored, so a new one needs a default, and a renamed one
a migration. Fields with `init=False` are rebuilt when a coordinator starts.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from quadriga.coordinator.model.demand import Demand, Trait, demand_of, traits_of
from quadriga.coordinator.model.training import Checkpoint, TrainingProgress
from quadriga.v1 import job_pb2, spec_pb2, worker_pb2
from quadriga.wire.bundles.read_sets import EVERYTHING
from quadriga.wire.jobs.spec_message import set_fields

Outcome: TypeAlias = job_pb2.Outcome.ValueType
JobState: TypeAlias = job_pb2.JobState.ValueType

# Sorts jobs: the higher priority first, then the earlier turn.
QueueKey = tuple[int, int]


@dataclass
class Cause:
    """A reason for a trainer or an attempt to end."""

    outcome: Outcome
    detail: str
    worker_id: str = ""
    time: float = 0.0
    uses_retry: bool = True


@dataclass
class Rank:
    """One trainer process of an attempt."""

    worker_id: str
    devices: list[int]
    sequence: int = 0
    exit: Cause | None = None
    stall: Cause | None = None
    data_wait_seconds: float = 0.0
    probe_seconds: float | None = None
    counted_lines: int = 0
    # Its agent reports the files that it opens.
    is_watched: bool = False
    is_flooding: bool = field(default=False, init=False)
    missing_since: float | None = field(default=None, init=False)


@dataclass
class Attempt:
    number: int
    ranks: list[Rank]
    start_time: float
    # It started while a job ahead of it was waiting, and must give way to that job.
    backfilled: bool
    # The job's as of the start, so that an assignment does not change as training goes on.
    checkpoint: Checkpoint | None
    history_step: int
    rendezvous_address: str = ""
    started: bool = False
    restored_step: int = 0
    last_step: int = 0
    saving: bool = False
    startup_seconds: float | None = None
    accounted_seconds: float = 0.0
    # Why its trainers were asked to save and leave.
    stop: Cause | None = None
    # When the first rank died or stalled.
    trouble_time: float | None = None
    # Once this is decided, agents kill the trainers that are left.
    cause: Cause | None = None
    end_time: float | None = None
    has_too_many_metrics: bool = field(default=False, init=False)
    # Since when there has been room for it to grow.
    growable_since: float | None = field(default=None, init=False)

    @property
    def device_count(self) -> int:
        return len(self.ranks) * len(self.ranks[0].devices)

    @property
    def has_stepped(self) -> bool:
        return self.last_step > self.restored_step

    @property
    def is_ending(self) -> bool:
        return bool(self.stop or self.cause) or self.trouble_time is not None


@dataclass
class Profile:
    """A trace that was asked of one attempt."""

    number: int
    request_id: str
    attempt: int
    steps: int
    answers: int = 0
    error: str = ""


@dataclass
class RetryCounts:
    """How much of each budget a job has used."""

    errors: int = 0
    failures: int = 0
    storage_faults: int = 0
    preemptions: int = 0
    # Failed attempts in a row that did not complete a step.
    false_starts: int = 0


@dataclass
class Job:
    number: int
    id: str
    spec: spec_pb2.JobSpec
    bundle_digest: str
    checkpoint_location: str
    request_id: str
    request_digest: str
    create_time: float
    turn: int
    queued_time: float
    # The name on the token that submitted it. Empty where no tokens are checked.
    user: str = ""
    state: JobState = job_pb2.JOB_STATE_QUEUED
    not_before: float = 0.0
    cancel_requested: bool = False
    end_time: float | None = None
    error: str = ""
    attempts: list[Attempt] = field(default_factory=list)
    training: TrainingProgress = field(default_factory=TrainingProgress)
    retries: RetryCounts = field(default_factory=RetryCounts)
    restarts: dict[str, int] = field(default_factory=dict)
    # The workers on which it has failed since it last completed a step.
    failed_on: list[str] = field(default_factory=list)
    log_sequence: int = 0
    # The digest of each recent resume request, by its id.
    resume_requests: dict[str, str] = field(default_factory=dict)
    profiles: list[Profile] = field(default_factory=list)
    # Its log, history and bundle have been given up for their age.
    expired: bool = False
    # The folder of the SQLite database that the job's paths are true for.
    home: str = ""
    # Its home is a copy, and its checkpoint location is the original's too.
    shares_checkpoints: bool = False
    # The value that was submitted for each key of the spec that has changed since.
    submitted_keys: dict[str, Any] = field(default_factory=dict)
    # From `resume --allow-changed-data` until an attempt has started on the new data.
    allows_changed_data: bool = False
    # state/bundle_changes.py explains these three.
    files_read: list[str] = field(default_factory=lambda: [EVERYTHING])
    trial_bundle_digest: str = ""
    new_files: list[str] = field(default_factory=list)
    demand: Demand = field(init=False)
    queue_key: QueueKey = field(init=False)

    def __post_init__(self) -> None:
        self.redefine(self.spec, self.turn)

    def redefine(self, spec: spec_pb2.JobSpec, turn: int) -> None:
        if spec is not self.spec:
            before, after = set_fields(self.spec), set_fields(spec)
            for key in before.keys() | after.keys():
                if before.get(key) != after.get(key):
                    self.submitted_keys.setdefault(key, before.get(key))
        self.spec, self.turn = spec, turn
        self.demand, self.queue_key = demand_of(spec), (-spec.priority, turn)

    def move_checkpoints(self, location: str) -> None:
        """Changes the paths alone."""
        known = [self.training.checkpoint, self.training.best_checkpoint]
        for checkpoint in filter(None, [*known, *(past.checkpoint for past in self.attempts)]):
            checkpoint.path = f"{location}/{checkpoint.path.rpartition('/')[2]}"
        self.checkpoint_location = location

    def adopt_trial_bundle(self) -> None:
        self.bundle_digest, self.trial_bundle_digest = self.bundle_to_run, ""

    @property
    def bundle_to_run(self) -> str:
        return self.trial_bundle_digest or self.bundle_digest

    @property
    def attempt(self) -> Attempt:
        """The newest."""
        return self.attempts[-1]

    @property
    def has_ended(self) -> bool:
        return self.end_time is not None


class WorkerKind(NamedTuple):
    """What the workers of one gang have in common."""

    platform: str
    device_kind: str
    jax_version: str
    slice_id: str
    slice_hosts: int


@dataclass
class Worker:
    info: worker_pb2.WorkerInfo
    last_seen_time: float
    # By an operator, which outlasts the agent.
    drained: bool = False
    # By the agent itself, which is shutting down.
    draining: bool = False
    has_left: bool = False
    lost: bool = False
    quarantined_until: float | None = None
    # The jobs that failed here since a job last completed a step here.
    strikes: list[str] = field(default_factory=list)
    # Why its agent says that no job could start there.
    unhealthy_reason: str = ""
    # Whether it has called this coordinator, as opposed to an earlier one.
    has_called: bool = field(default=False, init=False)
    deadline: float = field(default=0.0, init=False)
    # For each recent call: when it arrived, less when the agent's clock says that it was sent.
    call_delays: list[float] = field(default_factory=list, init=False)
    # The rank that it runs of each job, by the job's id.
    ranks: dict[str, int] = field(default_factory=dict, init=False)
    device_jobs: dict[int, str] = field(default_factory=dict, init=False)

    # `info` never changes, and reading a message is slow for the scheduler's inner loops.
    @cached_property
    def id(self) -> str:
        return self.info.id

    @cached_property
    def device_count(self) -> int:
        return self.info.device_count

    @cached_property
    def traits(self) -> frozenset[Trait]:
        return traits_of(self.info)

    @cached_property
    def kind(self) -> WorkerKind:
        info = self.info
        return WorkerKind(
            info.platform, info.device_kind, info.jax_version, info.slice.id, info.slice.host_count
        )

    @property
    def state(self) -> worker_pb2.WorkerState.ValueType:
        if self.lost:
            return worker_pb2.WORKER_STATE_LOST
        if self.drained or self.draining:
            return worker_pb2.WORKER_STATE_DRAINING
        if self.unhealthy_reason:
            return worker_pb2.WORKER_STATE_UNHEALTHY
        if self.quarantined_until is not None:
            return worker_pb2.WORKER_STATE_QUARANTINED
        return worker_pb2.WORKER_STATE_READY

    @property
    def is_retired(self) -> bool:
        """Lost on purpose: its agent was shutting down, or an operator had drained it."""
        return self.lost and (self.draining or self.drained)

    @property
    def takes_jobs(self) -> bool:
        return self.has_called and self.state == worker_pb2.WORKER_STATE_READY


def outcome_name(outcome: Outcome) -> str:
    """As in "worker_lost"."""
    return job_pb2.Outcome.Name(outcome).removeprefix("OUTCOME_").lower()


def job_state_name(state: JobState) -> str:
    return job_pb2.JobState.Name(state).removeprefix("JOB_STATE_").lower()


def worker_state_name(state: worker_pb2.WorkerState.ValueType) -> str:
    return worker_pb2.WorkerState.Name(state).removeprefix("WORKER_STATE_").lower()
