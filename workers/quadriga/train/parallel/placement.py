"""Brings a state onto the devices shard by shard: from `init`, weights or a checkpoint."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.random import key_data, wrap_key_data

from quadriga.train.core.arrays import Placed, PlacedState, SavedState, Sliceable, Weights
from quadriga.train.core.errors import TaskError, definition_of, explained
from quadriga.train.core.gang import Gang
from quadriga.train.core.narrow_weights import is_narrowed
from quadriga.train.models.layout import Leaves, is_key
from quadriga.train.parallel.mesh import DeviceMesh, on_one_device
from quadriga.train.planning.carry_over import (
    as_stored,
    check_parents_model,
    differences,
    with_muon_sides,
    with_skipped_steps,
)
from quadriga.train.planning.init import InitialModel
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.optimizer_changes import kept_by_fork
from quadriga.train.planning.pretrained import unsaved_leaves
from quadriga.train.planning.sharding_rules import Partition, padded, partition_of, unpadded
from quadriga.train.planning.state import (
    TrainState,
    initial_state,
    state_partitions,
    with_narrow_frozen,
)
from quadriga.wire.jobs.spec import OptimizerSpec


class Placement:
    def __init__(self, rule: UpdateRule, mesh: DeviceMesh, leaves: Leaves) -> None:
        self._rule, self._mesh, self._dims = rule, mesh, mesh.plan.dims
        with explained():
            self.shapes: TrainState = jax.eval_shape(functools.partial(initial_state, rule), leaves)
        self.partitions = state_partitions(rule, self._dims, self.shapes)
        self.shardings: TrainState = jax.tree.map(mesh.sharding, self.partitions)
        self._by_name = self.partitions.named_leaves()
        self._unsaved = {("model", name) for name in unsaved_leaves(rule.task, rule.model.layout)}
        self._gather = jax.jit(
            lambda leaves: unpadded(leaves, self.partitions.model), out_shardings=mesh.replicated
        )

    def expect(self, given: Weights) -> None:
        """Fits the state's types to the weights that it will be made from."""
        self.shapes = with_narrow_frozen(self._rule, self.shapes, given)

    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings, which are enough to compile a step."""

        def abstract(like: Any, partition: Partition, sharding: Any) -> Any:
            shape = partition.padded_shape(self._dims)
            return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)

        return TrainState(*jax.tree.map(abstract, self.shapes, self.partitions, self.shardings))

    def initialise(self, initial: InitialModel, gang: Gang, given: Weights) -> TrainState:
        """Takes the leaves that are `given`, and the others from `init`."""
        self.expect(given)
        wanted, partitions = self.shapes.model, self._rule.model_partitions
        placed = {n: self._mesh.place(x, partitions[n], wanted[n].dtype) for n, x in given.items()}
        is_whole = len(given) == len(wanted)
        inputs = [] if is_whole else self._inputs_of(initial, gang)
        cuts = [partition_of(array.shape, self._dims) for array in inputs]

        def make_others(inputs: list[jax.Array]) -> Leaves:
            return {} if is_whole else initial.make(unpadded(inputs, cuts))

        inputs = [self._mesh.place(x, cut, x.dtype) for x, cut in zip(inputs, cuts, strict=True)]
        return self._complete(placed, make_others, inputs)

    def restore(self, saved: SavedState, origin: str, *, casts_floats: bool) -> TrainState:
        """Refuses a checkpoint whose leaves differ from this state's, and names those leaves."""
        self.expect(saved["model"])
        found, wanted = _flat(saved), _flat(self.shapes.named_leaves())
        # A leaf that was stored narrow is widened if it has to change from now on.
        widened = {
            f"model/{name}": jax.ShapeDtypeStruct(x.shape, like.dtype)
            for name, like in self.shapes.model.items()
            if (x := saved["model"].get(name)) is not None and is_narrowed(x.dtype, like.dtype)
        }
        if mismatch := differences(found | widened, as_stored(wanted), casts_floats=casts_floats):
            raise TaskError(
                f"{origin} was written for another model or optimizer: {mismatch}. "
                "Undo the change, or start a new job."
            )
        return self._state_of(found, {})

    def take_over(self, saved: SavedState) -> tuple[TrainState, list[str]]:
        """Restores a parent's state for its fork, and says what starts afresh or is dropped."""
        check_parents_model(saved["model"], self.shapes.model)
        self.expect(saved["model"])
        kept, notes = kept_by_fork(saved, self.shapes)
        found, partitions = _flat(kept), self._rule.model_partitions
        if _flat(self.shapes.named_leaves()).keys() <= found.keys():
            return self._state_of(found, {}), notes
        model = {
            name: self._restore(saved["model"][name], like, partitions[name])
            for name, like in self.shapes.model.items()
        }
        first = self._complete(model, make_others=lambda _: {}, inputs=None).named_leaves()
        fresh = {name: array for name, array in _flat(first).items() if name not in found}
        del model, first  # They would double the memory that the state takes.
        return self._state_of(found, fresh), notes

    def arrays(self, state: TrainState) -> PlacedState:
        """What a checkpoint holds."""

        def placed(array: jax.Array, partition: Partition) -> Placed:
            data = key_data(array) if is_key(array) else array
            return Placed(data, data.shape if partition.is_replicated else partition.shape)

        return {
            field: {
                name: placed(x, self._by_name[field][name])
                for name, x in named.items()
                if (field, name) not in self._unsaved
            }
            for field, named in state.named_leaves().items()
        }

    def gather(self, leaves: Leaves) -> Leaves:
        """Brings the whole model to one device, until the next step. Every host must call it."""
        return on_one_device(self._gather(leaves) if self._mesh.plan.is_sharded else leaves)

    def upgraded(self, saved: SavedState, optimizer: OptimizerSpec) -> SavedState:
        """A state from an earlier release, as `restore` and `take_over` take it."""
        saved = with_skipped_steps(saved)
        if not self._rule.is_muon:
            return saved
        return with_muon_sides(saved, self._by_name["optimizer"], optimizer)

    def _state_of(self, found: Weights, placed: Leaves) -> TrainState:
        partitions = _flat(self._by_name)
        leaves = [
            placed[name] if name in placed else self._restore(found[name], like, partitions[name])
            for name, like in _flat(self.shapes.named_leaves()).items()
        ]
        return cast(TrainState, jax.tree.unflatten(jax.tree.structure(self.shapes), leaves))

    def _inputs_of(self, initial: InitialModel, gang: Gang) -> list[Any]:
        if any(gang.differ(initial.literals)):
            raise TaskError(
                f"{definition_of(self._rule.task.init)}: init draws a different seed or number on "
                "each host, and under fsdp or tensor, or with partial weights, each makes its own "
                "part of the model. Draw from the key that init is given."
            )
        # All hosts take the leader's values, in case init uses randomness other than its key.
        return list(gang.broadcast_from_leader([np.asarray(array) for array in initial.inputs]))

    def _restore(self, array: Sliceable, like: Any, partition: Partition) -> jax.Array:
        if not is_key(like):
            return self._mesh.place(array, partition, like.dtype)
        data = self._mesh.place(array, Partition(tuple(array.shape)), array.dtype)
        return cast(jax.Array, wrap_key_data(data, dtype=like.dtype))

    def _complete(
        self, placed: Leaves, make_others: Callable[[Any], Leaves], inputs: Any
    ) -> TrainState:
        """Builds a first state. It takes over the memory of the `placed` leaves."""
        partitions = {name: self._rule.model_partitions[name] for name in placed}

        def make_state(placed: Leaves, inputs: Any) -> Any:
            state = initial_state(self._rule, make_others(inputs) | unpadded(placed, partitions))
            # A weak type would change at the first step, which would then be compiled again.
            strong = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, self.shapes)
            return padded(strong, self.partitions, self._dims)

        with explained():
            make = self._mesh.jit(make_state, donate=True, out_shardings=self.shardings)
            return cast(TrainState, make(placed, inputs))


def _flat(parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{part}/{name}": x for part, named in parts.items() for name, x in named.items()}
