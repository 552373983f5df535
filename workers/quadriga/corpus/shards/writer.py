"""Appends tokens to a folder of shards, from a state that was saved at any earlier moment."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quadriga.corpus.shards.format import ShardEntry, check_sizes, column_paths, shard_files
from quadriga.corpus.tokens.corpus import OFFSET_TYPE, digest_of
from quadriga.corpus.tokens.encoding import EncodedChunks

SHARD_TOKENS = 2**28


class ShardWriter:
    """A shard ends with the chunk that fills it, so the files do not depend on the batches."""

    def __init__(self, folder: Path, token_type: str, saved: Sequence[ShardEntry]) -> None:
        """The last of `saved` is still growing. Whatever was written after it is dropped."""
        self._folder, self._token_type = folder, token_type
        self.entries = list(saved) or [ShardEntry()]
        known = {path for n in range(len(self.entries)) for path in column_paths(folder, n)}
        for path in set(shard_files(folder)) - known:
            path.unlink()
        sizes = self.entries[-1].sizes_in_bytes(token_type)
        for path, size in zip(self._paths, sizes, strict=True):
            with path.open("ab") as file:
                file.truncate(min(size, file.tell()))
        for number, entry in enumerate(self.entries):
            check_sizes(folder, number, entry, token_type)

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
        return column_paths(self._folder, len(self.entries) - 1)

    def _write(self, encoded: EncodedChunks, begin: int, end: int) -> None:
        entry = self.entries[-1]
        own = slice(*encoded.starts.searchsorted([begin, end]))
        columns = (
            encoded.tokens[begin:end].astype(np.dtype(self._token_type).newbyteorder("<")),
            (encoded.starts[own] + entry.tokens - begin).astype(OFFSET_TYPE),
            (encoded.answers[own] + entry.tokens - begin).astype(OFFSET_TYPE),
        )
        for path, column in zip(self._paths, columns, strict=True):
            with path.open("ab") as file:
                file.write(column.data)
        tokens, starts, answers = map(len, columns)
        self.entries[-1] = ShardEntry(
            entry.tokens + tokens, entry.starts + starts, entry.answers + answers
        )
