"""The learning rate as a function of the step, so that a skipped step does not shift it."""

import jax
import jax.numpy as jnp

from quadriga.wire.jobs.spec import OptimizerSpec


def rate_factor(spec: OptimizerSpec, step: jax.Array) -> jax.Array:
    """The share of the peak rate that step `step` (from 1) uses."""
    warmup = jnp.minimum(step / max(spec.warmup_steps, 1), 1.0)
    if spec.schedule == "constant":
        return warmup
    decay_steps = max((spec.schedule_steps or 0) - spec.warmup_steps, 1)
    progress = jnp.clip((step - 1 - spec.warmup_steps) / decay_steps, 0.0, 1.0)
    left = 1 - progress if spec.schedule == "linear" else (1 + jnp.cos(jnp.pi * progress)) / 2
    return warmup * (spec.final_fraction + (1 - spec.final_fraction) * left)
