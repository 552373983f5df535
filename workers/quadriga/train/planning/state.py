"""The state that a step reads and writes, and how it is sharded."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from quadriga.train.core.norms import is_complex, is_real
from quadriga.train.core.tree_paths import named_leaves
from quadriga.train.models.layout import Leaves, is_key
from quadriga.train.planning.gradient_stats import GradientStats, initial_gradient_stats
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.sharding_rules import (
    ParallelDims,
    Partition,
    optimizer_partition,
    resized,
)

T = TypeVar("T")


class TrainState(NamedTuple):
    step: jax.Array
    """Steps done, which is also the position in the data."""
    model: Leaves
    optimizer: Any
    ema: Leaves
    monitor: GradientStats
    """Checkpoints store each field under its name, so none can be renamed."""

    @property
    def eval_model(self) -> Leaves:
        """The model with its averaged weights, if any, cast to the model's own types."""
        dtypes = {name: self.model[name].dtype for name in self.ema}
        return self.model | {name: mean.astype(dtypes[name]) for name, mean in self.ema.items()}


def initial_state(rule: UpdateRule, leaves: Leaves) -> TrainState:
    params = widened(rule.model.params(leaves))
    return TrainState(
        step=jnp.int32(0),
        model=leaves if rule.spec.precision == "float32" else leaves | params,
        optimizer=rule.optimizer(params, 1.0).init(params),
        ema=params if rule.spec.ema is not None else {},
        monitor=initial_gradient_stats(),
    )


def widened(leaves: Leaves) -> Leaves:
    """Casts to float32 or wider, as gradient sums and optimizer state need."""
    return {n: x.astype(jnp.promote_types(x.dtype, jnp.float32)) for n, x in leaves.items()}


def state_partitions(rule: UpdateRule, dims: ParallelDims, shapes: TrainState) -> TrainState:
    """A Partition for each leaf. The model, its average and the optimizer's state are sharded."""
    replicated = jax.tree.map(lambda leaf: Partition(leaf.shape), shapes)
    optimizer = [
        Partition(leaf.shape)
        if is_key(leaf)
        else optimizer_partition(name, leaf.shape, rule.partitions, dims)
        for name, leaf in named_leaves(shapes.optimizer, "optimizer").items()
    ]
    partitions: TrainState = replicated._replace(
        model=rule.model_partitions,
        optimizer=jax.tree.unflatten(jax.tree.structure(shapes.optimizer), optimizer),
        ema={name: rule.model_partitions[name] for name in shapes.ema},
    )
    return partitions


def padded(tree: T, partitions: Any, dims: ParallelDims) -> T:
    result: T = jax.tree.map(
        lambda x, partition: resized(x, partition.padded_shape(dims)), tree, partitions
    )
    return result


def unpadded(tree: T, partitions: Any) -> T:
    result: T = jax.tree.map(lambda x, partition: resized(x, partition.shape), tree, partitions)
    return result


def by_part_and_name(state: TrainState) -> dict[str, dict[str, Any]]:
    return {part: named_leaves(tree, part) for part, tree in state._asdict().items()}


def without_key_type(leaf: jax.Array) -> jax.Array:
    """Turns a typed random key into its uint32 data, which can be stored."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def differences(
    found: Mapping[str, Any], wanted: Mapping[str, Any], *, casts_floats: bool = False
) -> str:
    """Names the arrays that differ in shape or type, or that one side lacks."""

    def describe(leaf: Any) -> str:
        return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"

    def fits(was: Any, now: Any) -> bool:
        if casts_floats and any(kind(was) and kind(now) for kind in (is_real, is_complex)):
            return bool(tuple(was.shape) == now.shape)
        return describe(was) == describe(now)

    lines = [
        f"{name} was {describe(found.get(name))} and is now {describe(wanted.get(name))}"
        for name in sorted(found.keys() | wanted.keys())
        if not fits(found.get(name), wanted.get(name))
    ]
    more = [f"and {len(lines) - 8} more"] if len(lines) > 8 else []
    return "; ".join(lines[:8] + more)
