"""Finds Equinox's modules and state in a pytree.

Equinox is optional, and is never imported here: a tree can hold its classes only if the task has.
"""

import functools
import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.train.core.tree_paths import Keys, keyed_leaves, map_nodes, named_leaves


def loaded_equinox() -> Any:
    """The package, or None if nothing has imported it."""
    return sys.modules.get("equinox")


def is_module(node: Any) -> bool:
    return (eqx := loaded_equinox()) is not None and isinstance(node, eqx.Module)


def is_state(node: Any) -> bool:
    return (eqx := loaded_equinox()) is not None and isinstance(node, eqx.nn.State)


def is_model_with_state(tree: Any) -> bool:
    """Whether it is the pair that `eqx.nn.make_with_state` returns."""
    return type(tree) is tuple and len(tree) == 2 and is_module(tree[0]) and is_state(tree[1])


def modules_in(tree: Any) -> dict[Keys, Any]:
    """Every module by its path, however deep in other modules it lies."""
    found: dict[Keys, Any] = {(): tree} if is_module(tree) else {}
    for keys, node in keyed_leaves(tree, is_leaf=lambda node: node is not tree and is_module(node)):
        if keys and is_module(node):
            found |= {keys + inner: module for inner, module in modules_in(node).items()}
    return found


class States:
    """The `eqx.nn.State` objects in a model, whose leaves are named only by their positions."""

    def __init__(self, tree: Any, modules: dict[Keys, Any]) -> None:
        eqx = loaded_equinox()
        indices = {k: m.marker for k, m in modules.items() if isinstance(m, eqx.nn.StateIndex)}
        self.index_paths = set(indices)
        self.owners: dict[str, Keys] = {}
        """For each leaf of a State, the path of the `StateIndex` through which a layer uses it."""
        self._places: dict[Keys, dict[Hashable, Keys]] = {}
        for keys, entries in _states_in(tree).items():
            self._places[keys] = {marker: (*keys, str(i)) for i, marker in enumerate(entries)}
            for marker, value in entries.items():
                # Two models of one class have the same markers, and each lies beside its State.
                users = [path for path, other in indices.items() if other == marker]
                owner = max(users, key=lambda path: _shared_length(path, keys), default=keys)
                self.owners |= dict.fromkeys(_named(self._places[keys][marker], value), owner)

    def take_from(self, returned: Any) -> tuple[Any, dict[str, Any]]:
        """`returned` without its States, and their leaves under the names that the model has.

        Raises LookupError for a State that fits none of the model's, or several.
        """
        leaves: dict[str, Any] = {}
        states = _states_in(returned)
        for keys, entries in states.items():
            fitting = [k for k, places in self._places.items() if entries.keys() <= places.keys()]
            fitting = [keys] if keys in fitting else fitting
            if entries and len(fitting) != 1:
                raise LookupError(f"fits {len(fitting) or 'none'} of the model's")
            for marker, value in entries.items():
                leaves |= _named(self._places[fitting[0]][marker], value)
        return map_nodes(is_state, lambda _: None, returned) if states else returned, leaves


def with_lenient_states(tree: Any) -> Any:
    """`tree`, with States whose `set` compares only shapes and dtypes.

    Equinox also compares meshes, and inside `shard_map` a constant has none. That would refuse
    even its own BatchNorm, which sets a flag to `jnp.array(False)`.
    """
    if not _states_in(tree):
        return tree
    return map_nodes(is_state, functools.partial(_as, _lenient_state_class()), tree)


@functools.cache
def _lenient_state_class() -> Any:
    stock = loaded_equinox().nn.State

    def set_(self: Any, item: Any, value: Any) -> Any:
        value = jax.tree.map(jnp.asarray, value)
        old, new = (
            jax.tree.map(lambda x: f"{x.dtype}{x.shape}", v) for v in (self.get(item), value)
        )
        if jax.tree.flatten(old) != jax.tree.flatten(new):
            return stock.set(self, item, value)  # Raises Equinox's own error.
        entries = _entries(self) | {item.marker: value}
        return self.tree_unflatten(tuple(entries), tuple(entries.values()))

    def substate(self: Any, pytree: Any) -> Any:
        return _as(type(self), stock.substate(self, pytree))

    def update(self: Any, substate: Any) -> Any:
        return _as(type(self), stock.update(self, _as(stock, substate)))

    methods = {"set": set_, "substate": substate, "update": update}
    return jax.tree_util.register_pytree_node_class(type("State", (stock,), methods))


def _as(cls: Any, state: Any) -> Any:
    values, markers = state.tree_flatten()
    return cls.tree_unflatten(markers, values)


def _states_in(tree: Any) -> dict[Keys, dict[Hashable, Any]]:
    nodes = keyed_leaves(tree, is_leaf=is_state) if loaded_equinox() else []
    return {keys: _entries(node) for keys, node in nodes if is_state(node)}


def _entries(state: Any) -> dict[Hashable, Any]:
    values, markers = state.tree_flatten()
    return dict(zip(markers, values, strict=True))


def _named(place: Keys, value: Any) -> dict[str, Any]:
    return named_leaves({"/".join(place): value}, "")


def _shared_length(first: Keys, second: Keys) -> int:
    return sum(first[:end] == second[:end] for end in range(1, len(first) + 1))
