"""Puts arrays on the devices, and runs a per-device function on each by `shard_map` or `pmap`."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from quadriga.train.core.arrays import Sliceable
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.xla import compiler_options, overlap_options
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.sharding_rules import Partition, resized
from quadriga.train.planning.tracing import as_only_device

T = TypeVar("T")

TENSOR_AXIS = "tensor"
REPLICATED = PartitionSpec()


class DeviceMesh:
    def __init__(self, plan: Plan, devices: Sequence[Any]) -> None:
        self._plan, self.devices = plan, list(devices)
        dims, own = plan.dims, local_positions(devices)
        self.data_ranks = range(own.start // dims.tensor, (own.stop - 1) // dims.tensor + 1)
        """This host's places among the microbatches that run at once."""
        self._is_pmap = plan.spec.parallelism.strategy == "pmap"
        # pmap takes each host's own part of an array; shard_map takes the whole.
        on_mesh = np.array(self.devices[own.start : own.stop] if self._is_pmap else self.devices)
        sizes = dict.fromkeys(plan.data_axes, dims.copies) | {plan.axis_name: -1}
        sizes |= {TENSOR_AXIS: dims.tensor} if dims.tensor > 1 else {}
        self.jax_mesh = Mesh(on_mesh.reshape(tuple(sizes.values())), tuple(sizes))
        self.replicated = NamedSharding(self.jax_mesh, REPLICATED)
        self.batch_sharding = NamedSharding(self.jax_mesh, PartitionSpec(plan.data_axes))

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        platform, deterministic = self.devices[0].platform, self._plan.spec.deterministic
        has_remat, is_fsdp = self._plan.trace.has_remat, self._plan.is_fsdp
        options = compiler_options(platform, deterministic, has_remat=has_remat, is_fsdp=is_fsdp)
        overlaps = len(self.devices) > 1 and not deterministic
        return options | (overlap_options(platform) if overlaps else {})

    def jit(self, function: Callable[..., Any], *, donate: bool, **options: Any) -> Any:
        donated = (0,) if donate else ()
        return jax.jit(function, donate_argnums=donated, compiler_options=self._options, **options)

    def compile(self, body: Callable[[Any, Any], Any], *, donate: bool) -> Any:
        """`body` takes a replicated value and its slot's row, and returns replicated values."""
        if not self._is_pmap:
            return self.jit(self._shard_map(body, REPLICATED, REPLICATED), donate=donate)
        pmapped = jax.pmap(
            body,
            self._plan.axis_name,
            in_axes=(None, 0),
            out_axes=None,
            devices=self.devices,
            donate_argnums=(0,) if donate else (),
        )
        # Under jit it would not join the hosts' parts.
        return (
            pmapped if self.jax_mesh.size < len(self.devices) else self.jit(pmapped, donate=donate)
        )

    def over_shards(
        self, body: Callable[[Leaves, Any], T], out_specs: Any = REPLICATED
    ) -> Callable[[Leaves, Any], T]:
        """`body` takes its fsdp shards of the model. XLA itself divides its work for `tensor`."""
        partitions, fsdp_only = self._plan.partitions, self._plan.dims._replace(tensor=1)
        mapped = self._shard_map(
            body, {n: self.fsdp_spec(s) for n, s in partitions.items()}, out_specs
        )

        def run(model: Leaves, work: Any) -> T:
            shapes = {name: split.padded_shape(fsdp_only) for name, split in partitions.items()}
            return mapped({name: resized(leaf, shapes[name]) for name, leaf in model.items()}, work)

        return run

    def _shard_map(
        self, body: Callable[[Any, Any], T], first_specs: Any, out_specs: Any
    ) -> Callable[[Any, Any], T]:
        def per_device(first: Any, work: Any) -> T:
            return body(first, jax.tree.map(lambda rows: rows[0], work))

        def alone(first: Any, work: Any) -> T:
            with jax.sharding.use_abstract_mesh(self.jax_mesh.abstract_mesh):
                return as_only_device(self._plan.axis_name, per_device, first, work)

        if self._plan.dims.width == 1 < self._plan.dims.tensor:
            return alone  # XLA refuses a collective over one device beside an automatic axis.
        # With check_vma, grad would sum over devices by itself, and users' scans would raise.
        return jax.shard_map(
            per_device,
            mesh=self.jax_mesh,
            in_specs=(first_specs, self.batch_sharding.spec),
            out_specs=out_specs,
            axis_names=frozenset(self._plan.data_axes),
            check_vma=False,
        )

    def fsdp_spec(self, split: Partition) -> PartitionSpec:
        return self.sharding(Partition(split.shape, split.fsdp_axis)).spec

    def sharding(self, split: Partition) -> NamedSharding:
        if split.is_whole:
            return self.replicated
        names = {split.fsdp_axis: self._plan.axis_name, split.tensor_axis: TENSOR_AXIS}
        return NamedSharding(self.jax_mesh, PartitionSpec(*map(names.get, range(len(split.shape)))))

    def place(self, array: Sliceable, split: Partition, dtype: Any) -> jax.Array:
        """Reads only the blocks that this host's devices hold."""
        dims = self._plan.dims

        @functools.cache
        def block(starts: tuple[int, ...]) -> np.ndarray:
            padded = np.zeros(split.block_shape(dims), dtype)
            stops = np.minimum(np.add(starts, padded.shape), split.shape).astype(int).tolist()
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                found = np.asarray(array[tuple(map(slice, starts, stops))])
                padded[tuple(map(slice, found.shape))] = found
            return padded

        return jax.make_array_from_callback(
            split.padded_shape(dims),
            self.sharding(split),
            lambda index: block(tuple(part.start or 0 for part in index or ())),
        )

    def shard(self, tree: T) -> T:
        """Puts row i of each array on the devices of this host's slot i."""
        if self.batch_sharding.is_fully_addressable:
            return typing.cast(T, jax.device_put(tree, self.batch_sharding))

        def place(rows: np.ndarray) -> jax.Array:
            def row(index: Any) -> np.ndarray:
                first: int = (index[0].start or 0) - self.data_ranks.start
                return rows[first : first + 1]

            shape = (self._plan.dims.width, *rows.shape[1:])
            return jax.make_array_from_callback(shape, self.batch_sharding, row)

        placed: T = jax.tree.map(place, tree)
        return placed


def local_positions(devices: Sequence[Any]) -> range:
    """Where this host's devices stand among `devices`, which are ordered by host."""
    own = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
    return range(own[0], own[-1] + 1)


def on_one_device(tree: T) -> T:
    """This host's first copy of replicated arrays, without a transfer."""
    local: T = jax.tree.map(lambda array: array.addressable_data(0), tree)
    return local
