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
from quadriga.train.parallel.fsdp import WeightGatherer
from quadriga.train.parallel.mesh import REPLICATED, DeviceMesh
from quadriga.train.planning.objective import Batch
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.sharding_rules import resized
from quadriga.train.planning.state import TrainState, padded, unpadded
from quadriga.train.step.accumulate import Accumulator, accumulate, empty_like
from quadriga.train.step.gradient import microbatch_gradient, noise_terms
from quadriga.train.step.step_metrics import PackedMetrics
from quadriga.train.step.train_step import Work, with_requests
from quadriga.train.step.update import finish_step


def sharded_step(
    plan: Plan, mesh: DeviceMesh, partitions: TrainState, state: TrainState, work: Work
) -> tuple[TrainState, PackedMetrics]:
    grad_specs = {name: mesh.fsdp_spec(plan.partitions[name]) for name in plan.trained}
    specs = Accumulator._make((grad_specs, REPLICATED, REPLICATED))
    sum_gradients = mesh.over_shards(functools.partial(_sum_gradients, plan), specs)
    total = sum_gradients(state.model, (work.batch, jnp.full(plan.dims.width, state.step + 1)))
    grads = {name: resized(grad, plan.partitions[name].shape) for name, grad in total.grads.items()}
    for name, split in plan.update_rule.partitions.items():
        if name in grads and split != plan.partitions[name]:
            grads[name] = jax.lax.with_sharding_constraint(grads[name], mesh.sharding(split))
    new_state, readings = finish_step(
        plan,
        unpadded(state, partitions),
        total._replace(grads=grads),
        plan.microbatching.microbatch_size,
    )
    requests = None if work.requests is None else work.requests.max(axis=0)
    return padded(new_state, partitions, plan.dims), with_requests(readings, requests)


def _sum_gradients(plan: Plan, shards: Leaves, work: tuple[Batch, jax.Array]) -> Accumulator:
    """The tally of all devices. Its `grads` are this device's shards of the sum."""
    batch, step = work
    microbatching, axes = plan.microbatching, plan.data_axes
    first = jax.lax.axis_index(axes) * microbatching.per_device

    def contribution(round_: jax.Array) -> Accumulator:
        # Every device joins every round's collectives, so a spare slot is computed and dropped.
        counts = first + round_ < microbatching.microbatches if microbatching.has_padding else True
        microbatch = jax.tree.map(lambda per_device: per_device[round_], batch)
        gatherer = WeightGatherer(plan.partitions, plan.axis_name, counts)
        tally = microbatch_gradient(plan, shards, microbatch, step, first + round_, gatherer)
        scattered = {
            n: g for n, g in tally.grads.items() if plan.partitions[n].fsdp_axis is not None
        }
        tally = tally._replace(grads={n: g for n, g in tally.grads.items() if n not in scattered})
        if microbatching.has_padding:
            tally = jax.tree.map(functools.partial(jnp.where, counts), tally, empty_like(tally))
        return _share_round(plan, tally, scattered) if plan.is_fsdp else tally

    local = accumulate(contribution, microbatching.per_device)
    copies = tuple(axis for axis in axes if not plan.is_fsdp or axis != plan.axis_name)
    return Accumulator(
        jax.lax.psum(local.grads, copies),
        jax.lax.psum(local.sums, axes),
        jax.lax.pmax(local.peaks, axes),
    )


def _share_round(plan: Plan, tally: Accumulator, scattered: Leaves) -> Accumulator:
    """No device sees a microbatch's own gradient, so the noise is that between whole rounds."""
    uncut: Any = jax.lax.psum(tally.grads, plan.axis_name)
    sums = tally.sums
    if plan.measures_noise:
        is_first = jax.lax.axis_index(plan.axis_name) == 0
        squares = squared_norm(scattered) + jnp.where(is_first, squared_norm(uncut), 0)
        weight = jax.lax.psum(sums["loss"].weight, plan.axis_name)
        terms = noise_terms(squares, weight, plan.microbatching.microbatch_size)
        sums = sums | {"noise": terms | {"microbatches": terms["microbatches"] * is_first}}
    return Accumulator(scattered | uncut, sums, tally.peaks)
