"""Appends tokens to a folder of shards, from a state that was saved at any earlier moment."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quadriga.corpus.shards.format import (
    Columns,
    ShardEntry,
    check_sizes,
    column_paths,
    shard_files,
)
from quadriga.corpus.tokens.corpus import digest_of
from quadriga.corpus.tokens.encoding import EncodedChunks

SHARD_TOKENS = 2**28


class ShardWriter:
    """A shard ends with the chunk that fills it, so the files do not depend on the batches."""

    def __init__(self, folder: Path, columns: Columns, saved: Sequence[ShardEntry]) -> None:
        """The last of `saved` is still growing. Whatever was written after it is dropped."""
        self._folder, self._columns = folder, columns
        self.entries = list(saved) or [ShardEntry()]
        numbers = range(len(self.entries))
        known = {path for number in numbers for path in column_paths(folder, number, columns)}
        for path in set(shard_files(folder)) - known:
            path.unlink()
        sizes = self.entries[-1].sizes_in_bytes(columns)
        for path, size in zip(self._paths, sizes, strict=True):
            with path.open("ab") as file:
                file.truncate(min(size, file.tell()))
        for number, entry in enumerate(self.entries):
            check_sizes(folder, number, entry, columns)

    def append(self, encoded: EncodedChunks) -> None:
        begin = 0
        while begin < len(encoded.tokens):
            if self.entries[-1].tokens >= SHARD_TOKENS:
                self.seal()
                self.entries.append(ShardEntry())
            filling = encoded.ends.searchsorted(begin + SHARD_TOKENS - self.entries[-1].tokens)
            end = int(encoded.ends.take(filling, mode="clip"))
            self._write(encoded, begin, end)
            begin = end

    def sync(self) -> None:
        """Flushes to disk, so that `entries` stays true even if the power fails."""
        for path in self._paths:
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def seal(self) -> None:
        self.sync()
        digests = []
        for path in self._paths:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        self.entries[-1] = dataclasses.replace(self.entries[-1], digest=digest_of(digests))

    @property
    def _paths(self) -> list[Path]:
        return column_paths(self._folder, len(self.entries) - 1, self._columns)

    def _write(self, encoded: EncodedChunks, begin: int, end: int) -> None:
        entry = self.entries[-1]
        own = slice(*encoded.starts.searchsorted([begin, end]))
        values: dict[str, NDArray[Any]] = {
            "tokens": encoded.tokens[begin:end],
            "starts": encoded.starts[own] + entry.tokens - begin,
            "answers": encoded.answers[own] + entry.tokens - begin,
            "learned": encoded.learned[begin:end],
        }
        for path, (name, dtype) in zip(self._paths, self._columns, strict=True):
            with path.open("ab") as file:
                file.write(values[name].astype(dtype).data)
        tokens, starts, answers, _ = map(len, values.values())
        self.entries[-1] = ShardEntry(
            entry.tokens + tokens, entry.starts + starts, entry.answers + answers
        )
