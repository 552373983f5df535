"""What tracing the loss tells about the model: which leaves train, and how the loss is called."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from quadriga.train.analysis.loss_growth import UNKNOWN, LossGrowth, loss_growth
from quadriga.train.core.errors import TaskError, definition_of, last_line_of
from quadriga.train.core.norms import is_inexact
from quadriga.train.core.task import Task
from quadriga.train.core.tree_paths import group_by_layer, matching, natural_order
from quadriga.train.data.sources.base import Source
from quadriga.train.models.layout import Leaves, ModelLayout
from quadriga.train.planning.init import InitialModel
from quadriga.train.planning.objective import Batch, Objective
from quadriga.train.planning.tracing import LossTrace, parameters_written, trace_loss
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec


@dataclass(frozen=True)
class ModelPlan:
    layout: ModelLayout
    objective: Objective
    trace: LossTrace
    trained: tuple[str, ...]
    frozen: frozenset[str]
    loss_growth: LossGrowth
    """How a plain loss scales with the number of examples."""

    @property
    def has_collectives(self) -> bool:
        return self.trace.axis_name is not None

    @functools.cached_property
    def layers(self) -> dict[str, list[str]]:
        """The trained leaves, grouped into the layers whose norms are reported."""
        return group_by_layer(self.trained)

    def params(self, leaves: Leaves) -> Leaves:
        return {name: leaves[name] for name in self.trained}


def plan_model(
    task: Task,
    spec: JobSpec,
    initial: InitialModel,
    source: Source,
    sample_of: Callable[[int, ModelLayout], Batch],
    microbatch_size: int,
    data_parallel: int,
) -> tuple[ModelPlan, int, Batch]:
    """Traces the loss on `sample_of(size, layout)`, and again whenever that changes the setup.

    Also returns the microbatch size, which a loss with collectives decides, and the last sample.
    """
    leaves, size = initial.leaves, microbatch_size
    frozen = _frozen_leaves(task, spec, initial.layout)
    layout = initial.layout.with_frozen(frozen)
    candidates = [name for name in layout.parameters if name not in frozen]
    _check_parameters(task, layout, leaves, candidates)

    def trace_with(size: int, layout: ModelLayout) -> tuple[Batch, Objective, LossTrace]:
        sample = sample_of(size, layout)  # First, since some sources learn their fields by reading.
        objective = Objective(task.loss, layout, source.fields, spec.precision)
        trace = trace_loss(
            task, objective, leaves, sample, data_parallel, train=True, differentiate=candidates
        )
        return sample, objective, trace

    sample, objective, trace = trace_with(size, layout)
    # Only a trace tells which parts train, and so which of them leave evaluation mode.
    training = layout.with_modes_for(_trained(layout, candidates, trace))
    if training.kept_flags != layout.kept_flags:
        # A model that cannot run in training mode, say for lack of a key, stays as it is.
        with contextlib.suppress(*([] if layout.comes_from_fit else [ValueError, RuntimeError])):
            sample, objective, trace = trace_with(size, training)
            layout = training
    if trace.axis_name:
        _check_collectives(task, spec, data_parallel)
        if spec.batch_size // size != data_parallel:
            size = spec.batch_size // data_parallel
            sample, objective, trace = trace_with(size, layout)
    axis_env = [(trace.axis_name, data_parallel)] if trace.axis_name else []
    if written := parameters_written(objective, leaves, sample, axis_env):
        layout = layout.with_overwritten(written)
        sample, objective, trace = trace_with(size, layout)
    growth = UNKNOWN
    if trace.is_plain:
        loss = objective.as_returned
        growth = loss_growth(loss, leaves, sample, axis_env, spec.batch_size, train=True)
        if not (growth.is_mean or growth.is_sum):
            weighted = replace(objective, seeks_denominator=True)
            retrace = functools.partial(
                trace_loss, task, weighted, leaves, sample, data_parallel, train=True
            )
            if not retrace().is_plain:
                objective, trace = weighted, retrace(differentiate=candidates)
    trained = tuple(sorted(_trained(layout, candidates, trace), key=natural_order))
    if not trained:
        raise TaskError(
            f"{last_line_of(task.loss)}: no gradient reaches any parameter. Compute the loss "
            "from the model that it is given, and not under stop_gradient or argmax."
        )
    if frozen:
        # These may be stored narrow, and are then widened again in the backward pass. It must not
        # matter where they came from, since a resume or a fork need not name `init_from` again.
        trace = trace._replace(has_remat=True)
    return ModelPlan(layout, objective, trace, trained, frozen, growth), size, sample


def untraced_layout(task: Task, spec: JobSpec, layout: ModelLayout) -> ModelLayout:
    """Sets the layout up without tracing, as if a gradient reached all that is not frozen."""
    frozen = _frozen_leaves(task, spec, layout)
    return layout.with_frozen(frozen).with_modes_for(set(layout.parameters) - frozen)


def _frozen_leaves(task: Task, spec: JobSpec, layout: ModelLayout) -> frozenset[str]:
    names, aliases = layout.dtypes.keys(), layout.aliases()
    for name in sorted({*task.copies, *task.copies.values()} - names):
        raise TaskError(
            f"{task.defined_at}: copies names {name!r}, which the model lacks. "
            "`quadriga check` lists its leaves."
        )
    matches = (matching(glob, names, "freeze", aliases) for glob in (*task.freeze, *spec.freeze))
    return frozenset(task.copies).union(*matches)


def _trained(layout: ModelLayout, candidates: Iterable[str], trace: LossTrace) -> list[str]:
    state = trace.result.changed.keys() - layout.overwritten
    return [name for name in candidates if name in trace.reached and name not in state]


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
