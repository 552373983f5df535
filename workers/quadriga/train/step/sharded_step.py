"""The training step when the state is cut across the devices, by `fsdp` or `tensor`.

Each device makes gradients for its shards. The update is then written for whole arrays and
divided by XLA, so clipping, Muon and any other optimizer do exactly what they do on one device.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.train.core.norms import squared_norm
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.fsdp import Gatherer
from quadriga.train.parallel.mesh import REPLICATED, Spread
from quadriga.train.planning.objective import Batch
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.sharding_rules import resized
from quadriga.train.planning.state import TrainState, padded, unpadded
from quadriga.train.step.accumulate import Tally, accumulate, empty_like
from quadriga.train.step.gradient import microbatch_gradient, noise_terms
from quadriga.train.step.step_metrics import Readings
from quadriga.train.step.train_step import Work, with_requests
from quadriga.train.step.update import finish_step


def sharded_step(
    plan: Plan, spread: Spread, splits: TrainState, state: TrainState, work: Work
) -> tuple[TrainState, Readings]:
    grad_specs = {name: spread.fsdp_spec(plan.splits[name]) for name in plan.trained}
    specs = Tally._make((grad_specs, REPLICATED, REPLICATED))
    sum_gradients = spread.over_shards(functools.partial(_sum_gradients, plan), specs)
    total = sum_gradients(state.model, (work.batch, jnp.full(plan.grid.width, state.step + 1)))
    grads = {name: resized(grad, plan.splits[name].shape) for name, grad in total.grads.items()}
    for name, split in plan.update_rule.splits.items():
        if name in grads and split != plan.splits[name]:
            grads[name] = jax.lax.with_sharding_constraint(grads[name], spread.sharding(split))
    new_state, readings = finish_step(
        plan, unpadded(state, splits), total._replace(grads=grads), plan.slots.microbatch_size
    )
    requests = None if work.requests is None else work.requests.max(axis=0)
    return padded(new_state, splits, plan.grid), with_requests(readings, requests)


def _sum_gradients(plan: Plan, shards: Leaves, work: tuple[Batch, jax.Array]) -> Tally:
    """The tally of all devices. Its `grads` are this device's shards of the sum."""
    batch, step = work
    slots, axes = plan.slots, plan.data_axes
    first = jax.lax.axis_index(axes) * slots.rounds

    def contribution(round_: jax.Array) -> Tally:
        # Every device joins every round's collectives, so a spare slot is computed and dropped.
        counts = first + round_ < slots.microbatches if slots.has_spare else True
        microbatch = jax.tree.map(lambda rounds: rounds[round_], batch)
        gatherer = Gatherer(plan.splits, plan.axis_name, counts)
        tally = microbatch_gradient(plan, shards, microbatch, step, first + round_, gatherer)
        scattered = {n: g for n, g in tally.grads.items() if plan.splits[n].fsdp_axis is not None}
        tally = tally._replace(grads={n: g for n, g in tally.grads.items() if n not in scattered})
        if slots.has_spare:
            tally = jax.tree.map(functools.partial(jnp.where, counts), tally, empty_like(tally))
        return _share_round(plan, tally, scattered) if plan.is_fsdp else tally

    local = accumulate(contribution, slots.rounds)
    copies = tuple(axis for axis in axes if not plan.is_fsdp or axis != plan.axis_name)
    return Tally(
        jax.lax.psum(local.grads, copies),
        jax.lax.psum(local.sums, axes),
        jax.lax.pmax(local.peaks, axes),
    )


def _share_round(plan: Plan, tally: Tally, scattered: Leaves) -> Tally:
    """No device sees a microbatch's own gradient, so the noise is that between whole rounds."""
    uncut: Any = jax.lax.psum(tally.grads, plan.axis_name)
    sums = tally.sums
    if plan.measures_noise:
        is_first = jax.lax.axis_index(plan.axis_name) == 0
        squares = squared_norm(scattered) + jnp.where(is_first, squared_norm(uncut), 0)
        weight = jax.lax.psum(sums["loss"].weight, plan.axis_name)
        terms = noise_terms(squares, weight, plan.slots.microbatch_size)
        sums = sums | {"noise": terms | {"microbatches": terms["microbatches"] * is_first}}
    return Tally(scattered | uncut, sums, tally.peaks)
