"""Everything that is decided, and checked, before the first step."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import jax

from quadriga.train.core.arithmetic import Arithmetic
from quadriga.train.core.binding import parameter_names
from quadriga.train.core.errors import explained
from quadriga.train.core.mixture import sources_read
from quadriga.train.core.task import Task, eval_label
from quadriga.train.data.fields import HostBatch
from quadriga.train.data.loader import DataLoader, ModelAt
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.padding import Padding
from quadriga.train.data.position import START, Position
from quadriga.train.data.sources import open_source
from quadriga.train.data.sources.base import Source
from quadriga.train.models.layout import Leaves, ModelLayout
from quadriga.train.planning.epochs import in_steps
from quadriga.train.planning.eval_sets import open_eval_sets
from quadriga.train.planning.hyperparameters import compiled_settings
from quadriga.train.planning.init import InitialModel, computed_model, traced_model
from quadriga.train.planning.lengths import flops_by_length, padded_evaluation, training_padding
from quadriga.train.planning.model_plan import ModelPlan, plan_model
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.parallel_plan import DEFAULT_AXIS, ParallelPlan
from quadriga.train.planning.sharding_rules import ParallelDims, model_partitions, parallel_dims
from quadriga.train.planning.stream_batches import suspecting_batches
from quadriga.train.planning.tracing import KeptTracerError
from quadriga.wire.jobs.spec import JobSpec


@dataclass(frozen=True)
class DataPlan:
    train: DataLoader
    eval_sets: dict[str, DataLoader]
    """By name, which is empty for the task's `eval_data`."""
    sample: HostBatch
    """One microbatch of the first step. Every other must have the same shapes and types.

    Ragged fields have the longest of the task's lengths, which takes the most memory.
    """
    flops_by_length: dict[int, int]
    """A microbatch's FLOPs at each of those lengths."""


@dataclass(frozen=True)
class Plan:
    """The parts of a job's plan. Code that needs only some of them is handed only those."""

    task: Task
    spec: JobSpec
    """It has `steps`, even if the job gave `epochs`."""
    model: ModelPlan
    data: DataPlan
    parallel: ParallelPlan
    update_rule: UpdateRule

    @property
    def trained_numbers(self) -> int:
        return sum(math.prod(self.parallel.partitions[name].shape) for name in self.model.trained)

    @property
    def returned_layout(self) -> ModelLayout:
        """That of the model which `on_eval` and `fit`'s caller get.

        A built-in task's model casts its weights as it uses them, so none of them is widened.
        """
        return self.model.layout.with_frozen(()) if self.task.weights_dtype else self.model.layout

    @property
    def examples(self) -> int:
        """How many examples the job has taken by its last step."""
        return self.data.train.origin.examples_by(self.spec.steps, self.spec.batch_size)

    @property
    def epochs(self) -> float | None:
        size = self.data.train.source.size
        return self.examples / size if size else None

    @property
    def flops_per_step(self) -> float:
        """For a task with `lengths`, that of the longest."""
        return self.flops_at(None)

    def flops_at(self, length: int | None) -> float:
        if self.task.flops_per_example:
            return self.task.flops_per_example * self.spec.batch_size
        flops = self.data.flops_by_length[length] if length else self.model.trace.flops
        return flops * self.parallel.microbatching.microbatches

    @property
    def measures_noise(self) -> bool:
        """The gradient noise scale needs at least two independent gradients in a step."""
        batching = self.parallel.microbatching
        samples = batching.per_device if self.parallel.is_fsdp else batching.microbatches
        return samples > 1 and not self.model.has_collectives and self.spec.diagnostics_every > 0

    def evaluates_at(self, step: int) -> bool:
        is_scheduled = self.spec.eval_every is not None and step % self.spec.eval_every == 0
        return self.task.evaluates and (is_scheduled or step == self.spec.steps)


def make_plan(
    task: Task,
    spec: JobSpec,
    devices: int,
    *,
    microbatch_size: int | None = None,
    own_devices: range | None = None,
    needs_values: bool = True,
    saved_names: Collection[str] | None = None,
    origin: Position = START,
    compute_model: Callable[..., InitialModel] = computed_model,
) -> tuple[Plan, InitialModel]:
    """Plans a job and makes its initial model. Raises TaskError if the task breaks the contract.

    `microbatch_size` is the size that the job started with, and `own_devices` are this host's.
    Without `needs_values`, `init` is only traced if it can be, as for a sharded job.
    `saved_names` are the model's leaves in the checkpoint that the job goes on from, and
    `origin` is its place in the data.
    """
    own = own_devices or range(devices)
    dims = parallel_dims(spec.parallelism, devices, len(own))
    first_data_rank = own.start // dims.tensor

    def plan_for(initial: InitialModel) -> Plan:
        source = open_source(task, "train_data")
        with contextlib.ExitStack() as on_error, suspecting_batches(source):
            for stream in source.streams.values():
                on_error.callback(stream.close)
            plan = _plan(
                task, spec, dims, microbatch_size, first_data_rank, origin, source, initial
            )
            on_error.pop_all()
        return plan

    with explained():
        tracing_suffices = not needs_values or spec.parallelism.is_sharded or task.weights
        if tracing_suffices and not _is_planned_with_the_model(task):
            # An init that shares arrays with the loss through a global or a cache has to be run.
            with contextlib.suppress(jax.errors.UnexpectedTracerError, KeptTracerError):
                if traced := traced_model(task, spec.seed, saved_names):
                    return plan_for(traced), traced
        computed = compute_model(task, spec.seed, saved_names, on_host=spec.parallelism.is_sharded)
        return plan_for(computed), computed


def _plan(
    task: Task,
    spec: JobSpec,
    dims: ParallelDims,
    microbatch_size: int | None,
    first_data_rank: int,
    origin: Position,
    source: Source,
    initial: InitialModel,
) -> Plan:
    spec = in_steps(spec, source.size, origin)

    padding: Padding | None = None
    loader_of = functools.partial(DataLoader, seed=spec.seed, arithmetic=arithmetic_of(spec))

    def loader_for(size: int, start: Position = START) -> DataLoader:
        count = spec.batch_size // size
        batching = Microbatching(size, count, dims.data_parallel, spec.deterministic)
        return loader_of(source, microbatching=batching, train=True, origin=start, padding=padding)

    def sample_of(size: int, layout: ModelLayout) -> HostBatch:
        """Reads this host's own first microbatch, so that no host reads another's examples."""
        nonlocal padding
        model_at = model_for_data(layout, initial.leaves)
        padding = padding or training_padding(task, loader_for(size), model_at)
        loader = loader_for(size).at_length(padding.lengths[-1] if padding else None)
        batching = loader.microbatching
        index = min(first_data_rank * batching.per_device, batching.microbatches - 1)
        return loader.microbatch(1, index, model_at)

    size = spec.microbatch_size or microbatch_size
    size = size or default_microbatch_size(spec, dims.data_parallel)
    model, size, sample = plan_model(
        task, spec, initial, source, sample_of, size, dims.data_parallel
    )
    rules, state = spec.parallelism.tensor_rules, model.trace.result.changed
    partitions = model_partitions(initial, dims, rules, state)
    axis_name = model.trace.axis_name or task.axis_name or DEFAULT_AXIS
    train, held_out = loader_for(size, origin), open_eval_sets(task, spec)
    batching = train.microbatching
    evaluation = {n: loader_of(s, microbatching=batching, train=False) for n, s in held_out.items()}
    model_at = model_for_data(model.layout, initial.leaves)
    for name, loader in evaluation.items():
        evaluation[name] = padded_evaluation(task, loader, eval_label(name), padding, model_at)
    flops = flops_by_length(task, model, initial.leaves, sample, train)
    parallel = ParallelPlan(spec.parallelism.strategy, dims, batching, partitions, axis_name)
    rule = UpdateRule(task, compiled_settings(spec), model, partitions)
    return Plan(task, spec, model, DataPlan(train, evaluation, sample, flops), parallel, rule)


def arithmetic_of(spec: JobSpec) -> Arithmetic:
    return Arithmetic(spec.precision, spec.deterministic)


def model_for_data(layout: ModelLayout, leaves: Leaves) -> ModelAt:
    return functools.partial(layout.assemble, leaves, train=False)


def default_microbatch_size(spec: JobSpec, data_parallel: int) -> int:
    """An elastic job takes the size for its most devices, so that a resize does not change it."""
    if spec.resources.is_sized:
        data_parallel = spec.resources.most // spec.parallelism.tensor
    return spec.batch_size // data_parallel


def _is_planned_with_the_model(task: Task) -> bool:
    """Whether a data function needs the initial model's values. A Rollout has its blank."""
    return any(
        callable(data) and not hasattr(data, "__len__") and "model" in parameter_names(data)
        for data in (*sources_read(task.train_data), *task.all_eval_sets.values())
    )
