"""Locks the output folder of `quadriga tokenize`, and records where a later run can resume."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quadriga.corpus.shards.format import INDEX_FILE, ShardEntry, is_shard_folder, shard_files
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.choice import recorded_tokenizer
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema

PROVENANCE_FILE = "recipe.json"
PROGRESS = "progress.json"


@dataclass(frozen=True)
class FileVersion:
    path: str
    size_bytes: int
    modified: str

    @staticmethod
    def of(path: Path) -> "FileVersion":
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}).") from None
        name = ascii(str(path.resolve()))[1:-1]  # A name need not be valid UTF-8.
        return FileVersion(name, status.st_size, str(status.st_mtime_ns))


@dataclass(frozen=True)
class Provenance:
    """Records everything that decides the tokens, so that a later run can tell what it may keep."""

    options: dict[str, str]
    inputs: tuple[FileVersion, ...]


@dataclass(frozen=True)
class SavedProgress:
    files: int = 0
    pieces: int = 0  # Chunks of the next file. The name is part of the stored format.
    blank_records: int = 0
    shards: tuple[ShardEntry, ...] = ()
    repeated_headers: int = 0


def difference(old: Provenance, new: Provenance, files_begun: int | None) -> str | None:
    """Says why earlier work cannot be reused, if so. Files not yet begun may have changed."""
    before, after = old.inputs[:files_begun], new.inputs[:files_begun]
    if changed := set(before) ^ set(after):
        return f"{min(version.path for version in changed)} was changed, added or left out"
    if before != after:
        return "the files were in another order"
    for name, value in new.options.items():
        if old.options.get(name) != value:
            return f"the {name} has changed"
    return None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    if not is_shard_folder(folder) and any(folder.glob("[!.]*")):
        raise InputError(f"{folder} has other files in it. Give --out a new or empty folder.")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another `quadriga tokenize` is writing {folder}.") from None
        yield
    finally:
        os.close(descriptor)


def clear(folder: Path) -> None:
    """Removes the shards, after the files that list them, so no list names a missing shard."""
    for path in (folder / INDEX_FILE, folder / PROGRESS, *shard_files(folder)):
        path.unlink(missing_ok=True)


def saved_progress(folder: Path, provenance: Provenance, tokenizer: Tokenizer) -> SavedProgress:
    """Refuses a folder with work that was done from other inputs or by another tokenizer."""
    is_finished = (folder / INDEX_FILE).exists()
    if not is_finished and not (folder / PROGRESS).exists():
        return SavedProgress()
    try:
        saved = {} if is_finished else json.loads((folder / PROGRESS).read_bytes())
        progress = schema.read(SavedProgress, saved)
        old = schema.read(Provenance, json.loads((folder / PROVENANCE_FILE).read_bytes()))
        cause = difference(old, provenance, None if is_finished else progress.files + 1)
        if not cause and not recorded_tokenizer(folder).encodes_like(tokenizer):
            cause = "the tokenizer now splits text in another way"
    except (OSError, ValueError) as error:
        cause = f"its notes cannot be read ({error})"
    if cause:
        raise InputError(
            f"{folder} has tokens from an earlier run, but {cause}. Add --overwrite to start "
            "again, or give another --out."
        )
    return progress


def write_json(path: Path, value: Any) -> None:
    """Replaces a file atomically."""
    draft = path.with_name(f".{path.name}")
    with draft.open("w") as file:
        json.dump(value, file, indent=1, default=dataclasses.asdict)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
