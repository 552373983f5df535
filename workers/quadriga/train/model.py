"""Sees NNX modules, Linen variables and plain pytrees alike: as arrays under their names."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from quadriga.train.errors import TaskError
from quadriga.train.paths import Keys, boxes_by_name, keyed_leaves, named_leaves

Leaves = dict[str, jax.Array]

TENSOR_AXIS_NAMES = ("tensor", "model", "tp")
_BARE_NAME = "params"


class ModelLayout:
    """Takes a model apart into `Leaves` and puts it together again.

    `Leaves` hold plain numbers only. Random keys stand as their key data, Python objects stay
    here, and NNX's random streams are left out, since each microbatch seeds them anew.
    """

    def __init__(self, model: Any) -> None:
        self.is_nnx = isinstance(model, nnx.Module)
        self.is_linen = not self.is_nnx and isinstance(model, Mapping) and "params" in model
        if self.is_nnx:
            self._train_graph, tree = nnx.split(model)
            evaluating = nnx.clone(model)
            evaluating.eval()
            self._eval_graph = nnx.graphdef(evaluating)
        else:
            tree = model
            _refuse_nested_modules(model)
        self.annotated_axes = _annotated_axes(tree)
        """For `tensor`, the axis to cut in each leaf that names one."""
        self._structure = jax.tree.structure(tree)
        paths = [keys or (_BARE_NAME,) for keys, _ in keyed_leaves(tree)]
        self.keys: dict[str, Keys] = {"/".join(keys): keys for keys in paths}
        if len(self.keys) < len(paths):
            raise TaskError("Two leaves of the model have the same path. Rename one of them.")
        found = named_leaves(tree, _BARE_NAME)
        self._python_objects = {n: leaf for n, leaf in found.items() if not _is_numeric(leaf)}
        self.python_integers = [name for name, leaf in found.items() if type(leaf) is int]
        self._key_kinds = {n: jax.random.key_impl(v) for n, v in found.items() if is_key(v)}
        self._streams = {n: jax.typeof(found[n]) for n in self._of_type(tree, nnx.RngState)}
        self.parameters = self._parameters(tree, found)
        """The leaves that the model offers for training."""
        self.dtypes = {name: jnp.result_type(leaf) for name, leaf in self.leaves(tree).items()}

    def leaves(self, model: Any) -> Leaves:
        """The arrays of a model of this layout, or of a part of its tree."""
        tree = nnx.state(model) if self.is_nnx and isinstance(model, nnx.Module) else model
        found = named_leaves(tree, _BARE_NAME)
        return {
            name: jax.random.key_data(leaf) if is_key(leaf) else leaf
            for name, leaf in found.items()
            if name in self.keys and name not in self._streams and name not in self._python_objects
        }

    def assemble(self, leaves: Mapping[str, Any], key: jax.Array, *, train: bool) -> Any:
        """The model as its author knows it, with random streams drawn from `key`."""
        values = {**self._python_objects, **leaves}
        for name, kind in self._key_kinds.items():
            if name in leaves:
                values[name] = jax.random.wrap_key_data(leaves[name], impl=kind)
        for name, like in self._streams.items():
            values[name] = _seeded(name, like, key)
        tree = jax.tree.unflatten(self._structure, [values[name] for name in self.keys])
        if not self.is_nnx:
            return _without_constraints(tree)
        return nnx.merge(self._train_graph if train else self._eval_graph, tree)

    def as_optimizer_tree(self, leaves: Mapping[str, Any]) -> Any:
        """The tree that a user's own Optax masks and labels expect, with None for other leaves."""
        tree = jax.tree.unflatten(self._structure, [leaves.get(name) for name in self.keys])
        if self.is_nnx:
            # In their nnx.Param boxes, which labels fit whether they are boxed or not.
            return nnx.filter_state(tree, nnx.Param)
        return tree["params"] if self.is_linen else tree

    def from_optimizer_tree(self, tree: Any) -> Leaves:
        whole = {"params": tree} if self.is_linen else tree
        return named_leaves(whole, _BARE_NAME)

    def _parameters(self, tree: Any, found: Mapping[str, Any]) -> list[str]:
        if self.is_nnx:
            return list(self._of_type(tree, nnx.Param))
        if self.is_linen:
            return [name for name, keys in self.keys.items() if keys[0] == "params"]
        return [name for name, leaf in found.items() if is_inexact(leaf)]

    def _of_type(self, tree: Any, variable_type: type) -> Collection[str]:
        if not self.is_nnx:
            return ()
        return list(named_leaves(nnx.filter_state(tree, variable_type), _BARE_NAME))


def _annotated_axes(tree: Any) -> dict[str, int]:
    axes = {}
    for name, box in boxes_by_name(tree).items():
        is_nnx = isinstance(box, nnx.Variable)
        names = box.get_metadata().get("out_sharding") if is_nnx else getattr(box, "names", None)
        for axis, entry in enumerate(getattr(names, "spec", names) or ()):
            if set(entry if isinstance(entry, tuple) else [entry]) & set(TENSOR_AXIS_NAMES):
                axes[name] = axis
    return axes


class _NotedPartitioning(linen.Partitioned[Any]):
    """Linen's own box would apply its axis names to the step's mesh, which has other ones."""

    def unbox(self, apply_constraint: bool = True) -> Any:
        return self.value


def _without_constraints(tree: Any) -> Any:
    def is_box(node: Any) -> bool:
        return type(node) is linen.Partitioned

    return jax.tree.map(
        lambda x: _NotedPartitioning(x.value, x.names) if is_box(x) else x, tree, is_leaf=is_box
    )


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | float | complex)


def is_inexact(leaf: Any) -> bool:
    """Whether the leaf holds real or complex numbers, which are the kinds that have gradients."""
    return isinstance(leaf, float | complex) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    )


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _seeded(name: str, like: Any, key: jax.Array) -> jax.Array:
    if not name.endswith("key"):
        return jnp.zeros(like.shape, like.dtype)
    stream = jax.random.fold_in(key, zlib.crc32(name.encode()))
    return jax.random.split(stream, like.shape) if like.shape else stream


def _refuse_nested_modules(tree: Any) -> None:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
    if any(isinstance(leaf, nnx.Module) for leaf in leaves):
        raise TaskError(
            f"init returns NNX modules inside a {type(tree).__name__}. Return one module that "
            "holds them, such as nnx.Dict(student=..., teacher=...) or nnx.List([...])."
        )
