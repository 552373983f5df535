"""Checks a job at its first start. It refuses wrong results, and warns of likely mistakes."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState

from quadriga.train.analysis.loss_growth import loss_growth, output_growths
from quadriga.train.checkpoints.policy import best_mode_warning
from quadriga.train.core.errors import TaskError, explained, last_line_of
from quadriga.train.core.jaxpr import contains
from quadriga.train.core.metrics import Mean
from quadriga.train.core.norms import is_inexact
from quadriga.train.core.primitives import primitive_set
from quadriga.train.core.tree_paths import is_under
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.footprint import footprint_of, require_fits_in_memory
from quadriga.train.planning.objective import Batch, examples_in
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.stream_batches import batches_warning
from quadriga.train.planning.tracing import leaves_read
from quadriga.wire.errors import listed
from quadriga.wire.jobs.spec import OptimizerSpec

_DRAWS = primitive_set("random_bits random_gamma")


def find_warnings(plan: Plan, leaves: Leaves, *, has_values: bool = True) -> list[str]:
    """Raises TaskError for what is sure to be wrong. Without `has_values` it uses only shapes."""
    if plan.model.loss_growth.is_sum:
        raise _sum_error(plan)
    if names := sorted(plan.model.objective.lost_changes):
        raise TaskError(
            f"{last_line_of(plan.task.loss)}: the loss returns a new value for {listed(names)}, "
            "but a Python number cannot change from step to step. Make it an array in init, such "
            "as jnp.int32(0)."
        )
    with explained():
        _check_statistics(plan, leaves)
        _check_after_update(plan, leaves)
    found = [*_untrained_warnings(plan, leaves), _unused_keys(plan)]
    found.append(plan.update_rule.guess_warning(plan.model.trained))
    if plan.spec.checkpoint.best:
        found.append(best_mode_warning(plan.spec.retention))
    found.append(batches_warning(plan.data.train.source, plan.spec.batch_size))
    found.append(_summed_aux(plan, leaves))
    found.append(_not_mean(plan, leaves) if has_values else None)
    return [warning for warning in found if warning]


def check_forked_optimizer(plan: Plan, parents: Mapping[str, Any]) -> None:
    """Refuses a fork that would seem to try another rate, and would repeat its parent."""
    for key, value in _ignored_keys(plan).items():
        if parents.get(key) != value:
            raise TaskError(
                f"{plan.task.defined_at}: the task has its own optimizer, so this fork's "
                f"optimizer.{key} would change nothing. Make the value a parameter of the task's "
                f"function, and fork with --set optimizer.{key}=null --set args.NAME=VALUE."
            )


def _sum_error(plan: Plan) -> TaskError:
    return TaskError(
        f"{last_line_of(plan.task.loss)}: the loss is a sum over its examples, or has a term that "
        "is, and not a mean. The result would depend on how the batch is cut among the devices. "
        "Return a .mean(), or Mean(values, weight=mask) for a masked one. The loss sees one "
        "microbatch, so dividing by batch_size makes no mean. For the scale of a sum, multiply "
        "the mean by batch_size."
    )


def _check_statistics(plan: Plan, leaves: Leaves) -> None:
    """Refuses state that evaluation reads, while training neither reads it nor keeps it current."""
    layout, changed = plan.model.layout, plan.model.trace.result.changed
    suspects = plan.model.frozen.intersection(changed) - layout.overwritten
    if not plan.task.after_update:
        trained = [layout.keys[name] for name in plan.model.trained]
        suspects |= {
            name
            for name, layer in layout.statistics.items()
            if name not in changed and any(is_under(keys, layer) for keys in trained)
        }
    axis_env = plan.parallel.axis_env
    read = functools.partial(leaves_read, plan.model.objective, leaves, plan.data.sample, axis_env)
    unread = suspects and suspects - read(train=True)
    if not (at_odds := unread and unread & read(train=False)):
        return
    if frozen := sorted(at_odds & plan.model.frozen):
        raise TaskError(
            f"{last_line_of(plan.task.loss)}: freeze holds {listed(frozen)}, which evaluation "
            "uses but training does not, so the two would normalize differently. Make that layer "
            "use its running statistics in training too, or freeze only its parameters."
        )
    raise TaskError(
        f"{last_line_of(plan.task.loss)}: evaluation uses {listed(sorted(at_odds))}, which are "
        "never updated. Return the new state third: (loss, aux, new_state)."
    )


def _check_after_update(plan: Plan, leaves: Leaves) -> None:
    if (after_update := plan.task.after_update) is None:
        return

    def call(leaves: Leaves, step: jax.Array) -> None:
        model = plan.model.layout.assemble(leaves, jax.random.key(0), train=True)
        returned = after_update(model, step)
        if jax.tree.leaves(returned) and not plan.model.layout.leaves(returned):
            raise TaskError(
                f"{last_line_of(after_update)}: what after_update returns matches no part of the "
                "model, so it would change nothing. Return the whole model, as it was given."
            )

    jax.make_jaxpr(call, axis_env=plan.parallel.axis_env)(leaves, np.int32(1))


def _untrained_warnings(plan: Plan, leaves: Leaves) -> Iterator[str]:
    model, layout = plan.model, plan.model.layout
    accounted_for = {*model.trained, *model.frozen, *model.trace.result.changed}
    if layout.holds(TrainState):
        yield (
            f"{last_line_of(plan.task.init)}: init returns a TrainState, whose `tx` and "
            "`opt_state` are not used: Quadriga applies the optimizer and keeps its state. Return "
            "the model's variables, and give the transformation as Task(optimizer=tx)."
        )
        accounted_for |= {n for n, keys in layout.keys.items() if {"opt_state", "step"} & {*keys}}
    if names := [name for name in layout.parameters if name not in accounted_for]:
        yield (
            f"{last_line_of(plan.task.loss)}: no gradient reaches {listed(names)}, so they are not "
            "trained. Use them in the loss, or list them under `freeze` if that is meant."
        )
    if layout.is_nnx or layout.is_linen:
        return
    accounted_for |= {*layout.in_equinox_modules, *layout.statistics}
    integers = [name for name, leaf in leaves.items() if not is_inexact(leaf)]
    integers += [name for name, leaf in layout.python_objects.items() if type(leaf) is int]
    if names := [name for name in integers if name not in accounted_for]:
        yield (
            f"{last_line_of(plan.task.init)}: integer leaves are not trained: {listed(names)}. "
            "To train them, make them floating point: 0.0 for 0."
        )


def _ignored_keys(plan: Plan) -> dict[str, Any]:
    """The values in the job's `optimizer` that the task's own optimizer overrules."""
    if plan.task.optimizer is None:
        return {}
    given = dataclasses.replace(plan.spec.optimizer, clip_norm=None, schedule_steps=None)
    defaults = dataclasses.asdict(OptimizerSpec())
    return {k: value for k, value in dataclasses.asdict(given).items() if value != defaults[k]}


def _unused_keys(plan: Plan) -> str | None:
    if not _ignored_keys(plan):
        return None
    return "The task has its own optimizer, so of the job's `optimizer` only clip_norm applies."


def _summed_aux(plan: Plan, leaves: Leaves) -> str | None:
    objective, size = plan.model.objective, plan.spec.batch_size
    if not objective.scalar_aux or plan.model.has_collectives:
        return None
    scalars = objective.scalars_as_returned
    growths = output_growths(scalars, leaves, plan.data.sample, [], size, train=True)
    by_name = zip(sorted(objective.scalar_aux), growths, strict=False)
    if not (names := [name for name, growth in by_name if growth.is_sum]):
        return None
    return (
        f"{last_line_of(plan.task.loss)}: aux has sums over the examples: {listed(names)}. A plain "
        "value is averaged over the microbatches, so these would depend on the number of devices. "
        "Return the values unsummed for their mean, or Sum(values) for their total."
    )


def _not_mean(plan: Plan, leaves: Leaves) -> str | None:
    """Runs the loss to see whether it is a mean, if its jaxpr did not show that."""
    is_scalar = plan.model.trace.is_plain or plan.model.objective.seeks_denominator
    if not is_scalar or plan.model.has_collectives or plan.model.loss_growth.is_mean:
        return None
    batch = plan.data.sample
    # BatchNorm mixes examples only in training, and this spares such a model a compilation.
    loss = plan.model.objective.as_returned
    if loss_growth(loss, leaves, batch, [], plan.spec.batch_size, train=False).is_mean:
        return None
    if examples_in(batch) == 1:
        batch = {name: np.concatenate([rows, rows]) for name, rows in batch.items()}
    try:
        traced = jax.jit(functools.partial(_probe, plan)).trace(leaves, batch)
        compiled = traced.lower().compile()
        require_fits_in_memory(footprint_of(compiled).total, jax.local_devices())
        whole, halves, repeated = jax.device_get(compiled(leaves, batch))
    except Exception:  # A loss that fits only its own batch size cannot be tested this way.
        return None
    # Two repeats would not do: a contrastive loss may go from log 2 to log 4.
    adds_up = repeated[0] != 0 and np.allclose(repeated / repeated[0], [1, 2, 3], rtol=1e-3)
    if adds_up and plan.model.loss_growth.power is None:
        raise _sum_error(plan)
    # With randomness in the loss only a gross difference, such as a sum's, means anything.
    is_narrow = any(leaf.dtype.itemsize < 4 for leaf in leaves.values())
    coarse = contains([traced.jaxpr], *_DRAWS) or is_narrow or plan.spec.precision == "bfloat16"
    if not abs(whole - halves) > (0.3 if coarse else 1e-3) * max(abs(whole), abs(halves)) + 1e-6:
        return None
    return (
        f"{last_line_of(plan.task.loss)}: the loss is not a mean over its examples: a batch gives "
        f"{whole:.6g}, but its two halves average {halves:.6g}. The result would depend on the "
        "microbatch size. Return a .mean(), or Mean(values, weight=mask) for a masked one."
    )


def _probe(plan: Plan, leaves: Leaves, batch: Batch) -> tuple[jax.Array, ...]:
    """Gives the loss of the batch, of its halves, and of 1 to 3 equal halves."""

    def loss(*parts: np.ndarray) -> Mean:
        rows = {name: column[np.concatenate(parts)] for name, column in batch.items()}
        result = plan.model.objective(leaves, rows, jax.random.key(0), jnp.int32(1), train=False)
        return result.loss

    first, second = np.arange(examples_in(batch) // 2 * 2).reshape(2, -1)
    repeated = [loss(*[first] * times) for times in (1, 2, 3)]
    means = loss(first, second), repeated[0].merge(loss(second))
    return *(mean.compute() for mean in means), jnp.stack([mean.compute() for mean in repeated])
