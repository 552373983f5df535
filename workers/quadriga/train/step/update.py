"""From a step's summed gradient to the next state, and what is measured on the way."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from quadriga.train.core.errors import TaskError
from quadriga.train.core.keys import init_key
from quadriga.train.core.norms import is_complex, is_inexact, squares_by_layer
from quadriga.train.models.layout import Leaves
from quadriga.train.planning import gradient_stats
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.schedule import rate_factor
from quadriga.train.planning.state import TrainState, widened
from quadriga.train.step.accumulate import Accumulator
from quadriga.train.step.gradient import merged_state
from quadriga.train.step.step_metrics import PackedMetrics, Signal
from quadriga.wire import metric_names as names


def finish_step(
    plan: Plan, state: TrainState, total: Accumulator, gradient_scale: int
) -> tuple[TrainState, PackedMetrics]:
    """`total.grads` times `gradient_scale` is the gradient of the weighted sum of losses."""
    spec, step = plan.spec, state.step + 1
    loss, weight = total.sums["loss"].compute(), total.sums["loss"].weight
    # A plain loss such as `errors.sum() / max(positives, 1)` has a value without any weight.
    counts = (weight != 0) | (loss != 0)
    to_mean = jnp.where(counts, gradient_scale / (weight + (weight == 0)), 0)
    layer_norms = jnp.sqrt(squares_by_layer(total.grads, plan.layers)) * jnp.abs(to_mean)
    grad_norm = jnp.linalg.norm(layer_norms)

    watched = jnp.stack([loss, grad_norm]).astype(jnp.float32)
    is_finite = jnp.isfinite(watched).all()
    is_usable = is_finite & counts
    spikes = gradient_stats.spikes(state.monitor.recent, watched) & is_usable
    applies = is_usable & ~spikes.any() if spec.bad_steps.skip_spikes else is_usable

    clip_norm = spec.optimizer.clip_norm
    clip = clip_norm / jnp.maximum(grad_norm, clip_norm) if clip_norm else 1.0
    factor = rate_factor(spec.optimizer, step)
    updated, diagnostics = _apply_if(applies, plan, state, total, to_mean * clip, factor)
    noise = _noise(plan, state, total, grad_norm, is_usable & ~spikes.any())
    in_a_row = jnp.where(is_finite, 0, state.monitor.non_finite_in_a_row + 1)
    recent = gradient_stats.remember(state.monitor.recent, watched, is_usable)

    values = {names.LOSS: loss, names.GRAD_NORM: grad_norm, names.SKIPPED: ~applies}
    values |= {name: metric.compute() for name, metric in total.aux.items()}
    values |= {Signal.LOSS_SPIKE: spikes[0], Signal.GRADIENT_SPIKE: spikes[1]}
    values[Signal.NON_FINITE_IN_A_ROW] = in_a_row
    if plan.task.optimizer is None:
        values[names.LEARNING_RATE] = spec.optimizer.learning_rate * factor
    if clip_norm:
        values[names.CLIPPED] = grad_norm > clip_norm
    if plan.measures_noise:
        values[names.GRAD_NOISE_SCALE] = gradient_stats.noise_scale(noise)
    readings = PackedMetrics.of(values)
    if spec.diagnostics_every:
        readings += PackedMetrics(layer_norms, _per_layer(plan, names.GRAD_NORM)) + diagnostics
    watching = gradient_stats.GradientStats(
        noise, recent, in_a_row, state.monitor.skipped_steps + ~applies
    )
    return updated._replace(step=step, monitor=watching), readings


def _apply_if(
    applies: jax.Array,
    plan: Plan,
    state: TrainState,
    total: Accumulator,
    grad_scale: jax.Array,
    factor: jax.Array,
) -> tuple[TrainState, PackedMetrics]:
    """The steps with diagnostics have a branch of their own, so the others never store updates."""

    @jax.jit
    def update(state: TrainState, total: Accumulator) -> tuple[TrainState, Leaves]:
        # For a complex weight, the steepest ascent is the conjugate of what jax.grad returns.
        grads = jax.tree.map(lambda grad: jnp.conj(grad) * grad_scale, total.grads)
        updated, updates = _apply(plan, state, total, grads, factor)
        return _where(applies, updated, state), updates

    def with_diagnostics() -> tuple[TrainState, PackedMetrics]:
        updated, updates = update(state, total)
        return updated, _diagnostics(plan, plan.params(updated.model), updates, applies)

    def without() -> tuple[TrainState, PackedMetrics]:
        labels = _diagnostic_names(plan)
        return update(state, total)[0], PackedMetrics(jnp.zeros(len(labels), jnp.float32), labels)

    every = plan.spec.diagnostics_every
    if not every:
        return without()
    updated, readings = jax.lax.cond((state.step + 1) % every == 0, with_diagnostics, without)
    return updated, readings


def _apply(
    plan: Plan, state: TrainState, total: Accumulator, grads: Leaves, factor: jax.Array
) -> tuple[TrainState, Leaves]:
    # State first, since a loss may overwrite a parameter, as NNX's WeightNorm does.
    model = state.model | merged_state(state.model, total, plan.microbatching.microbatches)
    params = {name: model[name].astype(state.model[name].dtype) for name in plan.trained}
    optimizer = plan.update_rule.optimizer(params, factor)
    # Some optimizers, such as reduce_on_plateau and polyak_sgd, watch the loss.
    loss = total.sums["loss"].compute()
    updates, optimizer_state = optimizer.update(grads, state.optimizer, widened(params), value=loss)
    model |= optax.apply_updates(params, updates)
    if plan.task.after_update:
        given = plan.layout.assemble(model, init_key(plan.spec.seed), train=True)
        returned = plan.task.after_update(given, state.step + 1)
        model |= plan.layout.leaves(given if returned is None else returned)
    share = newest_share(plan.spec.ema or 0.0, state.step + 1 - state.monitor.skipped_steps)
    ema = {name: mean + share * (model[name] - mean) for name, mean in state.ema.items()}
    return state._replace(model=model, optimizer=optimizer_state, ema=ema), updates


def newest_share(decay: float, count: jax.Array) -> jax.Array:
    """The weight of the newest of `count` values in their exponential average.

    It is 1 for the first, so the initial weights have no part in the average.
    """
    if not decay:
        return jnp.ones((), jnp.float32)
    # 1 - decay**count would lose most of its digits in float32.
    later = (decay - 1) / jnp.expm1(jnp.float32(count) * math.log(decay))
    share: jax.Array = jnp.where(count > 1, later, 1)
    return share


def _where(condition: jax.Array, new: TrainState, old: TrainState) -> TrainState:
    """Chooses leaf by leaf, in the old types, so that the next step needs no new compilation."""

    def choose(path: Any, new: Any, old: jax.Array) -> Any:
        if new is old:
            return old
        is_cut_down = any(kind(new) and not kind(old) for kind in (is_inexact, is_complex))
        if jnp.shape(new) != old.shape or is_cut_down:
            raise TaskError(
                f"The update turns {jax.tree_util.keystr(path, simple=True, separator='/')} from "
                f"{jax.typeof(old).str_short()} into {jax.typeof(new).str_short()}. "
                "Initialise it with the shape and type that it will have."
            )
        return jnp.where(condition, jnp.asarray(new, old.dtype), old)

    chosen: TrainState = jax.tree.map_with_path(choose, new, old)
    return chosen


def _noise(
    plan: Plan, state: TrainState, total: Accumulator, grad_norm: jax.Array, usable: jax.Array
) -> Any:
    if not plan.measures_noise:
        return state.monitor.noise
    terms = total.sums["noise"]
    sample = gradient_stats.noise_sample(
        **terms,
        weight=total.sums["loss"].weight,
        squared_norm=grad_norm**2,
        batch_size=plan.microbatching.batch_size,
    )
    return gradient_stats.smooth_noise(
        state.monitor.noise, sample, usable & (terms["microbatches"] > 1)
    )


def _diagnostics(plan: Plan, params: Leaves, updates: Leaves, applied: jax.Array) -> PackedMetrics:
    param_norms = jnp.sqrt(squares_by_layer(params, plan.layers))
    update_norms = jnp.sqrt(squares_by_layer(updates, plan.layers))
    ratios = jnp.where(applied & (param_norms > 0), update_norms / param_norms, 0)
    values = jnp.concatenate([jnp.linalg.norm(param_norms)[None], param_norms, ratios])
    return PackedMetrics(values, _diagnostic_names(plan))


def _diagnostic_names(plan: Plan) -> tuple[str, ...]:
    per_layer = _per_layer(plan, names.PARAM_NORM) + _per_layer(plan, names.UPDATE_RATIO)
    return (names.PARAM_NORM, *per_layer)


def _per_layer(plan: Plan, family: str) -> tuple[str, ...]:
    return tuple(f"{family}/{layer}" for layer in plan.layers)
