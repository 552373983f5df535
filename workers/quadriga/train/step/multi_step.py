"""Several steps in one call to the devices, for models whose step costs less than the call."""

import math
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.planning.plan import Plan
from quadriga.train.planning.state import TrainState
from quadriga.train.step.step_metrics import PackedMetrics
from quadriga.train.step.train_step import Work, train_step

MOST_STEPS = 256
MOST_BATCH_BYTES = 4 * 2**20
DISPATCH_SECONDS = 0.03
"""Long enough to hide the call, and short enough for a prompt stop and a live curve."""

# About DISPATCH_SECONDS of work on one device.
_FLOPS_PER_DISPATCH = {"cpu": 1e9, "gpu": 1e12, "tpu": 1e12}
_FLOPS_PER_UPDATED_NUMBER = 100  # An update is bound by memory, and costs as much as this many.
_FEWEST_STEPS = 8


def most_steps_per_dispatch(plan: Plan, platform: str, hosts: int) -> int:
    """Depends on no timing, so that every attempt of a job compiles the same program.

    Data that runs Python for each step is slower than the call. Hosts would have to agree on
    each count.
    """
    if hosts > 1 or plan.spec.parallelism.is_sharded or not plan.train_source.is_in_arrays:
        return 1
    numbers = sum(math.prod(plan.partitions[name].shape) for name in plan.trained)
    flops = plan.trace.flops * plan.microbatching.per_device + _FLOPS_PER_UPDATED_NUMBER * numbers
    batch_bytes = plan.microbatching.microbatches * sum(
        rows.nbytes for rows in plan.sample.values()
    )
    by_cost = _FLOPS_PER_DISPATCH.get(platform, 0) / max(flops, 1)
    most = int(min(MOST_STEPS, by_cost, MOST_BATCH_BYTES / max(batch_bytes, 1)))
    return most if most >= _FEWEST_STEPS else 1


def several_steps(plan: Plan, state: TrainState, work: Work) -> tuple[TrainState, PackedMetrics]:
    """Takes `work.steps` steps. The batch and the readings have a row for the most there can be."""

    @jax.jit
    def one_step(state: TrainState, row: jax.Array) -> tuple[TrainState, PackedMetrics]:
        return train_step(plan, state, Work(jax.tree.map(lambda rows: rows[row], work.batch)))

    def advance(
        row: jax.Array, carried: tuple[TrainState, jax.Array]
    ) -> tuple[TrainState, jax.Array]:
        state, readings = one_step(carried[0], row)
        return state, jax.lax.dynamic_update_index_in_dim(carried[1], readings.values, row, 0)

    names = jax.eval_shape(one_step, state, jnp.int32(0))[1].names
    table = jnp.zeros((len(next(iter(work.batch.values()))), len(names)), jnp.float32)
    state, table = jax.lax.fori_loop(jnp.int32(0), work.steps, advance, (state, table))
    return state, PackedMetrics(table, names)


class DispatchSizer:
    """Cuts steps into dispatches, by how long the latest ones took."""

    def __init__(self, most: int, stops_every: list[int]) -> None:
        """A dispatch ends at each multiple of `stops_every`, to evaluate or to save."""
        self._most, self._stops_every = most, stops_every
        self._count = 1
        self._finished_at = 0.0

    def cut(self, steps: range) -> Iterator[range]:
        first = steps.start
        while first < steps.stop:
            stops = (-(-first // every) * every for every in self._stops_every)
            last = min(first + self._count - 1, steps.stop - 1, *stops)
            yield range(first, last + 1)
            first = last + 1

    def finish(self, count: int, dispatched_at: float) -> list[float]:
        """Call it when a dispatch is done. Spreads its steps' end times evenly."""
        began, now = max(self._finished_at, dispatched_at), time.time()
        fitting = DISPATCH_SECONDS * count / max(now - began, 1e-6)
        self._count = int(max(1, min(fitting, 2 * self._count, self._most)))
        self._finished_at = now
        return [now] if count == 1 else np.linspace(began, now, count + 1)[1:].tolist()
