"""Runs the sampler's program on the devices that hold the model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.sampler.decoding import Decoding, Drawn, decode
from quadriga.train.parallel.footprint import limit_bytes
from quadriga.train.parallel.xla import accelerator_options, compiler_options
from quadriga.wire.errors import InputError

_MOST_ROWS = {"cpu": 64, "gpu": 512, "tpu": 512}
"""With more rows than this, a device decodes no more tokens a second."""
_CACHE_SHARE = 1 / 8
"""The part of a device's memory that the caches may take by default."""


@dataclass(frozen=True)
class ModelDevices:
    """Replicas take different prompts, and end independently. Shards work on the same ones."""

    mesh: Mesh
    is_sharded: bool

    @staticmethod
    def of(model: Any) -> "ModelDevices":
        shardings = [x.sharding for x in jax.tree.leaves(model) if isinstance(x, jax.Array)]
        if not all(sharding.is_fully_addressable for sharding in shardings):
            raise InputError("generate needs a model that lies on this host's own devices.")
        is_sharded = not all(sharding.is_fully_replicated for sharding in shardings)
        for sharding in shardings:
            if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
                return ModelDevices(sharding.mesh, is_sharded)
        devices = list(shardings[0].device_set) if shardings else jax.local_devices()[:1]
        return ModelDevices(Mesh(np.array(devices), ("replica",)), is_sharded)

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def replicas(self) -> int:
        return 1 if self.is_sharded else self.mesh.size

    def most_prompts(self, config: TransformerConfig, settings: Decoding, length: int) -> int:
        """How many prompts of this `length` a replica takes at once by default."""
        slots = length + settings.completions * settings.max_new_tokens
        cache_bytes = 2 * 4 * config.layers * config.kv_heads * config.head_size * slots
        fitting = int(_CACHE_SHARE * limit_bytes(list(self.mesh.devices.flat))) // cache_bytes
        return max(min(_MOST_ROWS[self.platform] // settings.completions, fitting), 1)


@functools.lru_cache(maxsize=32)
def program(devices: ModelDevices, settings: Decoding, deterministic: bool) -> Callable[..., Drawn]:
    """Gives `decode` of the model, the prompts, the temperature and top_p, jitted."""
    mesh, whole, by_prompt = devices.mesh, PartitionSpec(), PartitionSpec(devices.mesh.axis_names)

    def sharded(cache: jax.Array) -> Any:
        """Divides it by heads, or else by rows, if either goes evenly."""
        for axis in (cache.ndim - 3, cache.ndim - 4):
            if cache.shape[axis] % mesh.size == 0:
                spec = PartitionSpec(*[None] * axis, mesh.axis_names)
                return jax.lax.with_sharding_constraint(cache, NamedSharding(mesh, spec))
        return cache

    def on_shards(*arguments: Any) -> Drawn:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return decode(settings, functools.partial(jax.tree.map, sharded), *arguments)

    on_replicas = jax.shard_map(
        functools.partial(decode, settings, lambda cache: cache),
        mesh=mesh,
        in_specs=(whole, by_prompt, whole, whole),
        out_specs=by_prompt,
        check_vma=False,
    )
    options = compiler_options(devices.platform, deterministic)
    options |= accelerator_options(mesh.devices.flat[0], overlaps_collectives=False)
    return jax.jit(on_shards if devices.is_sharded else on_replicas, compiler_options=options)
