"""Reads the folder that `quadriga tokenize` writes. docs/researcher/data.md gives its format."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quadriga.corpus.readers.documents import Layout
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE, recorded_tokenizer
from quadriga.corpus.tokens.corpus import OFFSET_TYPE, Corpus, Shard, Span, TokenType, map_file
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema

VERSIONS = (1, 2)
INDEX_FILE = "shards.json"

Columns = tuple[tuple[str, np.dtype[Any]], ...]
"""The suffix and the type of each of a shard's files, in the order of `Shard`'s fields."""

# Each mapped shard holds up to four files open.
_MAPPED_SHARDS = 48


@dataclass(frozen=True)
class ShardEntry:
    tokens: int = 0
    starts: int = 0
    answers: int = 0
    held_out_from: int = 0
    digest: str = ""

    def length_of(self, column: str) -> int:
        return {"starts": self.starts, "answers": self.answers}.get(column, self.tokens)

    def sizes_in_bytes(self, columns: Columns) -> list[int]:
        return [self.length_of(name) * dtype.itemsize for name, dtype in columns]


@dataclass(frozen=True)
class ShardIndex:
    version: int
    layout: Layout
    token_type: TokenType
    blank_records: int
    shards: tuple[ShardEntry, ...]
    repeated_headers: int = 0


def version_for(layout: Layout) -> int:
    """Only chats need version 2, so older releases go on reading all other shards."""
    return 2 if layout == "chats" else 1


def columns_for(layout: Layout, token_type: str) -> Columns:
    tokens = ("tokens", np.dtype(token_type).newbyteorder("<"))
    learned = [("learned", np.dtype(bool))] if layout == "chats" else []
    return (tokens, ("starts", OFFSET_TYPE), ("answers", OFFSET_TYPE), *learned)


def file_name(number: int, column: str) -> str:
    return f"{number:05}.{column}"


def column_paths(folder: Path, number: int, columns: Columns) -> list[Path]:
    return [folder / file_name(number, name) for name, _ in columns]


def shard_files(folder: Path) -> list[Path]:
    return [path for column in Shard._fields[1:] for path in folder.glob(f"[0-9]*.{column}")]


def is_shard_folder(path: Path) -> bool:
    return (path / INDEX_FILE).exists() or (path / TOKENIZER_FILE).exists()


def read_index(folder: Path) -> ShardIndex:
    path = folder / INDEX_FILE
    if not path.exists():
        raise InputError(f"{folder} is not finished. Run the same `quadriga tokenize` again.")
    try:
        return parse_index(str(folder), path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None


def parse_index(folder: str, content: bytes) -> ShardIndex:
    path = f"{folder}/{INDEX_FILE}"
    try:
        raw = json.loads(content)
        if (version := raw["version"]) in VERSIONS:
            return schema.read(ShardIndex, raw)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or tokenize it again.") from None
    raise InputError(
        f"{folder} has shards of version {version}, and this Quadriga reads up to {max(VERSIONS)}. "
        "Upgrade Quadriga, or tokenize again."
    )


def open_shards(folder: Path) -> Corpus:
    return as_corpus(folder, read_index(folder), recorded_tokenizer(folder))


def as_corpus(folder: Path, index: ShardIndex, tokenizer: Tokenizer) -> Corpus:
    """Checks the files' sizes but reads no token, so it is quick for shards of any size."""
    spans, columns = [], columns_for(index.layout, index.token_type)
    for number, entry in enumerate(index.shards):
        check_sizes(folder, number, entry, columns)
        load = functools.partial(_mapped, folder.absolute(), number, columns, entry)
        spans.append(Span(load, entry.digest, 0, entry.tokens))
    cuts = [entry.held_out_from for entry in index.shards]
    return Corpus(str(folder), tokenizer, index.layout, spans, cuts, "shards")


def check_sizes(folder: Path, number: int, entry: ShardEntry, columns: Columns) -> None:
    sizes = entry.sizes_in_bytes(columns)
    for path, size in zip(column_paths(folder, number, columns), sizes, strict=True):
        check_size(str(path), path.stat().st_size if path.exists() else 0, size)


def check_size(path: str, found: int, size: int) -> None:
    if found != size:
        raise InputError(
            f"{path} has {found:,} bytes, but {INDEX_FILE} says {size:,}. Copy the whole "
            "folder again, or tokenize again with --overwrite."
        )


@functools.lru_cache(_MAPPED_SHARDS)
def _mapped(folder: Path, number: int, columns: Columns, entry: ShardEntry) -> Shard:
    """Maps a shard. The digest in `entry` keeps the cache from serving one that was rewritten."""
    paths = column_paths(folder, number, columns)
    arrays = [
        map_file(path, dtype) if entry.length_of(name) else np.zeros(0, dtype)
        for (name, dtype), path in zip(columns, paths, strict=True)
    ]
    return Shard(str(paths[0]), *arrays)
