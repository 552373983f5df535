"""Applies a step's gradient: clipping, the optimizer, `after_update` and the average."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from quadriga.train.core.errors import TaskError
from quadriga.train.core.keys import init_key
from quadriga.train.core.norms import is_complex, is_inexact, squares_by_layer
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.hyperparameters import Hyperparameters
from quadriga.train.planning.optimizer import UpdateRule, rate_factor
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.state import TrainState, widened
from quadriga.train.step.accumulate import Accumulator
from quadriga.train.step.gradient import MeanGradient

# Storing one number's update moves 12 bytes, which takes under 1% of the time of this many FLOPs.
_FLOPS_THAT_HIDE_STORING = {"cpu": 2e4, "gpu": 2e5, "tpu": 2e5}


def is_storing_cheap(plan: Plan, platform: str, most_steps: int = 1) -> bool:
    """Whether a step does so much for each trained number, as with LoRA, that storing is free.

    In a loop of steps it is cheaper than a branch, out of which XLA would copy the whole state.
    A deterministic step never counts, since it must round alike on any number of devices.
    """
    flops = plan.model.trace.flops * plan.parallel.microbatching.per_device
    is_hidden = flops >= _FLOPS_THAT_HIDE_STORING.get(platform, math.inf) * plan.trained_numbers
    return (is_hidden or most_steps > 1) and not plan.spec.deterministic


def apply_if(
    condition: jax.Array,
    rule: UpdateRule,
    hyper: Hyperparameters,
    state: TrainState,
    gradient: MeanGradient,
    *,
    stores_updates: bool,
) -> tuple[TrainState, jax.Array]:
    """Returns the updated state, or the old one unless `condition` holds, and the diagnostics.

    Those are the parameters' norm, then each layer's norm, then each layer's update ratio. Steps
    that measure them take a branch of their own, so that the others never store the updates. With
    `stores_updates` all steps do, and the update is compiled only once.
    """
    optimizer, layers, clip_norm = rule.spec.optimizer, rule.model.layers, hyper.clip_norm
    clip = clip_norm / jnp.maximum(gradient.norm, clip_norm) if optimizer.clip_norm else 1.0
    scale, factor = gradient.scale * clip, rate_factor(optimizer.schedule, hyper, state.step + 1)

    @jax.jit  # Traced once for both branches.
    def update(state: TrainState, total: Accumulator) -> tuple[TrainState, Leaves]:
        scaled = gradient._replace(total=total, scale=scale)
        updated, updates = _apply(rule, hyper, state, scaled, factor)
        return _where(condition, updated, state), updates

    def diagnostics(updated: TrainState, updates: Leaves) -> jax.Array:
        norms = jnp.sqrt(squares_by_layer(rule.model.params(updated.model), layers))
        update_norms = jnp.sqrt(squares_by_layer(updates, layers))
        ratios = jnp.where(condition & (norms > 0), update_norms / norms, 0)
        return jnp.concatenate([jnp.linalg.norm(norms)[None], norms, ratios])

    def unmeasured() -> jax.Array:
        return jnp.zeros(1 + 2 * len(layers), jnp.float32)

    def with_diagnostics() -> tuple[TrainState, jax.Array]:
        updated, updates = update(state, gradient.total)
        return updated, diagnostics(updated, updates)

    def without() -> tuple[TrainState, jax.Array]:
        return update(state, gradient.total)[0], unmeasured()

    if not (every := rule.spec.diagnostics_every):
        return without()
    is_due = (state.step + 1) % every == 0
    if stores_updates:
        updated, updates = update(state, gradient.total)
        return updated, jax.lax.cond(is_due, lambda: diagnostics(updated, updates), unmeasured)
    updated, measured = jax.lax.cond(is_due, with_diagnostics, without)
    return updated, measured


def _apply(
    rule: UpdateRule,
    hyper: Hyperparameters,
    state: TrainState,
    gradient: MeanGradient,
    factor: jax.Array,
) -> tuple[TrainState, Leaves]:
    # For a complex weight, the steepest ascent is the conjugate of what jax.grad returns.
    grads = jax.tree.map(lambda grad: jnp.conj(grad) * gradient.scale, gradient.total.grads)
    # State comes first, since a loss may overwrite a parameter, as NNX's WeightNorm does.
    model = state.model | gradient.mutable_state(state.model)
    params = {name: model[name].astype(state.model[name].dtype) for name in rule.model.trained}
    # Some optimizers, such as reduce_on_plateau and polyak_sgd, watch the loss.
    updates, optimizer_state = rule.optimizer(params, factor, hyper).update(
        grads, state.optimizer, widened(params), value=gradient.loss
    )
    model |= optax.apply_updates(params, updates)
    if rule.task.after_update:
        given = rule.model.layout.assemble(model, init_key(hyper.seed), train=True)
        returned = rule.task.after_update(given, state.step + 1)
        model |= rule.model.layout.leaves(given if returned is None else returned)
    share = newest_share(hyper, state.step + 1 - state.monitor.skipped_steps)
    ema = {name: mean + share * (model[name] - mean) for name, mean in state.ema.items()}
    return state._replace(model=model, optimizer=optimizer_state, ema=ema), updates


def newest_share(hyper: Hyperparameters, count: jax.Array) -> jax.Array:
    """The weight of the newest of `count` values in their exponential average.

    It is 1 for the first, so the initial weights have no part in the average.
    """
    # 1 - decay**count would lose most of its digits in float32.
    later = -hyper.ema.complement / jnp.expm1(jnp.float32(count) * hyper.log_ema)
    return jnp.where(count > 1, later, 1)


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

    return TrainState(*jax.tree.map_with_path(choose, new, old))
