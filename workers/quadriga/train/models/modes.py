"""Which layers of an NNX or Equinox model stay in evaluation mode while it trains.

A flag, such as a dropout's `deterministic`, is known by its layer's path followed by its name.
"""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from quadriga.train.core.tree_paths import Keys, is_under

NNX_FLAGS = ("deterministic", "use_running_average")
EQUINOX_FLAG = "inference"

SWITCHED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By `id`, the layers that Quadriga, and not the model's author, has put in evaluation mode."""


def flags_to_keep(
    flags: Mapping[Keys, bool], switched: Collection[Keys], is_trained: Mapping[Keys, bool]
) -> frozenset[Keys]:
    """Picks the flags that the model's author set on purpose, which stay set in training.

    That excludes those that an earlier `fit` `switched`, and those of a model that is wholly in
    evaluation mode. A part with no trained parameter, such as a teacher, always keeps its mode.
    """
    are_set = {flag for flag, is_set in flags.items() if is_set}
    in_training_parts = {flag for flag in flags if _part_trains(flag[:-1], is_trained)}
    unintended = in_training_parts.intersection(switched) or in_training_parts
    # If any of them is clear, the author has chosen the modes one by one.
    return frozenset(are_set - unintended if unintended <= are_set else are_set)


def _part_trains(layer: Keys, is_trained: Mapping[Keys, bool]) -> bool:
    """A layer's part is the nearest module around it that holds parameters."""
    for depth in reversed(range(len(layer))):
        inside = [trains for keys, trains in is_trained.items() if is_under(keys, layer[:depth])]
        if inside:
            return any(inside)
    return True
