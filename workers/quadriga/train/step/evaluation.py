"""Evaluation that counts each example once: whole microbatches, then the rest unpadded."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.core.metrics import Metric
from quadriga.train.data.loader import DataLoader, ModelAt, lay_out
from quadriga.train.data.sources import HostBatch
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.fsdp import WeightGatherer
from quadriga.train.parallel.mesh import DeviceMesh
from quadriga.train.planning.objective import Batch, LossResult
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.tracing import as_only_device
from quadriga.wire import metric_names as names

Metrics = dict[str, Metric]


class Piece(NamedTuple):
    """What one call evaluates: up to one microbatch per device."""

    microbatches: range
    is_remainder: bool


def pieces(examples: int, microbatch_size: int, devices: int, *, collectives: bool) -> list[Piece]:
    """A loss with collectives needs every device, so its remainder is all of the last batch."""
    whole = examples // microbatch_size
    if collectives:
        whole -= whole % devices
    full = [Piece(range(i, min(i + devices, whole)), False) for i in range(0, whole, devices)]
    rest = range(whole, -(-examples // microbatch_size))
    return [*full, Piece(rest, True)] if rest else full


class Evaluator:
    def __init__(self, plan: Plan, reader: DataLoader, mesh: DeviceMesh) -> None:
        self._plan, self._reader, self._mesh = plan, reader, mesh
        microbatching = plan.microbatching
        self._pieces = pieces(
            reader.source.size or 0,
            microbatching.microbatch_size,
            microbatching.devices,
            collectives=plan.has_collectives,
        )
        self._calls = {alone: self._compile(alone) for alone in (False, True)}

    def _compile(self, alone: bool) -> Any:
        body = functools.partial(_evaluate, self._plan, alone)
        if self._plan.spec.parallelism.is_sharded:
            return self._mesh.jit(self._mesh.over_shards(body), donate=False)
        return self._mesh.compile(body, donate=False)

    def run(
        self, leaves: Leaves, step: int, model_at: ModelAt, wants_stop: Callable[[], bool]
    ) -> Iterator[tuple[list[Metrics], bool]]:
        """Yields each call's metrics, by microbatch, and whether any host asked to stop."""
        reader, devices = self._reader, self._mesh.data_ranks
        read = functools.partial(
            _rows_of, reader, devices, step, model_at if reader.needs_model else None
        )
        reads = reader.ahead(read, self._pieces, self._plan.task.read_threads)
        previous = None
        with contextlib.closing(reads):
            for piece, rows in zip(self._pieces, reads, strict=True):
                offsets = [0 if piece.is_remainder else device for device in devices]
                facts = [(step, piece.microbatches.start + i, wants_stop()) for i in offsets]
                work = self._mesh.shard((rows.result(), np.array(facts, np.int32)))
                running = piece, self._calls[piece.is_remainder](leaves, work)
                if previous:
                    yield _fetch(*previous)
                previous = running
        if previous:
            yield _fetch(*previous)


def _rows_of(
    reader: DataLoader, devices: range, step: int, model_at: ModelAt | None, piece: Piece
) -> HostBatch:
    if piece.is_remainder:
        parts = [reader.microbatch(step, index, model_at) for index in piece.microbatches]
        rows = [jax.tree.map(lambda *xs: np.concatenate(xs), *parts)] * len(devices)
    else:
        # A host with only spare devices still needs the shapes.
        own = piece.microbatches[devices.start : devices.stop] or piece.microbatches[:1]
        rows = [reader.microbatch(step, index, model_at) for index in own]
    return lay_out(rows, rows[0], len(devices), 1, "eval_data")


def combine(by_microbatch: list[Metrics]) -> dict[str, float]:
    """Adds up in float64 and in order, so that the result does not depend on the devices."""

    def merge(metrics: list[Metric]) -> float:
        reduce = np.sum if metrics[0].additive else np.max
        merged = jax.tree.map(lambda *parts: reduce(np.array(parts, np.float64)), *metrics)
        with np.errstate(all="ignore"):
            return float(merged.compute())

    return {name: merge([metrics[name] for metrics in by_microbatch]) for name in by_microbatch[0]}


def metrics_of(result: LossResult) -> Metrics:
    return {names.EVAL_LOSS: result.loss} | {f"{names.EVAL}/{n}": m for n, m in result.aux.items()}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Table:
    """A row per device: the parts of its metrics, then its request to stop."""

    rows: jax.Array
    structure: Any = field(metadata={"static": True})


def _evaluate(plan: Plan, alone: bool, leaves: Leaves, work: tuple[Batch, jax.Array]) -> _Table:
    per_device, (step, index, stop) = work
    batch = jax.tree.map(lambda x: x[0], per_device)
    key = microbatch_key(stream_key(plan.spec.seed, KeyStream.EVAL_LOSS), 0, index)

    def measure(whole: Leaves) -> Metrics:
        return as_only_device(
            plan.trace.axis_name if alone else None,
            lambda batch: metrics_of(plan.objective(whole, batch, key, step, train=False)),
            batch,
        )

    metrics = WeightGatherer(plan.partitions, plan.axis_name, frees=False)(measure, leaves)
    parts, structure = jax.tree.flatten(metrics)
    row = jnp.array([*parts, stop], jnp.float32)
    return _Table(jax.lax.all_gather(row, plan.data_axes), structure)


def _fetch(piece: Piece, table: _Table) -> tuple[list[Metrics], bool]:
    rows = np.asarray(table.rows)
    used = rows[: 1 if piece.is_remainder else len(piece.microbatches), :-1]
    return [table.structure.unflatten(row) for row in used], bool(rows[:, -1].any())
