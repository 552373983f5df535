"""Pure functions that decide which axis of each array is sharded across which devices."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from quadriga.train.core.tree_paths import matching, short_name
from quadriga.train.planning.init import InitialModel
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import ParallelismSpec

T = TypeVar("T")

TOLERABLE_PADDING = 1 / 16


class ParallelDims(NamedTuple):
    """The sizes of the mesh's axes. Devices along the first two take different microbatches."""

    replicas: int
    shards: int
    """How many devices share one replica under fsdp, and else 1."""
    tensor: int

    @property
    def data_parallel(self) -> int:
        """How many microbatches run at once."""
        return self.replicas * self.shards


def parallel_dims(
    parallelism: ParallelismSpec, devices: int, devices_per_host: int
) -> ParallelDims:
    tensor = parallelism.tensor
    if devices % tensor:
        raise InputError(f"parallelism.tensor {tensor} does not divide {devices} devices.")
    data_parallel = devices // tensor
    shards = data_parallel if parallelism.strategy == "fsdp" else 1
    if parallelism.within_host:
        shards = math.gcd(shards, max(devices_per_host // tensor, 1))
    return ParallelDims(data_parallel // shards, shards, tensor)


@dataclass(frozen=True)
class Partition:
    """An array's shape and its sharded axes, which are padded with zeros to divide evenly."""

    shape: tuple[int, ...]
    fsdp_axis: int | None = None
    tensor_axis: int | None = None

    @property
    def is_replicated(self) -> bool:
        return self.fsdp_axis is None and self.tensor_axis is None

    def parts(self, dims: ParallelDims) -> tuple[int, ...]:
        """The number of shards along each axis."""
        counts = {self.fsdp_axis: dims.shards, self.tensor_axis: dims.tensor}
        return tuple(counts.get(axis, 1) for axis in range(len(self.shape)))

    def shard_shape(self, dims: ParallelDims) -> tuple[int, ...]:
        """The shape of the shard that one device holds."""
        return tuple(-(-size // n) for size, n in zip(self.shape, self.parts(dims), strict=True))

    def padded_shape(self, dims: ParallelDims) -> tuple[int, ...]:
        return tuple(s * n for s, n in zip(self.shard_shape(dims), self.parts(dims), strict=True))


def resized(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Adds or drops zeros at the end of each axis."""
    if array.shape == shape:
        return array
    if all(new <= old for new, old in zip(shape, array.shape, strict=True)):
        return array[tuple(map(slice, shape))]
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def padded(tree: T, partitions: Any, dims: ParallelDims) -> T:
    return cast(T, jax.tree.map(lambda x, p: resized(x, p.padded_shape(dims)), tree, partitions))


def unpadded(tree: T, partitions: Any) -> T:
    return cast(T, jax.tree.map(lambda x, p: resized(x, p.shape), tree, partitions))


def partition_of(
    shape: tuple[int, ...], dims: ParallelDims, tensor_axis: int | None = None
) -> Partition:
    """Under fsdp, shards the first axis that needs little padding, but not a stack's layers."""

    def cost(axis: int) -> tuple[float, bool, float]:
        padding = -shape[axis] % dims.shards / shape[axis]
        return max(padding, TOLERABLE_PADDING), axis == 0 and len(shape) > 2, padding

    axes = [axis for axis, size in enumerate(shape) if size > 1 and axis != tensor_axis]
    is_worth_sharding = dims.shards > 1 and math.prod(shape) >= dims.shards and axes
    return Partition(shape, min(axes, key=cost) if is_worth_sharding else None, tensor_axis)


def model_partitions(
    initial: InitialModel, dims: ParallelDims, rules: Mapping[str, int], state: Collection[str]
) -> dict[str, Partition]:
    """Shards every leaf but the `state` that the loss changes, such as running statistics."""
    leaves = initial.leaves
    axes = _tensor_axes(rules, initial.layout.annotated_axes, leaves) if dims.tensor > 1 else {}
    sharded = {name: partition_of(x.shape, dims, axes.get(name)) for name, x in leaves.items()}
    return sharded | {name: Partition(leaves[name].shape) for name in state}


def optimizer_partition(
    name: str, shape: tuple[int, ...], model: Mapping[str, Partition], dims: ParallelDims
) -> Partition:
    """Shards an array, such as a momentum, like the parameter whose name its own ends in."""
    words = name.split("/")
    for start in range(len(words)):
        ending = "/".join(words[start:])
        partition = model.get(ending) or model.get(f"params/{ending}")
        if partition and partition.shape == shape:
            return partition
    return partition_of(shape, dims)


def _tensor_axes(
    rules: Mapping[str, int], annotated: Mapping[str, int], leaves: Mapping[str, Any]
) -> dict[str, int]:
    """Picks each leaf's tensor-parallel axis: by rule, by annotation, or with neither the last."""
    if not rules and not annotated:
        return {name: leaf.ndim - 1 for name, leaf in leaves.items() if leaf.ndim >= 2}
    ruled: dict[str, int] = {}
    for pattern, axis in sorted(rules.items()):
        for name in matching(pattern, leaves, "parallelism.tensor_rules"):
            axes = leaves[name].ndim
            if not -axes <= axis < axes:
                raise InputError(
                    f"parallelism.tensor_rules cuts axis {axis} of {short_name(name)}, which has "
                    f"the shape {list(leaves[name].shape)}. Narrow the pattern {pattern!r}."
                )
            if ruled.setdefault(name, axis % axes) != axis % axes:
                raise InputError(
                    f"parallelism.tensor_rules gives {short_name(name)} two different axes. "
                    f"Narrow the pattern {pattern!r}."
                )
    return {**annotated, **ruled}
