"""Everything that is decided, and checked, before the first step."""

import contextlib
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import jax

from quadriga.train.analysis.loss_growth import UNKNOWN, LossGrowth, loss_growth
from quadriga.train.core.binding import parameter_names
from quadriga.train.core.errors import TaskError, definition_of, explained, last_line_of
from quadriga.train.core.norms import is_inexact
from quadriga.train.core.task import Task
from quadriga.train.core.tree_paths import group_by_layer, matching, natural_order
from quadriga.train.data.loader import DataLoader, ModelAt
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import HostBatch, Source, open_source
from quadriga.train.models.layout import Leaves, ModelLayout
from quadriga.train.planning.init import InitialModel, computed_model, traced_model
from quadriga.train.planning.objective import Objective, is_plain
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.sharding_rules import (
    ParallelDims,
    Partition,
    model_partitions,
    parallel_dims,
    tensor_axes,
)
from quadriga.train.planning.tracing import (
    KeptTracerError,
    LossTrace,
    parameters_written,
    trace_loss,
)
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec

DEFAULT_AXIS = "data"
HOSTS_AXIS = "hosts"


@dataclass(frozen=True)
class Plan:
    task: Task
    spec: JobSpec
    layout: ModelLayout
    objective: Objective
    microbatching: Microbatching
    dims: ParallelDims
    partitions: dict[str, Partition]
    """How each leaf of the model lies on the devices."""
    train_source: Source
    eval_source: Source | None
    sample: HostBatch
    """One microbatch of the first step."""
    trace: LossTrace
    trained: tuple[str, ...]
    frozen: frozenset[str]
    loss_growth: LossGrowth = UNKNOWN
    """How a plain loss follows the number of examples."""

    @property
    def axis_name(self) -> str:
        return self.trace.axis_name or self.task.axis_name or DEFAULT_AXIS

    @property
    def is_fsdp(self) -> bool:
        return self.spec.parallelism.strategy == "fsdp"

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices take different microbatches."""
        has_copies = self.is_fsdp and self.dims.copies > 1
        return (HOSTS_AXIS, self.axis_name) if has_copies else (self.axis_name,)

    @functools.cached_property
    def update_rule(self) -> UpdateRule:
        return UpdateRule(self.task, self.spec, self.layout, self.trace, self.partitions)

    @property
    def flops_per_step(self) -> float:
        if self.task.flops_per_example:
            return self.task.flops_per_example * self.microbatching.batch_size
        return self.trace.flops * self.microbatching.microbatches

    @property
    def has_collectives(self) -> bool:
        return self.trace.axis_name is not None

    @functools.cached_property
    def layers(self) -> dict[str, list[str]]:
        return group_by_layer(self.trained)

    @property
    def measures_noise(self) -> bool:
        samples = self.microbatching.per_device if self.is_fsdp else self.microbatching.microbatches
        return samples > 1 and not self.has_collectives and self.spec.diagnostics_every > 0

    @property
    def train_loader(self) -> DataLoader:
        return DataLoader(self.train_source, self.spec.seed, self.microbatching, train=True)

    @property
    def eval_loader(self) -> DataLoader | None:
        if self.eval_source is None:
            return None
        return DataLoader(self.eval_source, self.spec.seed, self.microbatching, train=False)

    def params(self, leaves: Leaves) -> Leaves:
        return {name: leaves[name] for name in self.trained}


def make_plan(
    task: Task,
    spec: JobSpec,
    devices: int,
    *,
    microbatch_size: int | None = None,
    own_devices: range | None = None,
    needs_values: bool = True,
    saved_names: Collection[str] | None = None,
) -> tuple[Plan, InitialModel]:
    """The plan and the initial model. Raises TaskError for a task that breaks the contract.

    `microbatch_size` is the size that the job started with, and `own_devices` are this host's.
    Without `needs_values`, `init` is only traced if it can be, as for a sharded job.
    `saved_names` are the model's leaves in the checkpoint that the job goes on from.
    """
    own = own_devices or range(devices)
    dims = parallel_dims(spec.parallelism, devices, len(own))
    plan_for = functools.partial(_plan, task, spec, dims, microbatch_size, own.start // dims.tensor)
    with explained():
        is_enough = not needs_values or spec.parallelism.is_sharded or task.weights
        if is_enough and not _data_takes_model(task, spec):
            # An init that hands arrays to its loss behind the model's back must really run.
            with contextlib.suppress(jax.errors.UnexpectedTracerError, KeptTracerError):
                if traced := traced_model(task, spec.seed, saved_names):
                    return plan_for(traced), traced
        computed = computed_model(task, spec.seed, saved_names, on_host=spec.parallelism.is_sharded)
        return plan_for(computed), computed


def _plan(
    task: Task,
    spec: JobSpec,
    dims: ParallelDims,
    microbatch_size: int | None,
    first_slot: int,
    initial: InitialModel,
) -> Plan:
    leaves, width = initial.leaves, dims.width
    frozen = frozen_leaves(spec, initial.layout)
    layout = initial.layout.with_frozen(frozen)
    candidates = [name for name in layout.parameters if name not in frozen]
    _check_parameters(task, layout, leaves, candidates)
    source = open_source(task, "train_data")

    def try_size(
        size: int, layout: ModelLayout
    ) -> tuple[Microbatching, HostBatch, Objective, LossTrace]:
        microbatching = Microbatching(size, spec.batch_size // size, width, spec.deterministic)
        own_first = min(first_slot * microbatching.per_device, microbatching.microbatches - 1)
        reader = DataLoader(source, spec.seed, microbatching, train=True)
        sample = reader.microbatch(1, own_first, model_for_data(layout, leaves))
        objective = Objective(task.loss, layout, source.fields, spec.precision)
        trace = trace_loss(
            task, objective, leaves, sample, width, train=True, differentiate=candidates
        )
        return microbatching, sample, objective, trace

    size = spec.microbatch_size or microbatch_size or default_microbatch_size(spec, width)
    microbatching, sample, objective, trace = try_size(size, layout)
    # Only a trace tells which parts train, and so which of them leave evaluation mode.
    training = layout.with_modes_for(_trained(layout, candidates, trace))
    if training.kept_flags != layout.kept_flags:
        # A model that cannot run in training mode, as for want of a key, was not meant to.
        with contextlib.suppress(*([] if layout.comes_from_fit else [ValueError, RuntimeError])):
            microbatching, sample, objective, trace = try_size(size, training)
            layout = training
    if trace.axis_name:
        _check_collectives(task, spec, width)
        if microbatching.microbatches != width:
            microbatching, sample, objective, trace = try_size(spec.batch_size // width, layout)
    axis_env = [(trace.axis_name, width)] if trace.axis_name else []
    if written := parameters_written(objective, leaves, sample, axis_env):
        layout = layout.with_overwritten(written)
        microbatching, sample, objective, trace = try_size(microbatching.microbatch_size, layout)
    growth = UNKNOWN
    if is_plain(trace.result.loss):
        growth = loss_growth(
            objective.as_returned, leaves, sample, axis_env, spec.batch_size, train=True
        )
        if not (growth.is_mean or growth.is_sum):
            weighted = Objective(
                task.loss, layout, source.fields, spec.precision, seeks_denominator=True
            )
            retrace = functools.partial(
                trace_loss, task, weighted, leaves, sample, width, train=True
            )
            if not is_plain(retrace().result.loss):
                objective, trace = weighted, retrace(differentiate=candidates)
    trained = _trained(layout, candidates, trace)
    if not trained:
        raise TaskError(
            f"{last_line_of(task.loss)}: no gradient reaches any parameter. Compute the loss "
            "from the model that it is given, and not under stop_gradient or argmax."
        )
    rules = spec.parallelism.tensor_rules
    axes = tensor_axes(rules, layout.annotated_axes, leaves) if dims.tensor > 1 else {}
    return Plan(
        task=task,
        spec=spec,
        layout=layout,
        objective=objective,
        microbatching=microbatching,
        dims=dims,
        partitions=model_partitions(leaves, dims, axes, trace.result.changed),
        train_source=source,
        eval_source=_eval_source(task, spec),
        sample=sample,
        trace=trace,
        trained=tuple(sorted(trained, key=natural_order)),
        frozen=frozen,
        loss_growth=growth,
    )


def frozen_leaves(spec: JobSpec, layout: ModelLayout) -> frozenset[str]:
    names, aliases = layout.dtypes.keys(), layout.aliases()
    return frozenset(
        n for pattern in spec.freeze for n in matching(pattern, names, "freeze", aliases)
    )


def untraced_layout(spec: JobSpec, layout: ModelLayout) -> ModelLayout:
    """The layout as a plan would set it up, if a gradient reached all that is not frozen."""
    frozen = frozen_leaves(spec, layout)
    return layout.with_frozen(frozen).with_modes_for(set(layout.parameters) - frozen)


def _trained(layout: ModelLayout, candidates: Iterable[str], trace: LossTrace) -> list[str]:
    state = trace.result.changed.keys() - layout.overwritten
    return [name for name in candidates if name in trace.reached and name not in state]


def model_for_data(layout: ModelLayout, leaves: Leaves) -> ModelAt:
    return functools.partial(layout.assemble, leaves, train=False)


def default_microbatch_size(spec: JobSpec, width: int) -> int:
    is_sized = spec.resources.is_sized
    return spec.batch_size // (
        spec.resources.most // spec.parallelism.tensor if is_sized else width
    )


def _data_takes_model(task: Task, spec: JobSpec) -> bool:
    for data in (task.train_data, task.eval_data):
        if callable(data) and not hasattr(data, "__len__") and "model" in parameter_names(data):
            if spec.parallelism.strategy == "fsdp":
                raise TaskError(
                    f"{definition_of(data)}: the data function takes `model`, which no host has "
                    "under fsdp. Use the strategy shard_map."
                )
            return True
    return False


def _check_parameters(
    task: Task, layout: ModelLayout, leaves: Leaves, candidates: Iterable[str]
) -> None:
    place = last_line_of(task.init)
    for name in candidates if layout.parameters else leaves:
        if not is_inexact(leaves[name]):
            raise TaskError(
                f"{place}: the parameter {name} is {leaves[name].dtype}, and integer parameters "
                "have no gradient. Make it floating point: 0.0 for 0, or .astype(jnp.float32)."
            )
    if not layout.parameters:
        raise TaskError(
            f"{place}: init returns no floating-point parameters. Return an NNX module with "
            "nnx.Param, Linen variables, an Equinox module with arrays, or a pytree of float "
            "arrays (0.0, not the integer 0)."
        )
    if not candidates:
        raise InputError("freeze matches every parameter, which leaves nothing to train.")


def _check_collectives(task: Task, spec: JobSpec, devices: int) -> None:
    why = (
        f"{definition_of(task.loss)}: the loss calls a collective, which must span the whole "
        "batch, so the job has one microbatch per device."
    )
    if spec.microbatch_size or spec.deterministic:
        key = "microbatch_size" if spec.microbatch_size else "deterministic"
        raise TaskError(f"{why} Remove {key} from the job, or the collective from the loss.")
    if spec.parallelism.within_host:
        raise TaskError(f"{why} Remove parallelism.within_host, which would confine it to a host.")
    if spec.resources.fewest != spec.resources.most or spec.batch_size % devices:
        raise TaskError(f"{why} Set resources.devices to one number that divides batch_size.")


def _eval_source(task: Task, spec: JobSpec) -> Source | None:
    if task.eval_data is None:
        if spec.checkpoint.best:
            raise TaskError(f"{task.defined_at}: checkpoint.best needs the task's eval_data.")
        return None
    source = open_source(task, "eval_data")
    if source.size is None and not task.eval_size:
        raise TaskError(
            f"{task.defined_at}: eval_data is a function, which has no end. "
            "Add eval_size=N, the number of examples to evaluate."
        )
    source.size = min(size for size in (source.size, task.eval_size) if size)
    return source
