"""Hands the model to data that is made with it, on one host's own devices.

The data then needs no other host, so each may take as long as it likes.
"""

from collections.abc import Mapping, Set
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.local_copy import gathered, local_copy, spread
from quadriga.train.parallel.mesh import DeviceMesh


class HostModel:
    """Every host must make the same calls. The `constant` leaves are copied once at most."""

    def __init__(self, mesh: DeviceMesh, constant: Set[str]) -> None:
        self._mesh, self._constant = mesh, constant
        self._copied: Leaves = {}
        self._gathered: Leaves = {}

    def copied(self, leaves: Leaves, dtypes: Mapping[str, Any]) -> Leaves:
        """Gives a copy that outlives the next step. Constant leaves take these `dtypes`."""
        types = {n: dtypes[n] if n in self._constant else x.dtype for n, x in leaves.items()}
        copy = self._copied | local_copy(leaves, self._mesh, types, keep=True, skip=self._copied)
        self._copied = {name: x for name, x in copy.items() if name in self._constant}
        return copy

    def lent(self, leaves: Leaves) -> Leaves:
        """Gives the model on all of this host's devices, until the next step.

        A leaf of which the host holds every shard is not copied. Any other is gathered, and
        sharded anew over the host's devices.
        """
        host, lent = self._host_mesh(), dict(self._gathered)
        for name in sorted(leaves.keys() - lent.keys()):
            leaf, partition = leaves[name], self._mesh.plan.partitions[name]
            spec, sizes = self._mesh.sharding(partition).spec, self._mesh.jax_mesh.shape
            is_here = all(host.shape[axis] == sizes[axis] for axis in filter(None, spec))
            if is_here and leaf.shape == partition.shape:
                shards = {shard.device: shard.data for shard in leaf.addressable_shards}
                lent[name] = jax.make_array_from_single_device_arrays(
                    leaf.shape, NamedSharding(host, spec), [shards[d] for d in host.devices.flat]
                )
            else:
                whole = gathered(leaf, partition.shape, self._mesh)
                lent[name] = jax.device_put(whole, spread(whole.shape, host), may_alias=False)
                if name in self._constant:
                    self._gathered[name] = lent[name]
        return lent

    def _host_mesh(self) -> Mesh:
        mesh = self._mesh.jax_mesh
        if len(mesh.local_devices) % self._mesh.plan.dims.tensor == 0:
            return cast(Mesh, mesh.local_mesh)
        # The tensor axis spans hosts. With a size of 1 there, no split leaf counts as held.
        shape = -1, *[1] * (len(mesh.axis_names) - 1)
        return Mesh(np.reshape(mesh.local_devices, shape), mesh.axis_names)
