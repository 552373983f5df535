"""One trial of a sweep on the bare JAX loop: it trains at a learning rate, and evaluates."""

import functools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.baselines import bare_jax
from benchmarks.baselines.common import RECIPE


class Trials:
    """All that the trials of one process can share: the inputs, and the compiled evaluation."""

    def __init__(self, inputs: Path, eval_every: int) -> None:
        self._weights, self._batches, self._held_out = pickle.loads(inputs.read_bytes())
        self._eval_every = eval_every
        kernels = bare_jax.best_kernels(RECIPE)
        self._loss = jax.jit(lambda p, rows: bare_jax.loss(p, rows, RECIPE, kernels, jnp.float32))

    def run(self, rate: float, *, shares_step: bool) -> Iterator[dict[str, float]]:
        """Yields each evaluation."""
        if shares_step:
            step, first = self._shared_step
            first = optax.tree_utils.tree_set(first, step_size=np.float32(rate))
            state = jax.device_put(jax.tree.map(np.copy, first), self._sharding)
        else:
            step, state = self._prepare(self._optimizer(rate))
        for number, batch in enumerate(self._batches, 1):
            state, _ = step(state, batch)
            if number % self._eval_every == 0:
                losses = [self._loss(state[0], rows) for rows in self._held_out]
                yield {"step": number, "loss": float(np.mean(jax.device_get(losses)))}

    @functools.cached_property
    def _shared_step(self) -> tuple[Callable[..., Any], Any]:
        """A step that reads its peak rate from its state, and that state's first value."""
        scale = optax.inject_hyperparams(optax.scale)(step_size=1.0)
        step, state = self._prepare(optax.chain(self._optimizer(1.0), scale))
        self._sharding = jax.tree.leaves(state)[0].sharding
        return step, jax.device_get(state)

    def _optimizer(self, rate: float) -> optax.GradientTransformation:
        warmup, steps = self._eval_every, len(self._batches)
        schedule = optax.warmup_cosine_decay_schedule(0, rate, warmup, steps, rate / 10)
        return bare_jax.recipe_optimizer(lambda taken: schedule(taken + 1))  # Ours warms up from 1.

    def _prepare(self, optimizer: optax.GradientTransformation) -> tuple[Callable[..., Any], Any]:
        return bare_jax.prepare(self._weights, optimizer=optimizer)


@functools.cache
def trials_of_this_process(compile_cache: Path, *settings: Any) -> Trials:
    jax.config.update("jax_compilation_cache_dir", str(compile_cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    return Trials(*settings)
