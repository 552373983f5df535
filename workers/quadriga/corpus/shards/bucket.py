"""Reads a folder of shards from a bucket, a few rows at a time, with no download before it."""

import bisect
import contextlib
import functools
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadriga.corpus.shards.block_cache import BLOCK_BYTES, BlockCache
from quadriga.corpus.shards.format import (
    INDEX_FILE,
    check_size,
    columns_for,
    file_name,
    parse_index,
)
from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE, parse_recorded_tokenizer
from quadriga.corpus.tokens.corpus import Corpus, Shard, Span
from quadriga.wire.buckets import BucketError, file_system
from quadriga.wire.errors import InputError

CACHE_VARIABLE = "QUADRIGA_SHARD_CACHE_GB"
DEFAULT_CACHE_GB = 8


@dataclass(frozen=True)
class BucketColumn:
    """One file of a shard, as an array whose parts are fetched when they are asked for."""

    url: str
    digest: str
    """Keeps the cache from serving a shard that has since been rewritten."""
    dtype: np.dtype[Any]
    size: int
    cache: BlockCache | None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> NDArray[Any]:
        begin, end = (edge * self.dtype.itemsize for edge in part.indices(self.size)[:2])
        return np.frombuffer(self._read(begin, end) if begin < end else b"", self.dtype)

    def searchsorted(self, values: ArrayLike) -> Any:
        def place(value: int) -> int:
            return bisect.bisect_left(range(self.size), value, key=lambda i: self[i : i + 1].item())

        return np.vectorize(place, otypes=[np.int64])(values)

    def _read(self, begin: int, end: int) -> bytes:
        if not self.cache or end - begin > BLOCK_BYTES:
            return self._fetch(begin, end)
        size, parts = self.size * self.dtype.itemsize, []
        for start in range(begin - begin % BLOCK_BYTES, end, BLOCK_BYTES):
            fetch = functools.partial(self._fetch, start, min(start + BLOCK_BYTES, size))
            within = max(begin - start, 0), min(end - start, BLOCK_BYTES)
            parts.append(self.cache.read((self.url, self.digest, start), *within, fetch))
        return b"".join(parts)

    def _fetch(self, begin: int, end: int) -> bytes:
        with _reading(self.url) as files:
            data = bytes(files.cat_file(self.url, start=begin, end=end))
        if len(data) != end - begin:
            raise BucketError(f"{self.url} has become shorter since the job opened it.")
        return data


def open_bucket(url: str) -> Corpus:
    """Checks the files' sizes by one listing, and reads no token."""
    url = url.removesuffix(f"/{INDEX_FILE}").rstrip("/")
    with _reading(url) as files:
        try:
            sizes = {
                one["name"].rpartition("/")[2]: one["size"] for one in files.ls(url, detail=True)
            }
        except FileNotFoundError:
            sizes = {}
        if missing := [name for name in (INDEX_FILE, TOKENIZER_FILE) if name not in sizes]:
            raise InputError(
                f"{url} has no {missing[0]}, and only shards are read from a bucket. Run "
                "`quadriga tokenize`, and copy the whole folder that it writes there."
            )
        index = parse_index(url, files.cat_file(f"{url}/{INDEX_FILE}"))
        tokenizer = parse_recorded_tokenizer(url, files.cat_file(f"{url}/{TOKENIZER_FILE}"))
    cache = _cache(_cache_bytes())
    # Rows come in a shuffled order, so the rest of a block is of use only if all blocks stay.
    keeps_tokens = sum(sizes.values()) <= cache.max_bytes
    spans = []
    for number, entry in enumerate(index.shards):
        columns = []
        for column, dtype in columns_for(index.layout, index.token_type):
            name = file_name(number, column)
            length, own = entry.length_of(column), f"{url}/{name}"
            check_size(own, sizes.get(name, 0), length * dtype.itemsize)
            kept_in = cache if keeps_tokens or column in ("starts", "answers") else None
            columns.append(BucketColumn(own, entry.digest, dtype, length, kept_in))
        load = functools.partial(Shard, columns[0].url, *columns)
        spans.append(Span(load, entry.digest, 0, entry.tokens, is_remote=True))
    cuts = [entry.held_out_from for entry in index.shards]
    return Corpus(url, tokenizer, index.layout, spans, cuts, "shards")


def _cache_bytes() -> int:
    text = os.environ.get(CACHE_VARIABLE) or str(DEFAULT_CACHE_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 10**9)
    raise InputError(f"{CACHE_VARIABLE} is {text!r}. Give a number of gigabytes, such as 20.")


@functools.cache
def _cache(max_bytes: int) -> BlockCache:
    """One cache serves all of a process's data. It leaves the disk half of its free space."""
    return BlockCache(min(max_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2))


@contextlib.contextmanager
def _reading(url: str) -> Iterator[Any]:
    files = file_system(url)
    try:
        yield files
    except InputError:
        raise
    except Exception as error:  # Each bucket client has exceptions of its own.
        raise BucketError(f"{url} cannot be read: {error}") from error
