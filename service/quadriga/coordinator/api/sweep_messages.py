"""Describes sweeps and their trials as protocol messages."""

import json

from quadriga.coordinator.api.timestamps import timestamp
from quadriga.coordinator.model.sweep import Sweep, Trial
from quadriga.coordinator.sweeps import ranking
from quadriga.v1 import job_pb2, sweep_service_pb2


def sweep_message(sweep: Sweep, *, with_trials: bool = True) -> sweep_service_pb2.Sweep:
    best = ranking.best(sweep)
    return sweep_service_pb2.Sweep(
        id=sweep.id,
        request_id=sweep.request_id,
        spec=sweep.spec,
        bundle_digest=sweep.bundle_digest,
        user=sweep.user,
        state=sweep.state,
        error=sweep.error if sweep.has_ended else "",
        create_time=timestamp(sweep.create_time),
        end_time=timestamp(sweep.end_time),
        total_trials=sweep.settings.total,
        counts=ranking.counts(sweep),
        trials=map(trial_message, ranking.ranked(sweep)) if with_trials else (),
        best=trial_message(best) if best else None,
    )


def trial_message(trial: Trial) -> job_pb2.Trial:
    return job_pb2.Trial(
        sweep_id=trial.sweep_id,
        job_id=trial.job_id,
        number=trial.number,
        parameters_json=json.dumps(trial.parameters),
        state=trial.state,
        value=trial.value,
        step=trial.step,
        steps=trial.steps,
        reason=trial.reason,
    )
