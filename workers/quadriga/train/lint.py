"""What is allowed in a task, but is seldom meant."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.binding import parameter_names
from quadriga.train.errors import TaskError, definition_of, explained, last_line_of
from quadriga.train.evaluation import metrics_of
from quadriga.train.footprint import require_room
from quadriga.train.model import Leaves, is_inexact
from quadriga.train.objective import Batch, examples_in, is_plain
from quadriga.train.plan import Plan, model_for_data
from quadriga.train.tracing import trace_loss
from quadriga.wire.errors import suggest
from quadriga.wire.spec import OptimizerSpec


def check_evaluation(plan: Plan, leaves: Leaves) -> list[str]:
    """Traces evaluation now, so that it cannot fail hours later. Returns its metrics' names."""
    reader = plan.eval_reader
    if reader is None:
        return []
    with explained():
        batch = reader.microbatch(1, 0, model_for_data(plan.layout, leaves))
        missing = sorted(plan.sample.keys() - batch.keys())
        if missing and "batch" not in parameter_names(plan.task.loss):
            raise TaskError(
                f"{plan.task.defined_at}: eval_data lacks the field {missing[0]!r}, which the "
                "loss takes. Give it the fields of train_data."
            )
        trace = trace_loss(
            plan.task, plan.objective, leaves, batch, plan.slots.devices, train=False
        )
        _check_remainder(plan, leaves, batch, reader.source.size or 0)
    metric_names, best = list(metrics_of(trace.result)), plan.spec.checkpoint.best
    if best and best not in metric_names:
        raise TaskError(f"checkpoint.best is {best!r}. {suggest(best, metric_names)}")
    return metric_names


def _check_remainder(plan: Plan, leaves: Leaves, batch: Batch, examples: int) -> None:
    """The loss has been traced on `batch`, so an error here comes from the number of rows."""
    left_over = examples % examples_in(batch)
    if not left_over or plan.has_collectives:
        return
    rows = {name: column[:left_over] for name, column in batch.items()}
    try:
        trace_loss(plan.task, plan.objective, leaves, rows, 1, train=False)
    except Exception as error:
        raise TaskError(
            f"{definition_of(plan.task.loss)}: the loss fails on the last {left_over} examples of "
            f"eval_data, which are not padded to {examples_in(batch)}: {error}\nTake the number of "
            f"examples from the batch's shape, or set eval_size={examples - left_over}."
        ) from None


def find_warnings(plan: Plan, leaves: Leaves, *, has_values: bool = True) -> list[str]:
    """Without `has_values` only the shapes of `leaves` are used."""
    found = [_no_gradient(plan), _integers(plan, leaves), _state_as_aux(plan), _unused_keys(plan)]
    if has_values:
        found.append(_not_mean(plan, leaves))
    return [warning for warning in found if warning]


def _no_gradient(plan: Plan) -> str | None:
    accounted_for = {*plan.trained, *plan.frozen, *plan.trace.result.changed}
    names = [name for name in plan.layout.parameters if name not in accounted_for]
    if not names:
        return None
    return (
        f"{last_line_of(plan.task.loss)}: no gradient reaches {_listed(names)}, so they are not "
        "trained. Use them in the loss, or list them under `freeze` if that is meant."
    )


def _integers(plan: Plan, leaves: Leaves) -> str | None:
    if plan.layout.is_nnx or plan.layout.is_linen:
        return None
    accounted_for = {*plan.frozen, *plan.trace.result.changed}
    names = [n for n, leaf in leaves.items() if not is_inexact(leaf) and n not in accounted_for]
    names += plan.layout.python_integers
    if not names:
        return None
    return (
        f"{last_line_of(plan.task.init)}: integer leaves are not trained: {_listed(names)}. "
        "To train them, make them floating point: 0.0 for 0."
    )


def _state_as_aux(plan: Plan) -> str | None:
    layout, result = plan.layout, plan.trace.result
    if not layout.is_linen:
        return None
    unchanged = layout.keys.keys() - {*layout.parameters, *plan.frozen, *result.changed}
    names = [n for n in sorted(unchanged) if any(f"/{aux}".endswith(f"/{n}") for aux in result.aux)]
    if not names:
        return None
    return (
        f"{last_line_of(plan.task.loss)}: aux holds {_listed(names)}, so they are reported and "
        "never updated. Return the changed collections third: (loss, aux, new_state)."
    )


def _unused_keys(plan: Plan) -> str | None:
    given = dataclasses.replace(plan.spec.optimizer, clip_norm=None, schedule_steps=None)
    if plan.task.optimizer is None or given == OptimizerSpec():
        return None
    return "The task has its own optimizer, so of the job's `optimizer` only clip_norm applies."


def _not_mean(plan: Plan, leaves: Leaves) -> str | None:
    if not is_plain(plan.trace.result.loss) or plan.has_collectives:
        return None
    batch = plan.sample
    if examples_in(batch) == 1:
        batch = {name: np.concatenate([rows, rows]) for name, rows in batch.items()}
    try:
        compiled = (
            jax.jit(functools.partial(_whole_and_halves, plan)).lower(leaves, batch).compile()
        )
        require_room(compiled, jax.local_devices())
        whole, halves, other_key = jax.device_get(compiled(leaves, batch))
    except Exception:  # A loss that fits only its own batch size cannot be tested this way.
        return None
    # With randomness in the loss only a gross difference, such as a sum's, means anything.
    is_narrow = any(leaf.dtype.itemsize < 4 for leaf in leaves.values())
    coarse = whole != other_key or is_narrow or plan.spec.precision != "float32"
    if not abs(whole - halves) > (0.3 if coarse else 1e-3) * max(abs(whole), abs(halves)) + 1e-6:
        return None
    return (
        f"{last_line_of(plan.task.loss)}: the loss is not a mean over its examples: a batch gives "
        f"{whole:.6g}, but its two halves average {halves:.6g}. The result would depend on the "
        "microbatch size. Return a .mean(), or Mean(values, weight=mask) for a masked one."
    )


def _whole_and_halves(plan: Plan, leaves: Leaves, batch: Batch) -> tuple[jax.Array, ...]:
    def loss(start: int, stop: int, seed: int = 0) -> jax.Array:
        rows = {name: column[start:stop] for name, column in batch.items()}
        result = plan.objective(leaves, rows, jax.random.key(seed), jnp.int32(1), train=False)
        return jnp.asarray(result.loss.compute())

    half = examples_in(batch) // 2
    return loss(0, 2 * half), (loss(0, half) + loss(half, 2 * half)) / 2, loss(0, 2 * half, seed=1)


def _listed(names: Sequence[str], at_most: int = 6) -> str:
    more = f" and {len(names) - at_most} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + more
