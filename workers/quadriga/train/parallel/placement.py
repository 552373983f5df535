"""Brings a state onto the devices shard by shard: from `init`, weights or a checkpoint."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from quadriga.train.core.arrays import Placed, PlacedState, SavedState, Sliceable, Weights
from quadriga.train.core.errors import TaskError, definition_of, explained
from quadriga.train.core.gang import Gang
from quadriga.train.models.layout import Leaves, is_key
from quadriga.train.parallel.mesh import DeviceMesh
from quadriga.train.planning.carry_over import with_muon_sides, with_skipped_steps
from quadriga.train.planning.init import InitialModel
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.sharding_rules import Partition, partition_of
from quadriga.train.planning.state import (
    TrainState,
    by_part_and_name,
    differences,
    initial_state,
    padded,
    state_partitions,
    unpadded,
    without_key_type,
)


class Placement:
    def __init__(self, rule: UpdateRule, mesh: DeviceMesh, leaves: Leaves) -> None:
        self._rule, self._mesh, self._dims = rule, mesh, mesh.plan.dims
        with explained():
            self.shapes: TrainState = jax.eval_shape(functools.partial(initial_state, rule), leaves)
        self.partitions = state_partitions(rule, self._dims, self.shapes)
        self.shardings: TrainState = jax.tree.map(mesh.sharding, self.partitions)
        self._splits_by_name = by_part_and_name(self.partitions)
        self._gather = jax.jit(
            lambda leaves: unpadded(leaves, self.partitions.model), out_shardings=mesh.replicated
        )

    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings, which are enough to compile a step."""

        def abstract(like: Any, partition: Partition, sharding: Any) -> Any:
            shape = partition.padded_shape(self._dims)
            return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)

        state: TrainState = jax.tree.map(abstract, self.shapes, self.partitions, self.shardings)
        return state

    def initialise(self, initial: InitialModel, gang: Gang) -> TrainState:
        if any(gang.differ(initial.literals)):
            raise TaskError(
                f"{definition_of(self._rule.task.init)}: init draws a different seed or number on "
                "each host, and under fsdp or tensor each makes its own part of the model. Draw "
                "from the key that init is given."
            )
        # All hosts take the leader's values, in case init uses randomness other than its key.
        inputs = gang.broadcast_from_leader([np.asarray(array) for array in initial.inputs])
        partitions = [partition_of(array.shape, self._dims) for array in inputs]
        placed = [self._mesh.place(x, s, x.dtype) for x, s in zip(inputs, partitions, strict=True)]
        return self._complete(lambda placed: initial.make(unpadded(placed, partitions)), placed)

    def start_from(self, weights: Weights, origin: str) -> TrainState:
        wanted, partitions = self.shapes.model, self._rule.model_partitions
        weights = self._rule.model.layout.arrays_among(weights, origin)
        require_fit(weights, wanted, origin)
        placed = {
            n: self._mesh.place(weights[n], partitions[n], x.dtype) for n, x in wanted.items()
        }
        return self._complete(lambda placed: unpadded(placed, partitions), placed)

    def restore(self, saved: SavedState, origin: str, *, casts_floats: bool) -> TrainState:
        """Refuses a checkpoint whose leaves differ from this state's, and names those leaves."""
        parts, saved = by_part_and_name(self.shapes), with_skipped_steps(saved)
        if self._rule.is_muon:
            saved = with_muon_sides(saved, parts["optimizer"], self._rule.spec.optimizer)
        found, wanted = _flat(saved), _flat(parts)
        stored = {
            n: jax.eval_shape(without_key_type, x) if is_key(x) else x for n, x in wanted.items()
        }
        if mismatch := differences(found, stored, casts_floats=casts_floats):
            raise TaskError(
                f"{origin} was written for another model or optimizer: {mismatch}. "
                "Undo the change, or start a new job."
            )
        partitions = _flat(self._splits_by_name)
        leaves = [
            self._restore(found[name], like, partitions[name]) for name, like in wanted.items()
        ]
        state: TrainState = jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)
        return state

    def arrays(self, state: TrainState) -> PlacedState:
        def placed(array: jax.Array, partition: Partition) -> Placed:
            return Placed(
                data := without_key_type(array),
                data.shape if partition.is_replicated else partition.shape,
            )

        return {
            part: {name: placed(x, self._splits_by_name[part][name]) for name, x in named.items()}
            for part, named in by_part_and_name(state).items()
        }

    def gather(self, leaves: Leaves) -> Leaves:
        """The whole model on every device. In a gang, every host must ask."""
        return self._gather(leaves) if self._mesh.plan.is_sharded else leaves

    def _restore(self, array: Sliceable, like: Any, partition: Partition) -> jax.Array:
        if not is_key(like):
            return self._mesh.place(array, partition, like.dtype)
        data = self._mesh.place(array, Partition(tuple(array.shape)), array.dtype)
        key: jax.Array = jax.random.wrap_key_data(data, dtype=like.dtype)
        return key

    def _complete(self, make_model: Callable[[Any], Leaves], inputs: Any) -> TrainState:
        def make_state(inputs: Any) -> TrainState:
            state = initial_state(self._rule, make_model(inputs))
            strong: TrainState = jax.tree.map(
                lambda x, like: jax.numpy.asarray(x, like.dtype), state, self.shapes
            )
            return padded(strong, self.partitions, self._dims)

        with explained():
            make = self._mesh.jit(make_state, donate=False, out_shardings=self.shardings)
            state: TrainState = make(inputs)
        return state


def require_fit(weights: Weights, wanted: Leaves, origin: str) -> None:
    if mismatch := differences(weights, wanted, casts_floats=True):
        raise TaskError(f"The weights of {origin or 'the task'} do not fit this model: {mismatch}.")


def _flat(parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{part}/{name}": x for part, named in parts.items() for name, x in named.items()}
