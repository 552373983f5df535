"""The ways in which a step is spread over devices. Each gives the same gradient."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp

from quadriga.train.core.norms import squared_norm
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.bucketing import bucketed
from quadriga.train.parallel.fsdp import WeightGatherer
from quadriga.train.parallel.mesh import REPLICATED, DeviceMesh
from quadriga.train.planning.objective import Batch
from quadriga.train.planning.parallel_plan import ParallelPlan
from quadriga.train.planning.sharding_rules import Partition, padded, unpadded
from quadriga.train.planning.state import TrainState
from quadriga.train.step import deterministic
from quadriga.train.step.accumulate import Accumulator, GradientAt, accumulate, empty_like
from quadriga.train.step.gradient import MicrobatchGradient, noise_terms
from quadriga.train.step.step_metrics import StepResult

SumGradients = Callable[[Leaves, Batch, jax.Array, jax.Array], Accumulator]
"""Takes the model, the batch, the step and the seed."""
Update = Callable[[TrainState, Accumulator], StepResult]


@dataclass(frozen=True)
class Strategy:
    """What all strategies share. The defaults suit a step that runs whole on each device."""

    plan: ParallelPlan
    microbatch_gradient: MicrobatchGradient

    @property
    def microbatches(self) -> int:
        return self.plan.microbatching.microbatches

    @property
    def gradient_scale(self) -> int:
        """The factor from the summed `grads` to the gradient of the weighted sum of losses."""
        return self.plan.microbatching.microbatch_size

    def with_seed(self, seed: jax.Array) -> Self:
        return replace(self, microbatch_gradient=replace(self.microbatch_gradient, seed=seed))

    def gradient(self, model: Leaves, batch: Batch, step: jax.Array, i: jax.Array) -> Accumulator:
        """The gradient of this device's i-th microbatch."""
        return self.microbatch_gradient(model, _row(batch, i), step, self._first_index() + i)

    def accumulate(self, gradient_at: GradientAt) -> Any:
        """Adds up this device's microbatches, in the form that `sum_across_devices` takes."""
        batching = self.plan.microbatching
        count = self._own_count() if batching.has_padding else batching.per_device
        return accumulate(gradient_at, count)

    def sum_across_devices(self, local: Any) -> Accumulator:
        raise NotImplementedError

    def on_each_device(
        self, body: SumGradients, model: Leaves, batch: Batch, step: jax.Array, seed: jax.Array
    ) -> Accumulator:
        return body(model, batch, step, seed)

    def on_whole_arrays(self, update: Update, state: TrainState, total: Accumulator) -> StepResult:
        return update(state, total)

    def on_any_device(self, flags: jax.Array) -> jax.Array:
        return cast(jax.Array, jax.lax.pmax(flags, self.plan.axis_name))

    def _first_index(self) -> jax.Array:
        return jax.lax.axis_index(self.plan.axis_name) * self.plan.microbatching.per_device

    def _own_count(self) -> jax.Array:
        """How many of this device's microbatches are not padding."""
        left = self.microbatches - self._first_index()
        return jnp.clip(left, 0, self.plan.microbatching.per_device)


class Replicated(Strategy):
    """Data parallelism under `pmap` or `shard_map`: gradients are averaged by `pmean`."""

    @property
    def gradient_scale(self) -> int:
        return super().gradient_scale * self.plan.microbatching.devices

    def sum_across_devices(self, local: Accumulator) -> Accumulator:
        if self.plan.microbatching.devices == 1:
            return local
        axis = self.plan.axis_name
        grads = bucketed(lambda grads: jax.lax.pmean(grads, axis), local.grads)
        sums = bucketed(lambda sums: jax.lax.psum(sums, axis), local.sums)
        return Accumulator(grads, sums, jax.lax.pmax(local.maxima, axis))


class Deterministic(Strategy):
    """Data parallelism whose every rounding is the same on any number of devices."""

    def gradient(self, model: Leaves, batch: Batch, step: jax.Array, i: jax.Array) -> Accumulator:
        inputs = model, _row(batch, i), step, self._first_index() + i
        gradient = functools.partial(self.microbatch_gradient, *inputs)
        return deterministic.unfused(gradient, step, deterministic.with_plain_matmuls)

    def accumulate(self, gradient_at: GradientAt) -> deterministic.Branch:
        most = self.plan.microbatching.per_device
        return deterministic.sum_branch(gradient_at, self._own_count(), most)

    def sum_across_devices(self, local: deterministic.Branch) -> Accumulator:
        devices = self.plan.microbatching.devices
        return deterministic.sum_branches(local, devices, self.plan.axis_name)

    def on_whole_arrays(self, update: Update, state: TrainState, total: Accumulator) -> StepResult:
        return deterministic.unfused(lambda: update(state, total), state.step + 1)


@dataclass(frozen=True)
class Sharded(Strategy):
    """FSDP and tensor parallelism: each device computes the gradients of its own shards.

    The update is written for whole arrays and partitioned by XLA, so clipping, Muon and any
    other optimizer do exactly what they do on one device.
    """

    mesh: DeviceMesh
    state_partitions: TrainState
    update_partitions: dict[str, Partition]
    """How the optimizer wants each gradient to be sharded."""

    def gradient(self, model: Leaves, batch: Batch, step: jax.Array, i: jax.Array) -> Accumulator:
        plan, index = self.plan, self._first_index() + i
        # Every device must join every collective, so padding is computed too, and then dropped.
        is_real = index < self.microbatches if plan.microbatching.has_padding else True
        gather = WeightGatherer(plan.partitions, plan.axis_name, is_real)
        local = self.microbatch_gradient(model, _row(batch, i), step, index, gather)
        # The backward pass of each all-gather has summed these over the devices already.
        summed = {n: g for n, g in local.grads.items() if plan.partitions[n].fsdp_axis is not None}
        local = local._replace(grads={n: g for n, g in local.grads.items() if n not in summed})
        if plan.microbatching.has_padding:
            local = jax.tree.map(functools.partial(jnp.where, is_real), local, empty_like(local))
        return self._sum_over_shards(local, summed) if plan.is_fsdp else local

    def accumulate(self, gradient_at: GradientAt) -> Accumulator:
        return accumulate(gradient_at, self.plan.microbatching.per_device)

    def sum_across_devices(self, local: Accumulator) -> Accumulator:
        axes = self.plan.data_axes
        replicas = tuple(a for a in axes if not self.plan.is_fsdp or a != self.plan.axis_name)
        grads, sums = jax.lax.psum(local.grads, replicas), jax.lax.psum(local.sums, axes)
        return Accumulator(grads, sums, jax.lax.pmax(local.maxima, axes))

    def on_each_device(
        self, body: SumGradients, model: Leaves, batch: Batch, step: jax.Array, seed: jax.Array
    ) -> Accumulator:
        trained = self.microbatch_gradient.model.trained
        grad_specs = {name: self.mesh.fsdp_spec(self.plan.partitions[name]) for name in trained}
        specs = Accumulator._make((grad_specs, REPLICATED, REPLICATED))
        mapped = self.mesh.over_shards(lambda shards, inputs: body(shards, *inputs), specs)
        by_rank = functools.partial(jnp.full, self.plan.dims.data_parallel)
        return mapped(model, (batch, by_rank(step), by_rank(seed)))

    def on_whole_arrays(self, update: Update, state: TrainState, total: Accumulator) -> StepResult:
        grads = unpadded(total.grads, {name: self.plan.partitions[name] for name in total.grads})
        for name, wanted in self.update_partitions.items():
            if name in grads and wanted != self.plan.partitions[name]:
                sharding = self.mesh.sharding(wanted)
                grads[name] = jax.lax.with_sharding_constraint(grads[name], sharding)
        state, output = update(unpadded(state, self.state_partitions), total._replace(grads=grads))
        return padded(state, self.state_partitions, self.plan.dims), output

    def on_any_device(self, flags: jax.Array) -> jax.Array:
        return flags.max(axis=0)

    def _first_index(self) -> jax.Array:
        return jax.lax.axis_index(self.plan.data_axes) * self.plan.microbatching.per_device

    def _sum_over_shards(self, local: Accumulator, summed: Leaves) -> Accumulator:
        """No device sees one microbatch's gradient, so noise is measured between these sums."""
        axis, sums = self.plan.axis_name, local.sums
        replicated: Any = jax.lax.psum(local.grads, axis)
        if self.microbatch_gradient.measures_noise:
            is_first = jax.lax.axis_index(axis) == 0
            squares = squared_norm(summed) + jnp.where(is_first, squared_norm(replicated), 0)
            weight = jax.lax.psum(sums["loss"].weight, axis)
            terms = noise_terms(squares, weight, self.plan.microbatching.microbatch_size)
            sums = sums | {"noise": terms | {"microbatches": terms["microbatches"] * is_first}}
        return Accumulator(summed | replicated, sums, local.maxima)


def _row(batch: Batch, i: jax.Array) -> Batch:
    return {name: microbatches[i] for name, microbatches in batch.items()}
