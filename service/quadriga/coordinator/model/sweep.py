"""Sweeps and their trials. All times are Unix seconds."""

import functools
from typing import Any, TypeAlias

from quadriga.coordinator.model.record import Record
from quadriga.v1 import job_pb2, spec_pb2
from quadriga.wire.jobs.spec_message import spec_keys
from quadriga.wire.jobs.sweep_spec import SweepSpec

TrialState: TypeAlias = job_pb2.TrialState.ValueType


class Trial(Record, kw_only=True):
    """A job's part in a sweep. The job has it, and the sweep has a copy that outlives the job."""

    sweep_id: str
    number: int
    job_id: str
    parameters: dict[str, Any]
    metric: str
    state: TrialState = job_pb2.TRIAL_STATE_QUEUED
    value: float | None = None
    step: int = 0
    steps: int = 0
    reason: str = ""
    # The step and the value with which it first reached each rung of successive halving.
    rungs: list[tuple[int, float]] = []
    judged_rungs: int = 0
    # With `early_stopping`: the steps and values of the evaluations that may become its result.
    evaluations: list[tuple[int, float]] = []
    # Why the sweep has asked it to stop.
    stop_reason: str = ""
    # It was resumed after a stop, and so runs to its end.
    is_spared: bool = False
    # Its job has gone on with another length, so its newer values compare with no other's.
    is_frozen: bool = False
    # Its job succeeded, and never reported the metric.
    lacks_metric: bool = False
    # Its parameters make no valid job, so its job failed without running.
    is_invalid: bool = False
    is_deleted: bool = False

    @property
    def has_ended(self) -> bool:
        return self.state not in (job_pb2.TRIAL_STATE_QUEUED, job_pb2.TRIAL_STATE_RUNNING)

    @property
    def has_failed(self) -> bool:
        return self.state in (job_pb2.TRIAL_STATE_FAILED, job_pb2.TRIAL_STATE_DIVERGED)


class Sweep(Record, kw_only=True):
    # Sweeps and jobs are numbered together.
    number: int
    id: str
    spec: spec_pb2.JobSpec
    bundle_digest: str = ""
    request_id: str = ""
    request_digest: str = ""
    user: str = ""
    create_time: float
    state: job_pb2.JobState.ValueType = job_pb2.JOB_STATE_QUEUED
    cancel_requested: bool = False
    end_time: float | None = None
    error: str = ""
    # By number, from 1, and with the deleted ones.
    trials: list[Trial] = []
    # The numbers of the ended trials that are to go on, before any new one is made.
    to_resume: list[int] = []
    resume_request_ids: list[str] = []

    def __post_init__(self) -> None:
        # Once it has ended, it leaves memory some time after this.
        self.used_time = self.end_time or 0.0

    @functools.cached_property
    def settings(self) -> SweepSpec:
        return SweepSpec(**spec_keys(self.spec)["sweep"])

    @property
    def has_ended(self) -> bool:
        return self.end_time is not None


def trial_state_name(state: TrialState) -> str:
    return job_pb2.TrialState.Name(state).removeprefix("TRIAL_STATE_").lower()
