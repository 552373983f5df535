"""A checkpoint's arrays, fetched and read only as far as they are sliced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from quadriga.train.checkpoints.format import Manifest
from quadriga.train.checkpoints.parts import Part
from quadriga.train.checkpoints.tiling import Index, Tiling, block_name, block_part, whole_part
from quadriga.train.core.arrays import SavedState, Sliceable
from quadriga.train.core.storage import Folder


class Contents:
    """Reading raises DamagedCheckpointError at the first part that fails its checksums."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._manifest = manifest
        self._writers = {
            block_part(field, writer): writer
            for field, named in manifest.tilings.items()
            for tiling in named.values()
            if tiling.is_split
            for writer in set(tiling.writers)
        }
        self._whole = Part(folder, whole_part(manifest.tilings), manifest.checksums)
        self._parts = {name: Part(folder, name, manifest.checksums) for name in self._writers}

    def verify(self, rank: int = 0, gang_size: int = 1) -> None:
        """Between them the ranks verify all, each the parts that it most likely goes on to read."""
        self._whole.verified()
        writers = max(self._writers.values(), default=0) + 1
        for name, writer in self._writers.items():
            if writer * gang_size // writers == rank:
                self._parts[name].verified()

    def state(self) -> SavedState:
        return {
            field: {
                name: _StoredArray(field, name, tiling, self._whole, self._parts)
                for name, tiling in named.items()
            }
            for field, named in self._manifest.tilings.items()
        }


@dataclass(frozen=True)
class _StoredArray:
    field: str
    name: str
    tiling: Tiling
    whole: Part
    parts: Mapping[str, Part]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tiling.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return jnp.dtype(self.tiling.dtype)

    def __getitem__(self, index: Index, /) -> np.ndarray:
        shape = tuple(span.stop - span.start for span in index)
        if not self.tiling.is_split and all(shape):
            return self.whole.read(self.field, self.name, index)
        values = np.empty(shape, self.dtype)
        for block in self.tiling.blocks():
            if overlap := block.overlap(index):
                part = self.parts[block_part(self.field, block.writer)]
                values[overlap[1]] = part.read(self.field, block_name(self.name, block), overlap[0])
        return values


def read_whole(array: Sliceable) -> np.ndarray:
    return np.asarray(array[tuple(slice(0, size) for size in array.shape)])
