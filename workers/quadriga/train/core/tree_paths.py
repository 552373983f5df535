"""Names for the leaves of a pytree, and the layers that they are reported under."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
from flax import nnx
from flax.core.meta import AxisMetadata

from quadriga.wire.errors import InputError, suggest

MAX_LAYERS = 64
_BOXES = (nnx.Variable, AxisMetadata)

Keys = tuple[str, ...]


def keyed_leaves(tree: Any, **flatten_options: Any) -> list[tuple[Keys, Any]]:
    """The leaves in order, with their paths as strings, without the `.value` of Flax's boxes."""
    boxed = {(*path, jax.tree_util.GetAttrKey("value")) for path in _boxes(tree)}
    pairs = jax.tree.leaves_with_path(tree, **flatten_options)
    return [(_words(path[:-1] if path in boxed else path), leaf) for path, leaf in pairs]


def named_leaves(tree: Any, bare_name: str, **flatten_options: Any) -> dict[str, Any]:
    """The leaves under their paths joined by "/". A tree that is one leaf is `bare_name`."""
    pairs = keyed_leaves(tree, **flatten_options)
    return {"/".join(keys) or bare_name: leaf for keys, leaf in pairs}


def short_name(name: str) -> str:
    """Drops Linen's "params/", which says nothing about a parameter."""
    return name.removeprefix("params/")


def group_by_layer(names: Iterable[str], at_most: int = MAX_LAYERS) -> dict[str, list[str]]:
    """Groups leaves by the module that holds them, or more coarsely to stay within `at_most`."""
    paths = {name: short_name(name).split("/") for name in sorted(names, key=natural_order)}
    modules = {name: words[:-1] or words for name, words in paths.items()}
    depth = max(map(len, modules.values()), default=0)
    layers = _cut_at(modules, depth)
    while len(layers) > at_most:
        depth -= 1
        coarser = _cut_at(modules, depth)
        if len(coarser) <= max(1, at_most // 8):
            return _join_neighbours(layers, at_most)
        layers = coarser
    return layers


def is_under(keys: Keys, parent: Keys) -> bool:
    return keys[: len(parent)] == parent


def matching(
    pattern: str,
    names: Collection[str],
    key: str,
    aliases: Mapping[str, Collection[str]] | None = None,
) -> list[str]:
    """The names that match a glob from the job key `key`. Raises if there are none.

    It also matches what lies under it, its Linen batch_stats, and a name's `aliases`.
    """

    def matches(name: str) -> bool:
        spellings = {name, short_name(name), name.removeprefix("batch_stats/")}
        spellings.update((aliases or {}).get(name, ()))
        return any(fnmatchcase(s, p) for s in spellings for p in (pattern, f"{pattern}/*"))

    if found := list(filter(matches, names)):
        return found
    advice = suggest(pattern, group_by_layer(names, at_most=12))
    raise InputError(f"{key} has {pattern!r}, which matches no parameter. {advice}")


def boxes_by_name(tree: Any) -> dict[str, Any]:
    """Flax's wrappers around leaves, which hold their annotations."""
    return {"/".join(_words(path)): box for path, box in _boxes(tree).items()}


def map_nodes(is_node: Callable[[Any], bool], change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `change` applied to the outermost subtrees that `is_node` picks."""
    return jax.tree.map(lambda x: change(x) if is_node(x) else x, tree, is_leaf=is_node)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _words(path: tuple[Any, ...]) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _boxes(tree: Any) -> dict[tuple[Any, ...], Any]:
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, _BOXES))
    return {path: node for path, node in nodes if isinstance(node, _BOXES)}


def _cut_at(modules: dict[str, list[str]], depth: int) -> dict[str, list[str]]:
    layers: dict[str, list[str]] = {}
    for name, module in modules.items():
        layers.setdefault("/".join(module[:depth]), []).append(name)
    return layers


def _join_neighbours(layers: dict[str, list[str]], at_most: int) -> dict[str, list[str]]:
    names, size = list(layers), math.ceil(len(layers) / at_most)
    runs = [names[start : start + size] for start in range(0, len(names), size)]
    return {
        "..".join(dict.fromkeys((run[0], run[-1]))): [leaf for n in run for leaf in layers[n]]
        for run in runs
    }
