"""A corpus is tokens with document boundaries: in memory, in shards or in nanoGPT's files."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quadriga.corpus.readers.documents import Layout
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.wire.errors import InputError

EVAL_SHARE = 0.1
EVAL_TOKENS = 10_000_000
"""By default, no more than this is held out or evaluated."""

OFFSET_TYPE = np.dtype("<i8")

TokenType = Literal["uint16", "uint32"]


class Column(Protocol):
    """A NumPy array, or one that lies in a bucket."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> NDArray[Any]: ...

    def searchsorted(self, values: Any, /) -> Any: ...


class Shard(NamedTuple):
    name: str
    tokens: Column
    starts: Column = np.zeros(0, OFFSET_TYPE)
    """The offset of each document's first token."""

    answers: Column = np.zeros(0, OFFSET_TYPE)
    """Each document's first token that is learned. Empty unless they are prompted or chats."""

    learned: Column = np.zeros(0, bool)
    """Whether each token is learned. Empty unless the documents are chats."""

    def held_out_cut(self, share: float) -> int:
        """Finds where the last `share` starts: at a near document boundary, never in a record."""
        size = len(self.tokens)
        cut = int(size * (1 - share))
        after = int(self.starts.searchsorted(cut))
        edges = [int(at) for at in self.starts[max(after - 1, 0) : after + 1] if 0 < at < size]
        if not len(self.answers) or not share:
            edges = [edge for edge in edges if abs(edge - cut) <= (size - cut) / 2] or [cut]
        return min(edges, key=lambda edge: abs(edge - cut), default=size)

    def check_ids(self, begin: int, end: int, vocabulary_size: int) -> None:
        ids = self.tokens[begin:end]
        if int(ids.max(initial=0)) >= vocabulary_size:
            first = int((ids >= vocabulary_size).argmax())
            raise InputError(
                f"{self.name}: token {ids[first]} at position {begin + first} is outside the "
                f"vocabulary of {vocabulary_size}. Use the tokenizer and the model that the data "
                "was made for."
            )


class Span(NamedTuple):
    """The tokens of a shard from `begin` up to `end`."""

    load: Callable[[], Shard]
    digest: str
    begin: int
    end: int
    is_remote: bool = False
    """Whether a read waits for the network, so that many should be under way at once."""


@dataclass(frozen=True)
class Corpus:
    name: str
    tokenizer: Tokenizer
    layout: Layout
    shards: Sequence[Span]
    cuts: Sequence[int]
    """For each shard, where its held-out end starts."""

    source: Literal["files", "shards", "nanogpt"] = "files"
    repeated_headers: int = 0
    """How many repeated CSV headers were left out, if the source is files."""

    @property
    def train(self) -> list[Span]:
        return [span._replace(end=cut) for span, cut in zip(self.shards, self.cuts, strict=True)]

    @property
    def held_out(self) -> list[Span]:
        return [span._replace(begin=cut) for span, cut in zip(self.shards, self.cuts, strict=True)]

    @property
    def whole(self) -> "Corpus":
        """The same corpus with nothing held out."""
        return replace(self, cuts=[span.end for span in self.shards])

    @property
    def fingerprint(self) -> str:
        """Identifies the training tokens, wherever they lie and whenever they were written."""
        return self.fingerprint_with(self.tokenizer)

    def fingerprint_with(self, tokenizer: Tokenizer) -> str:
        """Gives the fingerprint that it would have if `tokenizer` had made these very tokens."""
        spans = [(span.digest, span.end) for span in self.train if span.end]
        templates = [tokenizer.template_digest] if self.layout == "chats" else []
        return digest_of([tokenizer.digest, json.dumps(spans), *templates])


def token_type(vocabulary_size: int) -> TokenType:
    return "uint16" if vocabulary_size <= 2**16 else "uint32"


def default_eval_share(tokens: int) -> float:
    return min(EVAL_SHARE, EVAL_TOKENS / max(tokens, 1))


def digest_of(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def map_file(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    """Maps a file into memory. It stays open for as long as the array lives."""
    with path.open("rb", buffering=0) as file:
        if not os.fstat(file.fileno()).st_size:
            return np.zeros(0, dtype)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Rows are read in a shuffled order, so reading ahead would only crowd the page cache.
    mapped.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapped, dtype)
