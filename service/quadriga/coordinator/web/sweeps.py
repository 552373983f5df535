"""JSON for a sweep's page, and for its row in the list of jobs."""

import json
from collections import Counter
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from quadriga.coordinator.api.lookup import find_sweep
from quadriga.coordinator.api.sweep_messages import sweep_message
from quadriga.coordinator.leader import ClusterView
from quadriga.coordinator.model.entities import job_state_name
from quadriga.coordinator.model.sweep import trial_state_name
from quadriga.coordinator.web.context import PageContext
from quadriga.coordinator.web.to_json import json_response, number
from quadriga.v1.job_pb2 import Trial
from quadriga.v1.sweep_service_pb2 import Sweep
from quadriga.wire.jobs.labels import choice_texts
from quadriga.wire.jobs.spec_message import spec_keys
from quadriga.wire.jobs.sweep_spec import Choices, Dimension, SweepSpec

_UNDER_WAY = ("queued", "running")


def one(context: PageContext, request: Request) -> Response:
    async def look(view: ClusterView) -> Sweep:
        message = sweep_message(await find_sweep(view, request.query_params.get("id", "")))
        await view.durable()
        return message

    message = context.on_loop(look(context.view()))
    return json_response(_page(message, is_live=context.is_live))


def _page(message: Sweep, *, is_live: bool) -> dict[str, Any]:
    space = SweepSpec(**spec_keys(message.spec)["sweep"]).space
    places = {
        key: {_canonical(value): index for index, value in enumerate(dimension.values)}
        for key, dimension in space.items()
        if isinstance(dimension, Choices)
    }

    def entry(trial: Trial) -> dict[str, Any]:
        given = json.loads(trial.parameters_json)
        return {
            "id": trial.job_id,
            "number": trial.number,
            "state": _state(trial_state_name(trial.state), is_live),
            "value": _value(trial),
            "step": trial.step,
            "steps": trial.steps,
            "reason": trial.reason,
            "is_best": trial.number == message.best.number,
            # A choice is given by its index, since it may be long.
            "parameters": [
                places[key].get(_canonical(given[key])) if key in places else given[key]
                for key in space
            ],
        }

    return row(message, is_live=is_live) | {
        "task": message.spec.task,
        "method": message.spec.sweep.method,
        "error": message.error,
        "parameters": [_parameter(key, dimension) for key, dimension in space.items()],
        "trials": list(map(entry, message.trials)),
    }


def row(message: Sweep, *, is_live: bool) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for state, count in message.counts.items():
        counts[_state(state, is_live)] += count
    return {
        "create_time": message.create_time.ToMicroseconds() / 1e6,
        "end_time": message.end_time.ToMicroseconds() / 1e6 or None,
        "id": message.id,
        "is_sweep": True,
        "name": message.spec.name,
        "user": message.user,
        "state": _state(job_state_name(message.state), is_live),
        "metric": message.spec.sweep.metric,
        "mode": message.spec.sweep.mode,
        "total_trials": message.total_trials,
        "counts": counts,
        "best_value": _value(message.best),
    }


def trial_settings(trial: Trial) -> list[str]:
    """Returns a KEY=VALUE for each parameter, except those of `env`, which may be passwords."""
    given = json.loads(trial.parameters_json).items()
    shown = ((key, value) for key, value in given if key.partition(".")[0] != "env")
    return [f"{key}={choice_texts(key, [value])[0]}" for key, value in shown]


def _parameter(key: str, dimension: Dimension) -> dict[str, Any]:
    if isinstance(dimension, Choices):
        return {"key": key, "choices": choice_texts(key, dimension.values)}
    scale = {"is_log": dimension.log, "is_integer": dimension.is_integer}
    return {"key": key, "min": dimension.min, "max": dimension.max, **scale}


def _value(trial: Trial) -> float | str | None:
    return number(trial.value) if trial.HasField("value") else None


def _state(state: str, is_live: bool) -> str:
    return "interrupted" if state in _UNDER_WAY and not is_live else state


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)
