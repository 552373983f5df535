"""Evaluation that counts each example once: whole microbatches, then the rest unpadded."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.cpu_bfloat16 import keeping_bfloat16
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.core.metrics import Metric
from quadriga.train.core.narrow_weights import widening_at_use
from quadriga.train.core.task import Task, eval_label
from quadriga.train.data.fields import HostBatch
from quadriga.train.data.loader import DataLoader, ModelAt, lay_out
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import open_source
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.fsdp import WeightGatherer
from quadriga.train.parallel.mesh import DeviceMesh
from quadriga.train.planning.init import computed_model
from quadriga.train.planning.objective import Batch, LossResult, Objective
from quadriga.train.planning.parallel_plan import DEFAULT_AXIS, ParallelPlan
from quadriga.train.planning.sharding_rules import ParallelDims, Partition
from quadriga.train.planning.tracing import as_only_device
from quadriga.train.step.program_cache import ProgramCache
from quadriga.wire import metric_names as names

T = TypeVar("T")

Metrics = dict[str, Metric]
_Read = Callable[[Sequence[int]], list[HostBatch]]
"""Reads the microbatches that have these indices."""

_ROLLOUT_EXAMPLES = 64
"""A host makes this many examples at once in evaluation, or as many as for a step."""


class EvalBatch(NamedTuple):
    """What one call evaluates: up to one microbatch per device, or the remainder on all."""

    microbatches: range
    is_remainder: bool


def eval_batches(examples: int, size: int, devices: int, *, collectives: bool) -> list[EvalBatch]:
    """A loss with collectives needs every device, so its remainder is all of the last batch."""
    whole = examples // size
    if collectives:
        whole -= whole % devices
    full = [EvalBatch(range(i, min(i + devices, whole)), False) for i in range(0, whole, devices)]
    rest = range(whole, -(-examples // size))
    return [*full, EvalBatch(rest, True)] if rest else full


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _EvalOutput:
    metric_parts: jax.Array
    """A row for each device, with the leaves of its metrics."""
    collected: dict[str, Any]
    """Arrays of shape [device, example, ...]."""
    should_stop: jax.Array
    structure: Any = field(metadata={"static": True})


class EvalCall(NamedTuple):
    """What one call gave."""

    metrics: list[Metrics]
    """By microbatch."""
    collected: dict[str, Any]
    """Arrays with a row for each example."""
    should_stop: bool
    """Whether any host asked to stop."""


class Measured(NamedTuple):
    """The result of evaluating data: the metrics' values, and the rows of each `Collect`."""

    values: dict[str, float]
    outputs: dict[str, Any]

    @staticmethod
    def of(calls: Sequence[EvalCall]) -> "Measured":
        metrics = merge_in_order([microbatch for call in calls for microbatch in call.metrics])
        outputs = jax.tree.map(lambda *rows: np.concatenate(rows), *(c.collected for c in calls))
        return Measured(values_of(metrics), outputs)


def measured(by_set: Mapping[str, Measured]) -> Measured:
    """Joins the results of evaluation sets, each under its name."""
    joined = Measured({}, {})
    for name, (values, outputs) in by_set.items():
        joined.values.update(under_set(name, values))
        joined.outputs.update({name: outputs} if name else outputs)
    return joined


def under_set(name: str, metrics: Mapping[str, T]) -> dict[str, T]:
    """Turns eval/loss into eval/NAME/loss, unless the set's name is empty."""
    return {n.replace("/", f"/{name}/", 1) if name else n: value for n, value in metrics.items()}


class Evaluator:
    def __init__(
        self,
        objective: Objective,
        loader: DataLoader,
        mesh: DeviceMesh,
        has_collectives: bool,
        name: str = "",
        *,
        collects: bool = False,
        programs: ProgramCache | None = None,
    ) -> None:
        """`name` is the evaluation set's. `Collect` is computed if it `collects`, or the data is
        `Precomputed`."""
        self._label = eval_label(name)
        self._collects = collects or loader.source.precomputed_field is not None
        self.loader, self._objective, self._mesh = loader, objective, mesh
        size, devices = loader.microbatching.microbatch_size, loader.microbatching.devices
        examples = loader.source.size or 0
        self.batches = eval_batches(examples, size, devices, collectives=has_collectives)
        self._whole = self._compile(None)
        self._remainder = self._compile(mesh.plan.axis_name if has_collectives else None)
        if programs:
            self._whole = programs.traced(self._label, self._whole, mesh.options)
            self._remainder = programs.traced(f"rest {self._label}", self._remainder, mesh.options)

    def run(
        self,
        leaves: Leaves,
        step: int,
        model_at: ModelAt | None = None,
        wants_stop: Callable[[], bool] = bool,
        read_threads: int = 1,
        *,
        on_every_host: bool = False,
    ) -> Iterator[EvalCall]:
        """Only the first host gets what is collected, unless it is wanted `on_every_host`."""
        loader, ranks = self.loader, self._mesh.data_ranks
        read_microbatches: _Read = functools.partial(loader.microbatches, step, model_at=model_at)
        if loader.source.is_rollout:
            due = [index for batch in self.batches for index in _read_for(batch, ranks)]
            read_microbatches = _ReadAhead(read_microbatches, due, loader.microbatching, len(ranks))
        read = functools.partial(_rows_of, read_microbatches, self._label, ranks)
        previous = None
        keeps_rows = on_every_host or self._mesh.devices[0].process_index == jax.process_index()
        with contextlib.closing(loader.ahead(read, self.batches, read_threads)) as reads:
            for batch, rows in zip(self.batches, reads, strict=True):
                offsets = [0 if batch.is_remainder else rank for rank in ranks]
                scalars = [(step, batch.microbatches.start + i, wants_stop()) for i in offsets]
                inputs = self._inputs(rows.result(), scalars)
                call = self._remainder if batch.is_remainder else self._whole
                running = batch, call(leaves, inputs)
                if previous:  # Read one call late, so that the devices never wait for the host.
                    yield _fetch(*previous, keeps_rows)
                previous = running
                if loader.needs_model:  # Its collectives and the next read's could deadlock.
                    jax.block_until_ready(running[1])
        if previous:
            yield _fetch(*previous, keeps_rows)

    def collect(self, leaves: Leaves, rows: HostBatch) -> dict[str, Any]:
        """Starts on one microbatch for each device. Gives arrays of [device, example, ...]."""
        inputs = self._inputs(rows, [(0, 0, False)] * len(self._mesh.data_ranks))
        return dict(self._whole(leaves, inputs).collected)

    def _inputs(self, rows: HostBatch, scalars: Sequence[tuple[int, int, bool]]) -> Any:
        """The seed is one of them, so that jobs with other seeds share the program."""
        with_seed = [(*row, self.loader.seed) for row in scalars]
        return self._mesh.shard((rows, np.array(with_seed, np.uint32).view(np.int32)))

    def _compile(self, local_axis: str | None) -> Any:
        body, mesh = functools.partial(self._evaluate, local_axis), self._mesh
        if mesh.plan.is_sharded:
            return mesh.jit(mesh.over_shards(body), donate=False)
        return mesh.data_parallel(body, donate=False)

    def _evaluate(
        self, local_axis: str | None, leaves: Leaves, inputs: tuple[Batch, jax.Array]
    ) -> _EvalOutput:
        """The loss's collectives over `local_axis` span only this device's rows."""
        plan, (microbatches, (step, index, stop, seed)) = self._mesh.plan, inputs
        batch = jax.tree.map(lambda rows: rows[0], microbatches)
        key = microbatch_key(stream_key(seed, KeyStream.EVAL_LOSS), 0, index)

        def measure(whole: Leaves) -> tuple[Metrics, dict[str, Any]]:
            def of(batch: Batch) -> tuple[Metrics, dict[str, Any]]:
                result = self._objective(whole, batch, key, step, train=False)
                return metrics_of(result), result.collected if self._collects else {}

            return as_only_device(local_axis, of, batch)

        gather = WeightGatherer(plan.partitions, plan.axis_name, frees=False)
        precision, dtypes = self._objective.precision, self._objective.layout.dtypes
        run = functools.partial(widening_at_use, functools.partial(gather, measure), leaves, dtypes)
        metrics, collected = keeping_bfloat16(run, precision, leaves)
        parts, structure = jax.tree.flatten(metrics)
        own = jnp.array(parts, jnp.float32), collected
        rows, collected = jax.lax.all_gather(own, plan.data_axes)
        return _EvalOutput(rows, collected, jax.lax.pmax(stop, plan.data_axes), structure)


def single_device_evaluator(task: Task, microbatch_size: int) -> tuple[Evaluator, Leaves]:
    """For measuring a task's initial model on its `train_data`, with no plan to train it."""
    layout, leaves, *_ = computed_model(task, seed=0)
    source, batching = open_source(task, "train_data"), Microbatching(microbatch_size, 1, 1)
    loader, mesh = DataLoader(source, 0, batching, train=False), one_device_mesh(leaves, batching)
    return Evaluator(Objective(task.loss, layout, source.fields), loader, mesh, False), leaves


def one_device_mesh(
    leaves: Leaves, batching: Microbatching, axis: str = DEFAULT_AXIS
) -> DeviceMesh:
    partitions = {name: Partition(leaf.shape) for name, leaf in leaves.items()}
    plan = ParallelPlan("shard_map", ParallelDims(1, 1, 1), batching, partitions, axis)
    return DeviceMesh(plan, jax.devices()[:1])


def merge_in_order(by_microbatch: list[Metrics]) -> Metrics:
    """Adds up in float64 and in order, so that the result does not depend on the devices."""

    def merge(metrics: list[Metric]) -> Any:
        reduce = np.sum if metrics[0].additive else np.max
        return jax.tree.map(lambda *parts: reduce(np.array(parts, np.float64)), *metrics)

    return {name: merge([metrics[name] for metrics in by_microbatch]) for name in by_microbatch[0]}


def values_of(metrics: Metrics) -> dict[str, float]:
    with np.errstate(all="ignore"):
        return {name: float(metric.compute()) for name, metric in metrics.items()}


def metrics_of(result: LossResult) -> Metrics:
    return {names.EVAL_LOSS: result.loss} | {f"{names.EVAL}/{n}": m for n, m in result.aux.items()}


class _ReadAhead:
    """Makes a rollout's microbatches many at a time, since a model makes a few no faster."""

    def __init__(self, read: _Read, due: Sequence[int], sizes: Microbatching, ranks: int) -> None:
        self._read, self._due = read, sorted(set(due))
        self._count = max(_ROLLOUT_EXAMPLES // sizes.microbatch_size, ranks * sizes.per_device)
        self._made: dict[int, HostBatch] = {}

    def __call__(self, indices: Sequence[int]) -> list[HostBatch]:
        if not self._made.keys() >= set(indices):
            kept = {index: self._made[index] for index in indices if index in self._made}
            new = [index for index in self._due if index >= indices[0] and index not in kept]
            new = new[: max(self._count, len(indices))]
            self._made = kept | dict(zip(new, self._read(new), strict=True))
        return [self._made[index] for index in indices]


def _read_for(batch: EvalBatch, ranks: range) -> range:
    """A host whose devices all get padding still reads one microbatch, for its shapes."""
    if batch.is_remainder:
        return batch.microbatches
    return batch.microbatches[ranks.start : ranks.stop] or batch.microbatches[:1]


def _rows_of(read: _Read, label: str, ranks: range, batch: EvalBatch) -> HostBatch:
    rows = read(_read_for(batch, ranks))
    if batch.is_remainder:
        rows = [jax.tree.map(lambda *xs: np.concatenate(xs), *rows)] * len(ranks)
    return lay_out(rows, rows[0], len(ranks), 1, label)


def _fetch(batch: EvalBatch, output: _EvalOutput, keeps_rows: bool) -> EvalCall:
    count = 1 if batch.is_remainder else len(batch.microbatches)
    metrics = [output.structure.unflatten(row) for row in np.asarray(output.metric_parts)[:count]]
    collected = output.collected if keeps_rows else {}
    rows = jax.tree.map(lambda by_device: np.concatenate(np.asarray(by_device)[:count]), collected)
    return EvalCall(metrics, rows, bool(output.should_stop))
