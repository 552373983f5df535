"""Sweeps as plain values. Their fields are the keys of the CLI's JSON."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from quadriga.client.records import FINAL_STATES, JobStatus, Trial, trial_record, unix_seconds
from quadriga.v1 import job_pb2, sweep_service_pb2
from quadriga.wire.jobs.spec_message import spec_keys

T = TypeVar("T")


@dataclass(frozen=True)
class _Sweep(Generic[T]):
    id: str
    name: str
    user: str | None
    state: str
    metric: str
    mode: str
    total_trials: int
    counts: dict[str, int]
    error: str | None
    create_time: float | None
    end_time: float | None
    request_id: str
    bundle_digest: str | None
    spec: dict[str, Any]
    best: T | None
    trials: list[T]
    """The best first."""

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES


class SweepSummary(_Sweep[Trial]):
    """A sweep with a short record of each trial."""


class SweepStatus(_Sweep[JobStatus]):
    """A sweep with each trial's whole job."""


def sweep_summary(sweep: sweep_service_pb2.Sweep) -> SweepSummary:
    return SweepSummary(
        id=sweep.id,
        name=sweep.spec.name,
        user=sweep.user or None,
        state=job_pb2.JobState.Name(sweep.state).removeprefix("JOB_STATE_"),
        metric=sweep.spec.sweep.metric,
        mode=sweep.spec.sweep.mode,
        total_trials=sweep.total_trials,
        counts=dict(sorted(sweep.counts.items())),
        error=sweep.error or None,
        create_time=unix_seconds(sweep.create_time),
        end_time=unix_seconds(sweep.end_time),
        request_id=sweep.request_id,
        bundle_digest=sweep.bundle_digest or None,
        spec=spec_keys(sweep.spec),
        best=trial_record(sweep.best) if sweep.HasField("best") else None,
        trials=[trial_record(trial) for trial in sweep.trials],
    )


def with_jobs(summary: SweepSummary, jobs: Iterable[JobStatus]) -> SweepStatus:
    """Leaves out the trials whose jobs have been deleted."""
    by_id = {job.id: job for job in jobs}
    # The jobs were fetched a moment later, so the summary's records keep the ranking consistent.
    trials = {
        trial.job_id: dataclasses.replace(by_id[trial.job_id], trial=trial)
        for trial in summary.trials
        if trial.job_id in by_id
    }
    best = trials.get(summary.best.job_id) if summary.best else None
    fields: dict[str, Any] = vars(summary) | {"trials": list(trials.values()), "best": best}
    return SweepStatus(**fields)
