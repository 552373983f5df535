"""Tells one training step from another without tracing it, by what it is built from.

The task's own code reaches the step in four places: the loss with its derivative rules, its
metrics' values, the optimizer and `after_update`. Their traces hold every constant, wherever the
task has read it from. The rest of the step is Quadriga's code, steered by the plan.
It sees only the job's `compiled_settings`, and takes the job's numbers as input.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.train.analysis.fingerprint import fingerprint
from quadriga.train.core.keys import init_key
from quadriga.train.core.precision import default_products
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.mesh import DeviceMesh
from quadriga.train.planning.objective import LossResult
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.state import TrainState, widened
from quadriga.train.planning.tracing import LossTrace, trace_loss
from quadriga.wire.jobs.spec import BUILT_IN_TASKS


def step_fingerprint(
    plan: Plan, mesh: DeviceMesh, state: TrainState, length: int | None
) -> str | None:
    """`state` gives only shapes. Returns None if the step cannot be told without its own trace."""
    model, rule = plan.model, plan.update_rule
    function = functools.partial(_after_the_loss, rule)
    trace = jax.make_jaxpr(function, axis_env=plan.parallel.axis_env, return_shape=True)
    try:
        loss = _loss_now(plan, state.model, length)
        with default_products(plan.spec.precision):
            rest, results = trace(state, loss.result, jnp.int32(0))
    except Exception:  # The step's own trace raises it again, with what the user needs to know.
        return None
    merges = {name: metric.additive for name, metric in loss.result.aux.items()}
    return fingerprint(
        (loss.program, loss.differentiated, jax.tree.structure(loss.result), merges),
        (rest, _paths(results)),
        (rule.spec, model.trained, model.frozen, model.layers, model.layout.dtypes),
        (plan.parallel, plan.measures_noise, mesh.options),
        rule.roles if plan.task.optimizer is None else None,
    )


def _loss_now(plan: Plan, leaves: Leaves, length: int | None) -> LossTrace:
    """A user's loss may read something that has changed since the plan was made."""
    model, padding, sample = plan.model, plan.data.train.padding, plan.data.sample
    if plan.spec.task in BUILT_IN_TASKS and not padding:
        return model.trace
    return trace_loss(
        plan.task,
        model.objective,
        leaves,
        padding.resized(sample, length) if padding and length else sample,
        plan.parallel.microbatching.devices,
        train=True,
        differentiate=model.trained,
    )


def _after_the_loss(
    rule: UpdateRule, state: TrainState, result: LossResult, seed: jax.Array
) -> Any:
    """Calls what else the step calls of the task's code, on the same types."""
    results: dict[str, Any] = {
        "loss": (result.loss.compute(), result.loss.weight),
        "aux": {name: metric.compute() for name, metric in result.aux.items()},
    }
    if rule.task.optimizer is not None:
        params: Leaves = widened(rule.model.params(state.model))
        # Each argument is an array of its own, so that taking one for another shows.
        grads, loss = jax.tree.map(jnp.negative, params), jnp.float32(state.step)
        optimizer = rule.optimizer(params, 1.0)
        results["update"] = optimizer.update(grads, state.optimizer, params, value=loss)
    if rule.task.after_update:
        given = rule.model.layout.assemble(state.model, init_key(seed), train=True)
        returned = rule.task.after_update(given, state.step + 1)
        results["model"] = rule.model.layout.leaves(given if returned is None else returned)
    return results


def _paths(tree: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
