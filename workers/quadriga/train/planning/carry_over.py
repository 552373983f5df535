"""Fits a saved state to the state of the job that goes on from it."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from quadriga.train.core.arrays import LazyArray, SavedState, Sliceable, Weights
from quadriga.train.core.errors import TaskError
from quadriga.train.core.norms import is_complex, is_real
from quadriga.train.models.layout import Leaves, is_key
from quadriga.train.planning.hyperparameters import muon_momentum
from quadriga.wire.errors import listed
from quadriga.wire.jobs.spec import OptimizerSpec

_MUON, _ADAM = (f"inner_states/{side}/inner_state/0" for side in ("muon", "adam"))
_MOMENTUM = re.compile(f"({_MUON}|{_ADAM})/mu/(.+)")


def with_skipped_steps(saved: SavedState) -> SavedState:
    """Adds the count that checkpoints of 0.1.0 lack. Their average is taken to cover every step."""
    return {**saved, "monitor": {"skipped_steps": np.zeros((), np.int32), **saved["monitor"]}}


def with_muon_sides(saved: SavedState, wanted: Collection[str], spec: OptimizerSpec) -> SavedState:
    """Moves the momentum of each weight that has changed sides between Muon and Adam.

    `wanted` names the arrays of the job's optimizer state.
    """
    found = dict(saved.get("optimizer", {}))
    for path in sorted(found.keys() - set(wanted)):
        if match := _MOMENTUM.fullmatch(path):
            side, name = match.groups()
            if f"{_ADAM if side == _MUON else _MUON}/mu/{name}" in wanted:
                found.pop(f"{_ADAM}/nu/{name}", None)
                move = _to_adam if side == _MUON else _to_muon
                found |= move(name, found.pop(path), int(found[f"{side}/count"][()]), spec)
    return {**saved, "optimizer": found}


def _to_muon(name: str, momentum: Sliceable, count: int, spec: OptimizerSpec) -> Weights:
    scale = _debias(muon_momentum(spec), count) / _debias(spec.b1, count)
    return {f"{_MUON}/mu/{name}": _derived(momentum, lambda block: block * scale)}


def _to_adam(name: str, momentum: Sliceable, count: int, spec: OptimizerSpec) -> Weights:
    """Muon keeps no second moment, and one of zero would make Adam's next steps far too long.

    So it is estimated from the momentum: its square, and the variance that averaging took away
    if the gradients were noise. That errs towards short steps.
    """
    decay = muon_momentum(spec)
    debias = _debias(decay, count)
    averaged_steps = (1 + decay) / (1 - decay) * debias / (2 - debias)
    whole = np.asarray(momentum[tuple(slice(0, size) for size in momentum.shape)])
    variance = (averaged_steps - 1) * float(np.mean(np.abs(whole / debias) ** 2))

    def first(block: np.ndarray) -> Any:
        return block / debias * _debias(spec.b1, count)

    def second(block: np.ndarray) -> Any:
        return (np.abs(block / debias) ** 2 + variance) * _debias(spec.b2, count)

    return {
        f"{_ADAM}/mu/{name}": _derived(momentum, first),
        f"{_ADAM}/nu/{name}": _derived(momentum, second),
    }


def _debias(decay: float, count: int) -> float:
    """Adam's bias correction: the share of a moving average that is not its initial zero."""
    return 1 - decay ** max(count, 1)


def _derived(source: Sliceable, function: Callable[[np.ndarray], Any]) -> LazyArray:
    def read(index: tuple[slice, ...]) -> np.ndarray:
        return np.asarray(function(np.asarray(source[index])), source.dtype)

    return LazyArray(source.shape, source.dtype, read)


def as_stored(leaves: Leaves) -> Leaves:
    """A checkpoint holds a random key as its raw numbers."""
    keys = {n: jax.eval_shape(jax.random.key_data, x) for n, x in leaves.items() if is_key(x)}
    return leaves | keys


def check_parents_model(parents: Mapping[str, Any], own: Leaves) -> None:
    if mismatch := differences(parents, as_stored(own), casts_floats=True):
        raise TaskError(
            f"This fork's model has other shapes than its parent's: {mismatch}. Undo the change, "
            "or start a new job."
        )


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
    return listed(lines, separator="; ")
