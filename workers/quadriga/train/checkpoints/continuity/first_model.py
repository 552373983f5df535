"""Records the weights that a job started from, so that a later attempt can make them again."""

import contextlib
import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from quadriga.train.checkpoints.continuity.metadata import first_weights
from quadriga.train.checkpoints.format import MANIFEST
from quadriga.train.checkpoints.resuming import reading
from quadriga.train.core.gang import Gang
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.mesh import DeviceMesh
from quadriga.train.parallel.placement import Placement
from quadriga.train.planning.init import InitialModel, computed_model, traced_model
from quadriga.train.planning.plan import Plan
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec
from quadriga.wire.storage import Folder


@dataclass(frozen=True)
class FirstModel:
    checkpoint: str
    """The one that it was taken from, or "" for the task's `weights` and `init`."""
    seed: int
    precision: str | None
    checksum: str
    """Of the leaves that were given. It is the same under any sharding."""
    magnitude: float
    """The sum over the sizes of `init`'s values, which other devices may round differently."""

    @property
    def identity(self) -> tuple[object, ...]:
        return self.seed, self.precision, self.checksum, f"{self.magnitude:.3g}"


def describe(leaves: Leaves, given: Collection[str], checkpoint: str, spec: JobSpec) -> FirstModel:
    """Every host must call it."""
    floats = [name for name in sorted(leaves) if jnp.issubdtype(leaves[name].dtype, jnp.floating)]
    bits = [int(_sum_of_bits(leaves[name])) for name in floats if name in given]
    magnitude = sum(float(_magnitude(leaves[name])) for name in floats if name not in given)
    checksum = hashlib.sha256(repr(bits).encode()).hexdigest()[:32]
    return FirstModel(checkpoint, spec.seed, spec.precision, checksum, magnitude)


def remade(
    first: FirstModel,
    plan: Plan,
    initial: InitialModel,
    mesh: DeviceMesh,
    gang: Gang,
    root: Folder | None = None,
) -> Leaves:
    """Puts those weights on the devices, or raises InputError if they are gone or have changed.

    `root` is the job's own folder.
    """
    task, url = plan.task, first.checkpoint
    if url:
        url = gang.first_text(_whereabouts(url, plan.spec.init_from, root))
    if first.seed != plan.spec.seed:
        initial = traced_model(task, first.seed) or computed_model(task, first.seed)
    with reading(Folder.at(url)) if url else contextlib.nullcontext():
        given = first_weights(task, url or None, plan.model.layout, initial.leaves)
        placement = Placement(plan.update_rule, mesh, initial.leaves)
        leaves = placement.initialise(initial, gang, given).model
    now = describe(leaves, given, url, plan.spec)
    is_close = math.isclose(now.magnitude, first.magnitude, rel_tol=1e-4)
    if now.checksum != first.checksum or not is_close:
        raise InputError(f"{url or 'The task'} now gives other weights.")
    return leaves


def _whereabouts(url: str, init_from: str | None, root: Folder | None) -> str:
    """Follows a checkpoint that has moved with its job, or with `init_from`.

    The checksum then tells whether it is the same one.
    """
    was, source = Folder.at(url), Folder.at(init_from) if init_from else None
    within = [folder / was.name for folder in (source, root) if folder]
    for folder in filter(None, (was, *within, source)):
        with contextlib.suppress(OSError):
            if MANIFEST in folder.names():
                return folder.url
    return url


@jax.jit
def _sum_of_bits(leaf: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.float32(leaf), jnp.uint32).sum()


@jax.jit
def _magnitude(leaf: jax.Array) -> jax.Array:
    return jnp.abs(jnp.float32(leaf)).sum(where=jnp.isfinite(leaf))
