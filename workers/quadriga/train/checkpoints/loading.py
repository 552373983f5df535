"""Opens a checkpoint outside training."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
from flax import serialization

from quadriga.train.checkpoints.format import MANIFEST, Manifest, read_manifest
from quadriga.train.checkpoints.index import DAMAGE_NOTE, committed_ids, ids_among
from quadriga.train.checkpoints.parts import UnreadableCheckpointError
from quadriga.train.checkpoints.policy import CheckpointId, best_of, comparable
from quadriga.train.checkpoints.reading import Contents, read_whole
from quadriga.train.core.arrays import Weights
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec
from quadriga.wire.storage import Folder


def find_checkpoint(location: str | os.PathLike[str]) -> tuple[Folder, Manifest]:
    """Finds the checkpoint at `location`, or in a job's folder the one that is its result.

    That is the newest, or with `early_stopping` the best. If it cannot be read, that is an error:
    another never stands in for it.
    """
    root = Folder.at(location)
    names = root.names()
    if MANIFEST in names:
        return root, read_manifest(root)
    sound = _newest_first(root, names)
    for id_, manifest in sound:
        if manifest.job.get("early_stopping"):
            manifests = {id_: manifest} | dict(sound)
            best = best_of(comparable(manifests), parse_spec(manifest.job).retention) or id_
            return root / best.name, manifests[best]
        return root / id_.name, manifest
    raise InputError(
        f"{root.url} is not a checkpoint: it has no {MANIFEST}. "
        "`quadriga status ID` shows the path of a job's newest one."
    )


def _newest_first(root: Folder, names: Collection[str]) -> Iterator[tuple[CheckpointId, Manifest]]:
    committed = committed_ids(root, names)
    for id_ in sorted(committed | ids_among(names), reverse=True):
        folder = root / id_.name
        try:
            if DAMAGE_NOTE not in folder.names():
                yield id_, read_manifest(folder)
        except FileNotFoundError:
            if id_ in committed:
                advice = "To take an older checkpoint, give its own path."
                raise UnreadableCheckpointError(folder, MANIFEST, advice) from None


def open_weights(checkpoint: str | os.PathLike[str], ema: bool = False) -> Weights:
    """The model's saved arrays by name. Only what is sliced is fetched and read.

    A checkpoint with a `weights_fingerprint` lacks the frozen ones.
    With `ema`, the averaged weights stand in for the trained ones.
    """
    return _weights(*find_checkpoint(checkpoint), ema)


def without_copies(weights: Weights, manifest: Manifest) -> Weights:
    """Leaves out what the job kept of the model that it began with."""
    return {name: array for name, array in weights.items() if name not in manifest.copies}


def load_params(
    checkpoint: str | os.PathLike[str], ema: bool = False, *, saved_only: bool = False
) -> dict[str, Any]:
    """The model's arrays, trained or not, as NumPy arrays in nested dicts with text keys.

    With `ema`, the averaged weights stand in for the trained ones. A checkpoint that leaves out
    its frozen weights, as with LoRA, is refused unless `saved_only` asks for just the others.
    """
    folder, manifest = find_checkpoint(checkpoint)
    if manifest.weights_fingerprint and not saved_only:
        raise InputError(
            f"{folder.url} leaves out the model's frozen weights. Get the whole model with "
            "load_model(checkpoint, task), or only the saved arrays with saved_only=True."
        )
    nested: dict[Any, Any] = {}
    for name, array in _weights(folder, manifest, ema).items():
        keys = [tuple(key) if isinstance(key, list) else key for key in manifest.model_keys[name]]
        level = nested
        for key, next_key in itertools.pairwise(keys):
            level = level.setdefault(key, _Items() if isinstance(next_key, int) else {})
        level[keys[-1]] = read_whole(array)
    is_list = any(isinstance(key, int) for key in nested)
    return _Items(nested) if is_list else nested


@jax.tree_util.register_pytree_with_keys_class
class _Items(dict[Any, Any]):
    """The items of an NNX list. NNX asks for them by number, and they also answer to text."""

    def __missing__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        return self[int(key)]

    def __contains__(self, key: Any) -> bool:
        is_number = isinstance(key, str) and key.isdecimal()
        return super().__contains__(key) or (is_number and super().__contains__(int(key)))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get`

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        keys = tuple(sorted(self))
        return [(jax.tree_util.DictKey(key), self[key]) for key in keys], keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], values: Iterable[Any]) -> "_Items":
        return cls(zip(keys, values, strict=True))


# Flax looks up the exact type, so it would not treat this subclass as a dict.
serialization.register_serialization_state(
    _Items,
    lambda items: serialization.to_state_dict(dict(items)),
    lambda items, state: _Items(serialization.from_state_dict(dict(items), state)),
)


def _weights(folder: Folder, manifest: Manifest, ema: bool) -> Weights:
    state = Contents(folder, manifest).state()
    if ema and not state.get("ema"):
        raise InputError(f"{folder.url} has no averaged weights: its job did not set `ema`.")
    return {**state["model"], **(state["ema"] if ema else {})}
