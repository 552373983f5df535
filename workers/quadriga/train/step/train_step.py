"""The training step as one device sees it. The same body runs under `pmap` and `shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.planning.objective import Batch
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.state import TrainState
from quadriga.train.step.accumulate import Tally, accumulate, merge_across
from quadriga.train.step.deterministic import in_isolation, sum_in_fixed_tree
from quadriga.train.step.gradient import microbatch_gradient
from quadriga.train.step.plain_matmuls import with_plain_matmuls
from quadriga.train.step.step_metrics import Readings, Signal
from quadriga.train.step.update import finish_step


class Work(NamedTuple):
    """A device's share of a step. On the host, each array has a leading axis of devices."""

    batch: Batch
    """Arrays of shape [round, example, ...]."""
    requests: np.ndarray | None = None
    """In a gang, whether this host wants to stop, and to save."""
    steps: np.ndarray | None = None
    """How many steps to take, if the batch has a leading axis of steps."""


def train_step(plan: Plan, state: TrainState, work: Work) -> tuple[TrainState, Readings]:
    slots, axis = plan.slots, plan.axis_name
    first = jax.lax.axis_index(axis) * slots.rounds
    own_rounds = jnp.clip(slots.microbatches - first, 0, slots.rounds)

    def gradient_of(round_: jax.Array) -> Callable[[], Tally]:
        microbatch = jax.tree.map(lambda rounds: rounds[round_], work.batch)
        step, index = state.step + 1, first + round_
        return lambda: microbatch_gradient(plan, state.model, microbatch, step, index)

    if slots.fixed_tree:
        one = jnp.minimum(state.step + 1, 1)

        def isolated_gradient(round_: jax.Array) -> Tally:
            return in_isolation(with_plain_matmuls(gradient_of(round_)), one)

        total = sum_in_fixed_tree(isolated_gradient, own_rounds, slots, axis)
        new_state, readings = in_isolation(
            lambda: finish_step(plan, state, total, slots.microbatch_size), one
        )
    else:
        rounds = own_rounds if slots.has_spare else slots.rounds
        local = accumulate(lambda round_: gradient_of(round_)(), rounds)
        total = merge_across(axis, local) if slots.devices > 1 else local
        new_state, readings = finish_step(plan, state, total, slots.microbatch_size * slots.devices)
    requests = None if work.requests is None else jax.lax.pmax(work.requests, axis)
    return new_state, with_requests(readings, requests)


def with_requests(readings: Readings, requests: Any) -> Readings:
    """`requests` says whether any host wants to stop, and to save."""
    if requests is None:
        return readings
    return readings + Readings(requests, (Signal.STOP, Signal.SAVE))
