"""Copies a model to one host's own devices, where code can use it without the other hosts."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.footprint import limit_bytes
from quadriga.train.parallel.mesh import DeviceMesh, on_one_device

ONE_DEVICE_SHARE = 0.25
"""A sharded model whose copy would take more of one device's memory is spread over the host's."""


def local_copy(
    leaves: Leaves,
    mesh: DeviceMesh,
    dtypes: Mapping[str, Any],
    *,
    keep: bool,
    skip: Collection[str] = (),
) -> Leaves:
    """Every host must call it, and those that do not `keep` the copy get nothing.

    The copy shares no buffer with `leaves`, so it may be kept, changed or donated. The leaves to
    `skip` were copied before, and only count towards its size.
    """
    devices = [device for device in mesh.devices if device.process_index == jax.process_index()]
    shapes = {name: mesh.plan.partitions[name].shape for name in leaves}
    size_bytes = sum(math.prod(shapes[n]) * np.dtype(dtypes[n]).itemsize for n in leaves)
    if not mesh.plan.is_sharded or size_bytes <= ONE_DEVICE_SHARE * limit_bytes(devices):
        devices = devices[:1]
    copy, host = {}, Mesh(np.array(devices), ("host",))
    for name in sorted(leaves.keys() - skip):
        whole = gathered(leaves[name], shapes[name], mesh)
        if keep:
            place = spread(whole.shape, host) if host.size > 1 else devices[0]
            copy[name] = jax.device_put(whole.astype(dtypes[name]), place, may_alias=False)
    return copy


def gathered(leaf: jax.Array, shape: tuple[int, ...], mesh: DeviceMesh) -> jax.Array:
    """Brings one leaf to one device. It waits, since no device may have room for all at once."""
    if mesh.plan.is_sharded:
        whole = jax.jit(_unpadded, static_argnums=1, out_shardings=mesh.replicated)
        leaf = whole(leaf, shape).block_until_ready()
    return on_one_device(leaf)


def spread(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """Shards the first axis that divides evenly among all the devices, if there is one."""
    even = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    spec = PartitionSpec(*[None] * even[0], mesh.axis_names) if even else PartitionSpec()
    return NamedSharding(mesh, spec)


def _unpadded(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return leaf[tuple(map(slice, shape))]
