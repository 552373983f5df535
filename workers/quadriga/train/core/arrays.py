"""Arrays that may be too large for one device or host, on their way in and out of a trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np


class Sliceable(Protocol):
    """An array that is read a block at a time. A NumPy array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Any:
        """Takes one slice for each axis, with a start and a stop inside the shape."""


@dataclass(frozen=True)
class LazyArray:
    """A Sliceable whose blocks are read or computed only when they are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[tuple[slice, ...]], Any]

    def __getitem__(self, index: tuple[slice, ...], /) -> Any:
        return self.read(index)


class Placed(NamedTuple):
    """An array on the devices, whose sharded axes may be padded with zeros to divide evenly."""

    array: jax.Array
    shape: tuple[int, ...]
    """The shape without the padding."""


Weights = Mapping[str, Sliceable]
"""A model's leaves by name, such as blocks/0/mlp/up/kernel."""

SavedState = Mapping[str, Weights]
"""Each field of TrainState as arrays under their names. Nothing in it depends on the devices."""

PlacedState = dict[str, dict[str, Placed]]
