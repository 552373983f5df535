"""The training step as one device sees it. The same body runs under `pmap` and `shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.planning.objective import Batch
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.state import TrainState
from quadriga.train.step.accumulate import Accumulator, accumulate, merge_across
from quadriga.train.step.deterministic import in_isolation, sum_in_fixed_tree
from quadriga.train.step.gradient import microbatch_gradient
from quadriga.train.step.plain_matmuls import with_plain_matmuls
from quadriga.train.step.step_metrics import PackedMetrics, Signal
from quadriga.train.step.update import finish_step


class Work(NamedTuple):
    """A device's share of a step. On the host, each array has a leading axis of devices."""

    batch: Batch
    """Arrays of shape [round, example, ...]."""
    requests: np.ndarray | None = None
    """In a gang, whether this host wants to stop, and to save."""
    steps: np.ndarray | None = None
    """How many steps to take, if the batch has a leading axis of steps."""


def train_step(plan: Plan, state: TrainState, work: Work) -> tuple[TrainState, PackedMetrics]:
    microbatching, axis = plan.microbatching, plan.axis_name
    first = jax.lax.axis_index(axis) * microbatching.per_device
    own_rounds = jnp.clip(microbatching.microbatches - first, 0, microbatching.per_device)

    def gradient_of(round_: jax.Array) -> Callable[[], Accumulator]:
        microbatch = jax.tree.map(lambda per_device: per_device[round_], work.batch)
        step, index = state.step + 1, first + round_
        return lambda: microbatch_gradient(plan, state.model, microbatch, step, index)

    if microbatching.deterministic:
        one = jnp.minimum(state.step + 1, 1)

        def isolated_gradient(round_: jax.Array) -> Accumulator:
            return in_isolation(with_plain_matmuls(gradient_of(round_)), one)

        total = sum_in_fixed_tree(isolated_gradient, own_rounds, microbatching, axis)
        new_state, readings = in_isolation(
            lambda: finish_step(plan, state, total, microbatching.microbatch_size), one
        )
    else:
        per_device = own_rounds if microbatching.has_padding else microbatching.per_device
        local = accumulate(lambda round_: gradient_of(round_)(), per_device)
        total = merge_across(axis, local) if microbatching.devices > 1 else local
        new_state, readings = finish_step(
            plan, state, total, microbatching.microbatch_size * microbatching.devices
        )
    requests = None if work.requests is None else jax.lax.pmax(work.requests, axis)
    return new_state, with_requests(readings, requests)


def with_requests(readings: PackedMetrics, requests: Any) -> PackedMetrics:
    """`requests` says whether any host wants to stop, and to save."""
    if requests is None:
        return readings
    return readings + PackedMetrics(requests, (Signal.STOP, Signal.SAVE))
