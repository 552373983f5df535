"""Fits a saved state to the state of the job that goes on from it."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quadriga.train.core.arrays import SavedState, Sliceable
from quadriga.train.planning.optimizer import muon_momentum
from quadriga.wire.jobs.spec import OptimizerSpec

_MUON, _ADAM = (f"inner_states/{side}/inner_state/0" for side in ("muon", "adam"))
_MOMENTUM = re.compile(f"({_MUON}|{_ADAM})/mu/(.+)")


def with_skipped_steps(saved: SavedState) -> SavedState:
    """A checkpoint of 0.1.0 has no such count. Its average then stands for all of its steps."""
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


def _to_muon(
    name: str, momentum: Sliceable, count: int, spec: OptimizerSpec
) -> Mapping[str, Sliceable]:
    scale = _filled(muon_momentum(spec), count) / _filled(spec.b1, count)
    return {f"{_MUON}/mu/{name}": _Derived(momentum, lambda block: block * scale)}


def _to_adam(
    name: str, momentum: Sliceable, count: int, spec: OptimizerSpec
) -> Mapping[str, Sliceable]:
    """Muon keeps no second moment, and one of zero would make Adam's next steps far too long.

    So it is estimated from the momentum: its square, and the variance that averaging took away
    if the gradients were noise. That errs towards short steps.
    """
    decay = muon_momentum(spec)
    filled = _filled(decay, count)
    averaged_steps = (1 + decay) / (1 - decay) * filled / (2 - filled)
    whole = np.asarray(momentum[tuple(slice(0, size) for size in momentum.shape)])
    variance = (averaged_steps - 1) * float(np.mean(np.abs(whole / filled) ** 2))

    def first(block: np.ndarray) -> Any:
        return block / filled * _filled(spec.b1, count)

    def second(block: np.ndarray) -> Any:
        return (np.abs(block / filled) ** 2 + variance) * _filled(spec.b2, count)

    return {
        f"{_ADAM}/mu/{name}": _Derived(momentum, first),
        f"{_ADAM}/nu/{name}": _Derived(momentum, second),
    }


def _filled(decay: float, count: int) -> float:
    """The share of a moving average that its values make up, which Optax divides it by."""
    return 1 - decay ** max(count, 1)


@dataclass(frozen=True)
class _Derived:
    """An array that is computed from another, a block at a time."""

    source: Sliceable
    function: Callable[[np.ndarray], Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def __getitem__(self, index: tuple[slice, ...], /) -> np.ndarray:
        return np.asarray(self.function(np.asarray(self.source[index])), self.dtype)
