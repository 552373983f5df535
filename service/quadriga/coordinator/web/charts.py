"""JSON for a job's curves and its heat map."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from quadriga.coordinator.api.lookup import find_job
from quadriga.coordinator.leader import ClusterView
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.store.step_rows import Column
from quadriga.coordinator.web import query
from quadriga.coordinator.web.context import PageContext
from quadriga.coordinator.web.curve import Curve
from quadriga.coordinator.web.downsampling import Downsampled, HistoryState, curve_names, state_of
from quadriga.coordinator.web.to_json import json_response, number
from quadriga.v1.job_pb2 import StepMetrics
from quadriga.wire.metric_names import GRAD_NORM, LOSS, PARAM_NORM, UPDATE_RATIO

MAX_POINTS = 800
MAX_COLUMNS = 256

# For each per-layer metric, the whole-model metric that is recorded on the same steps.
_OVERALL = {GRAD_NORM: GRAD_NORM, PARAM_NORM: PARAM_NORM, UPDATE_RATIO: PARAM_NORM}


def curves(context: PageContext, request: Request) -> Response:
    """Returns every metric's curve, or with a `metric` only that one's and the loss's."""
    history = _History(context, request)
    if metric := request.query_params.get("metric"):
        history.keep_only({metric, LOSS})
    points = query.whole_number(request, "points", MAX_POINTS, least=1)
    result = history.downsample(min(points, MAX_POINTS))
    columns = {name: _columns(curve, result.stride) for name, curve in result.curves.items()}
    left_out = history.curve_count - len(columns)
    shown = {name: c for name, c in columns.items() if c["first"] or c["non_finite"]}
    for row in history.last_rows(result.curves.values()):
        for name in shown.keys() & row.values.keys():
            shown[name]["latest"] = [row.step, number(row.values[name])]
    return history.response(result, curves=shown, curves_left_out=left_out)


def layers(context: PageContext, request: Request) -> Response:
    """Returns the heat map. A column shows the step of its span with the worst overall norm."""
    measure = query.choice(request, "measure", _OVERALL, default=GRAD_NORM)
    history, prefix = _History(context, request), f"{measure}/"
    result = history.downsample(MAX_COLUMNS)
    overall = result.curves.get(_OVERALL[measure], Curve())
    rows = history.read(overall.worst_steps(result.stride))
    names = {name for row in rows for name in row.values if name.startswith(prefix)}
    table = []
    for name in sorted(names, key=_numbers_in_order):
        values = [number(row.values[name]) if name in row.values else None for row in rows]
        table.append({"name": name.removeprefix(prefix), "values": values})
    return history.response(result, steps=[row.step for row in rows], layers=table, measure=measure)


class _History:
    """Reads the history of the job that a request names."""

    def __init__(self, context: PageContext, request: Request) -> None:
        self._context, self._steps = context, query.steps(request)
        self._job_id = request.query_params.get("id", "")
        self._view = context.view()
        self._number, self.state, self.curve_count = context.on_loop(
            _read_state(self._view, self._job_id)
        )

    def keep_only(self, names: set[str]) -> None:
        self.state, self.curve_count = self.state._replace(names=tuple(sorted(names))), len(names)

    def downsample(self, max_spans: int) -> Downsampled:
        cache = self._context.curve_caches.of(self._job_id)
        return cache.downsample(self.state, self._read_columns, self._steps, max_spans)

    def _read_columns(self, steps: range, names: Sequence[str]) -> dict[str, Column]:
        reading = self._view.read(StoreReader.history_columns, self._number, steps, names)
        return self._context.on_loop(reading)

    def read(self, steps: Sequence[int]) -> list[StepMetrics]:
        return self._context.on_loop(self._view.read(StoreReader.history_at, self._number, steps))

    def last_rows(self, curves: Iterable[Curve]) -> list[StepMetrics]:
        """Reads, in order, the steps that hold each curve's last value in the range asked for."""
        until = min(self._steps[-1], self.state.step)
        # A span may end past `until`, and a history that is only sampled may lack its evaluations.
        newest = self._view.read(StoreReader.history_before, self._number, until, 1)
        rows = self._context.on_loop(newest)
        rows += self.read(sorted({curve.last_step(until) for curve in curves}))
        return sorted((row for row in rows if row.step in self._steps), key=lambda row: row.step)

    def response(self, result: Downsampled, **chart: object) -> Response:
        shared = {"step": self.state.step, "stride": result.stride, "read_share": result.read_share}
        return json_response(shared | chart)


async def _read_state(view: ClusterView, job_id: str) -> tuple[int, HistoryState, int]:
    job = await find_job(view, job_id)
    found = job.number, state_of(job), len(curve_names(job))
    await view.durable()
    return found


def _columns(curve: Curve, stride: int) -> dict[str, list[Any]]:
    spans = curve.spans
    return {
        "first": list(map(int, spans.first)),
        "last": list(map(int, spans.last)),
        "mean": curve.means(),
        "low": list(spans.low),
        "high": list(spans.high),
        "peak": list(map(int, spans.peak)),
        "non_finite": curve.non_finite_runs(stride),
    }


def _numbers_in_order(name: str) -> str:
    """Sorts blocks/2 before blocks/10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)
