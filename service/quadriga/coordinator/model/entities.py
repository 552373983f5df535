"""Jobs, their attempts, and workers. All times are Unix seconds."""

import math
from typing import Any, NamedTuple, TypeAlias

from msgspec import field

from quadriga.coordinator.model.accounts import Usage
from quadriga.coordinator.model.demand import Demand, demand_of, traits_of
from quadriga.coordinator.model.fork import Fork
from quadriga.coordinator.model.record import Record
from quadriga.coordinator.model.sweep import Trial
from quadriga.coordinator.model.tpu_runs import longest_run, tightest_run
from quadriga.coordinator.model.training import Checkpoint, TrainingProgress
from quadriga.v1 import job_pb2, spec_pb2, worker_pb2
from quadriga.wire.bundles.read_sets import EVERYTHING
from quadriga.wire.jobs.spec_message import set_fields

Outcome: TypeAlias = job_pb2.Outcome.ValueType
JobState: TypeAlias = job_pb2.JobState.ValueType

# Sorts one user's jobs: the higher priority first, then the earlier turn.
QueueKey = tuple[int, int]


class QueueGroup(NamedTuple):
    """The queued jobs that have these in common go in the order of their turns."""

    priority: int
    user: str
    are_trials: bool


class Cause(Record):
    """A reason for a trainer or an attempt to end."""

    outcome: Outcome
    detail: str
    worker_id: str = ""
    time: float = 0.0
    uses_retry: bool = True


class Rank(Record):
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

    def __post_init__(self) -> None:
        self.is_flooding = False
        self.missing_since: float | None = None


class Attempt(Record):
    number: int
    ranks: list[Rank]
    start_time: float
    # It started while a job ahead of it in the queue was waiting, and must give way to that job.
    backfilled: bool
    # These two are copied from the job at the start, so that the assignment never changes.
    checkpoint: Checkpoint | None
    history_step: int
    # The turns of the jobs that it overtook: the first that waited of each other QueueGroup.
    overtaken_turns: list[int] = []
    rendezvous_address: str = ""
    started: bool = False
    # It runs a parent's code, or has found that a fork still needs that. See state/replays.py.
    is_replay: bool = False
    microbatch_size: int = 0
    versions: dict[str, str] = {}
    device_kind: str = ""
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

    def __post_init__(self) -> None:
        self.has_too_many_metrics = self.has_dropped_media = False
        # The newest step that it has sent media of, and their names.
        self.media_step = 1
        self.media_names: set[str] = set()
        self.growable_since: float | None = None

    @property
    def device_count(self) -> int:
        return len(self.ranks) * len(self.ranks[0].devices)

    @property
    def has_stepped(self) -> bool:
        return self.last_step > self.restored_step

    @property
    def is_ending(self) -> bool:
        return bool(self.stop or self.cause) or self.trouble_time is not None

    def postpone_end(self, seconds: float) -> None:
        """Moves the times from which the deadlines of an ending attempt are counted."""
        if self.stop:
            self.stop.time += seconds
        if self.trouble_time is not None:
            self.trouble_time += seconds


class Profile(Record):
    """A request for a profiler trace of one attempt."""

    number: int
    request_id: str
    attempt: int
    steps: int
    answers: int = 0
    error: str = ""


class RetryCounts(Record):
    """How much of each budget a job has used."""

    errors: int = 0
    failures: int = 0
    storage_faults: int = 0
    preemptions: int = 0
    # Failed attempts in a row that did not complete a step.
    false_starts: int = 0


class Job(Record, kw_only=True):
    number: int
    id: str
    spec: spec_pb2.JobSpec
    bundle_digest: str = ""
    checkpoint_location: str
    request_id: str = ""
    request_digest: str = ""
    create_time: float
    turn: int  # Orders the jobs of one priority. A resumed job gets a new one.
    queued_time: float
    # The name on the token that submitted it. Empty where no tokens are checked.
    user: str = ""
    state: JobState = job_pb2.JOB_STATE_QUEUED
    not_before: float = 0.0
    cancel_requested: bool = False
    end_time: float | None = None
    error: str = ""
    attempts: list[Attempt] = []
    training: TrainingProgress = field(default_factory=TrainingProgress)
    retries: RetryCounts = field(default_factory=RetryCounts)
    restarts: dict[str, int] = {}
    # The workers on which it has failed since it last completed a step.
    failed_on: list[str] = []
    log_sequence: int = 0
    # The digest of each recent resume request, by its id.
    resume_requests: dict[str, str] = {}
    profiles: list[Profile] = []
    # Its log, history and bundle were deleted at the end of the retention period.
    expired: bool = False
    # The coordinator's home for which the job's paths are valid. See relocation.py.
    home: str = ""
    # Its home is a copy, and its checkpoint location is the original's too.
    shares_checkpoints: bool = False
    # The value that was submitted for each key of the spec that has changed since.
    submitted_keys: dict[str, Any] = {}
    # True from `resume --allow-changed-data` until an attempt has started on the new data.
    allows_changed_data: bool = False
    # state/bundle_changes.py explains these three.
    files_read: list[str] = field(default_factory=lambda: [EVERYTHING])
    trial_bundle_digest: str = ""
    new_files: list[str] = []
    # For each resume that changed the spec: the attempts before it, and the keys as they had them.
    resumed_keys: list[tuple[int, dict[str, Any]]] = []
    fork: Fork | None = None
    # Its user's usage when a backfill first overtook it. Later usage does not move it back in line.
    kept_usage: Usage | None = None
    # It has preempted others, or is restarting, so its user's share does not count.
    goes_first: bool = False
    trial: Trial | None = None

    def __post_init__(self) -> None:
        self.redefine(self.spec, self.turn)
        # Its stored media take no more than this. Measuring them is media_thinning.py's work.
        self.media_bytes_at_most: float = math.inf

    def redefine(self, spec: spec_pb2.JobSpec, turn: int) -> None:
        if spec is not self.spec:
            if spec.epochs != self.spec.epochs and self.training.setup:
                self.training.setup.steps = 0
            before, after = set_fields(self.spec), set_fields(spec)
            keys = sorted(before.keys() | after.keys())
            if changed := {k: before.get(k) for k in keys if before.get(k) != after.get(k)}:
                self.submitted_keys = changed | self.submitted_keys
                self.resumed_keys.append((len(self.attempts), changed))
        self.spec, self.turn = spec, turn
        self.demand: Demand = demand_of(self.spec_to_run)
        self.limit(spec.priority, lacks_secrets=False)

    def limit(self, priority: int, *, lacks_secrets: bool) -> None:
        """Sets the priority that its user's grant allows, and whether it must wait for a grant."""
        self.priority, self.lacks_secrets = priority, lacks_secrets
        self.queue_key: QueueKey = (-priority, self.turn)
        self.group = QueueGroup(priority, self.user, self.trial is not None)

    def move_checkpoints(self, location: str) -> None:
        """Rewrites the job's checkpoint paths. It moves no files."""
        known = [self.training.checkpoint, self.training.best_checkpoint]
        for checkpoint in filter(None, [*known, *(past.checkpoint for past in self.attempts)]):
            checkpoint.path = f"{location}/{checkpoint.path.rpartition('/')[2]}"
        self.checkpoint_location = location

    def adopt_trial_bundle(self) -> None:
        self.bundle_digest = self.trial_bundle_digest or self.bundle_digest
        self.trial_bundle_digest = ""

    @property
    def sweep_id(self) -> str:
        return self.trial.sweep_id if self.trial else ""

    @property
    def spec_to_run(self) -> spec_pb2.JobSpec:
        """Its own spec, except while a fork replays its parent."""
        replay = self.fork.replay if self.fork else None
        return spec_pb2.JobSpec(**replay.spec) if replay else self.spec

    @property
    def steps(self) -> int:
        """The last step. For a job with `epochs` it is 0 until a trainer has counted them."""
        return self.spec.steps or (self.training.setup.steps if self.training.setup else 0)

    @property
    def bundle_to_run(self) -> str:
        if self.fork and self.fork.replay:
            return self.fork.replay.bundle_digest
        return self.trial_bundle_digest or self.bundle_digest

    @property
    def attempt(self) -> Attempt:
        """The job's newest attempt."""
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


class Worker(Record):
    info: worker_pb2.WorkerInfo
    last_seen_time: float
    # An operator has drained it. That holds through restarts of its agent.
    drained: bool = False
    # Its agent is shutting down.
    draining: bool = False
    has_left: bool = False
    lost: bool = False
    quarantined_until: float | None = None
    # The jobs that failed here since a job last completed a step here.
    strikes: list[str] = []
    # Why its agent says that no job could start there.
    unhealthy_reason: str = ""

    def __post_init__(self) -> None:
        # Copied out because reading a protobuf message is slow for the scheduler's inner loops.
        info = self.info
        self.id, self.device_count, self.traits = info.id, info.device_count, traits_of(info)
        self.kind = WorkerKind(
            info.platform, info.device_kind, info.jax_version, info.slice.id, info.slice.host_count
        )
        # Whether it has called this coordinator, as opposed to an earlier one.
        self.has_called = False
        self.deadline = 0.0
        # For each recent call: its arrival by our clock, minus its sending by the agent's.
        self.call_delays: list[float] = []
        # The rank that it runs of each job, by the job's id.
        self.ranks: dict[str, int] = {}
        self.device_jobs: dict[int, str] = {}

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
        """Whether it left on purpose: its agent was shutting down, or an operator drained it."""
        return self.lost and (self.draining or self.drained)

    @property
    def takes_jobs(self) -> bool:
        return self.has_called and self.state == worker_pb2.WORKER_STATE_READY

    @property
    def is_tpu(self) -> bool:
        return self.kind.platform == "tpu"

    def free_devices(self) -> list[int]:
        return [index for index in range(self.device_count) if index not in self.device_jobs]

    def offer(self) -> int:
        """The most devices that one job could get now."""
        if self.is_tpu:
            return longest_run(self.free_devices(), self.device_count)
        return self.device_count - len(self.device_jobs)

    def choose_devices(self, count: int) -> list[int]:
        if self.is_tpu:
            return tightest_run(self.free_devices(), self.device_count, count)
        return self.free_devices()[:count]


def outcome_name(outcome: Outcome) -> str:
    """Returns the outcome's name as users see it, such as "worker_lost"."""
    return job_pb2.Outcome.Name(outcome).removeprefix("OUTCOME_").lower()


def job_state_name(state: JobState) -> str:
    return job_pb2.JobState.Name(state).removeprefix("JOB_STATE_").lower()


def worker_state_name(state: worker_pb2.WorkerState.ValueType) -> str:
    return worker_pb2.WorkerState.Name(state).removeprefix("WORKER_STATE_").lower()
