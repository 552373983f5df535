"""Finds where two histories part, holding one block of each at a time."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from quadriga.client.diff.report import HistoryDiff, Parting, Reading, Stage
from quadriga.wire import metric_names as names
from quadriga.wire.metric_names import NORMS, layer_of
from quadriga.wire.step_blocks import StepBlock

# A value near zero is mostly rounding error, so differences are relative to no less than these:
# a fixed size for a loss or the like, and for a layer a share of that step's largest layer.
SMALLEST_SCALE = 1e-3
SMALLEST_LAYER_SHARE = 1e-2

_STAGES: tuple[Stage, ...] = get_args(Stage)
_OF_UPDATE = (
    names.LEARNING_RATE,
    names.CLIPPED,
    names.SKIPPED,
    names.PARAM_NORM,
    names.UPDATE_RATIO,
)
_TIMING = re.compile(r"(?:^|[/_])(?:seconds|secs?|second|ms|time|elapsed|latency|throughput)$")

_Table = NDArray[np.float64]
_Mask = NDArray[np.bool_]


class _Aligned(NamedTuple):
    """The same steps and metrics of both jobs. A cell that either lacks is 0 in both."""

    first_step: int
    names: tuple[str, ...]
    a: _Table
    b: _Table
    in_both: _Mask


def is_compared(name: str) -> bool:
    """Timings differ in any two runs, and the noise scale's estimate with the microbatches."""
    return name != names.GRAD_NOISE_SCALE and bool(layer_of(name) or not _TIMING.search(name))


def compare_histories(
    a: Iterable[StepBlock], b: Iterable[StepBlock], tolerance: float
) -> HistoryDiff:
    """Reads until the histories have parted and, if both measure layers, one of those has."""
    found, measured_at, layers = HistoryDiff(tolerance), dict[str, int](), dict[str, None]()
    for table in map(_aligned, _same_steps(iter(a), iter(b))):
        found = replace(found, compared_steps=found.compared_steps + len(table.a))
        layers |= dict.fromkeys(filter(None, map(layer_of, table.names)))
        if not np.array_equal(table.a, table.b, equal_nan=True):
            found = _with_findings(found, table, measured_at)
        if found.first_beyond and (found.first_in_layer or not layers):
            break
        measured_at |= _last_measured(table, len(table.a))
    return replace(found, layers=list(layers))


def _same_steps(
    a: Iterator[StepBlock], b: Iterator[StepBlock]
) -> Iterator[tuple[StepBlock, StepBlock]]:
    one, other = next(a, None), next(b, None)
    while one and other:
        before = max(one.first_step, other.first_step) - 1
        last = min(one.last_step, other.last_step)
        if before < last:
            yield one.after(before).up_to(last), other.after(before).up_to(last)
        one, other = one.after(last) or next(a, None), other.after(last) or next(b, None)


def _aligned(pair: tuple[StepBlock, StepBlock]) -> _Aligned:
    a, b = map(_with_skipped, pair)
    shared, of_a, of_b = _shared_columns(a.names, b.names)
    in_both = a.present[:, of_a] & b.present[:, of_b]
    tables = np.where(in_both, a.values[:, of_a], 0), np.where(in_both, b.values[:, of_b], 0)
    return _Aligned(a.first_step, shared, *tables, in_both)


def _with_skipped(block: StepBlock) -> StepBlock:
    """Only skipped steps record `skipped`, so this adds a column with 0 for the others."""
    steps, values = block.column(names.SKIPPED)
    skipped = np.zeros(len(block))
    skipped[steps - block.first_step] = values
    return replace(
        block,
        names=(*block.names, names.SKIPPED),
        values=np.column_stack([block.values, skipped]),
        present=np.column_stack([block.present, np.ones(len(block), bool)]),
    )


@functools.lru_cache(maxsize=8)
def _shared_columns(
    a: tuple[str, ...], b: tuple[str, ...]
) -> tuple[tuple[str, ...], list[int], list[int]]:
    """If a name occurs twice, as `_with_skipped` may make it, its last column counts."""
    of_a, of_b = ({name: column for column, name in enumerate(own)} for own in (a, b))
    shared = tuple(name for name in of_a if name in of_b and is_compared(name))
    return shared, [of_a[name] for name in shared], [of_b[name] for name in shared]


def _with_findings(found: HistoryDiff, table: _Aligned, measured_at: dict[str, int]) -> HistoryDiff:
    differences = _relative_differences(table)
    is_beyond = differences > found.tolerance
    is_of_layer = np.array([bool(layer_of(name)) for name in table.names])

    def first(cells: _Mask) -> Parting | None:
        return _parting(table, differences, cells, measured_at) if cells.any() else None

    if not found.first_beyond:
        beyond = first(is_beyond)
        before = differences[: beyond.step - table.first_step if beyond else None]
        largest = float(before.max(initial=found.largest_before))
        found = replace(found, first_beyond=beyond, largest_before=largest)
    return replace(
        found,
        first_inexact=found.first_inexact or first(differences > 0),
        first_in_layer=found.first_in_layer or first(is_beyond & is_of_layer),
    )


def _relative_differences(table: _Aligned) -> _Table:
    """Two NaNs are alike, and one is infinitely far from any number."""
    a, b = table.a, table.b
    is_finite = np.isfinite(a) & np.isfinite(b)
    sizes = np.where(is_finite, np.maximum(abs(a), abs(b)), 0)
    floors = np.zeros_like(sizes)
    families = np.array([name.partition("/")[0] for name in table.names])
    floors[:, ~np.isin(families, [*NORMS, names.LEARNING_RATE])] = SMALLEST_SCALE
    for family in NORMS:
        of_layers = (families == family) & np.array([name != family for name in table.names])
        largest = sizes[:, of_layers].max(axis=1, keepdims=True, initial=0)
        floors[:, of_layers] = SMALLEST_LAYER_SHARE * largest
    with np.errstate(all="ignore"):
        differences = np.where(is_finite, abs(a - b) / np.maximum(sizes, floors), np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, differences)


def _parting(
    table: _Aligned, differences: _Table, cells: _Mask, measured_at: dict[str, int]
) -> Parting:
    row = int(cells.any(axis=1).argmax())
    columns = table.names, table.a[row].tolist(), table.b[row].tolist(), differences[row].tolist()
    readings = [
        Reading(name, layer_of(name), a, b, difference)
        for name, a, b, difference, is_chosen in zip(*columns, cells[row], strict=True)
        if is_chosen
    ]
    readings.sort(key=lambda reading: (_STAGES.index(_stage(reading.name)), -reading.difference))
    previous = (measured_at | _last_measured(table, row)).get(readings[0].name, 0)
    return Parting(table.first_step + row, _stage(readings[0].name), readings, previous)


def _last_measured(table: _Aligned, rows: int) -> dict[str, int]:
    """The last step at which both have each metric, within the table's first rows."""
    steps = np.arange(table.first_step, table.first_step + rows)[:, None]
    last = (table.in_both[:rows] * steps).max(axis=0, initial=0).tolist()
    return {name: step for name, step in zip(table.names, last, strict=True) if step}


def _stage(name: str) -> Stage:
    family = name.partition("/")[0]
    if family == names.EVAL:
        return "start" if name.startswith(f"{names.EVAL_INITIAL}/") else "evaluation"
    if family == names.GRAD_NORM:
        return "backward"
    return "update" if family in _OF_UPDATE else "forward"
