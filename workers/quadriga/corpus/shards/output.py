"""The output folder of `quadriga tokenize`: who may write it, and where to go on from."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quadriga.corpus.shards.format import MANIFEST, ShardEntry, is_shard_folder, shard_files
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.choice import recorded_tokenizer
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema

RECIPE = "recipe.json"
PROGRESS = "progress.json"


@dataclass(frozen=True)
class Stamp:
    path: str
    size_bytes: int
    modified: str

    @staticmethod
    def of(path: Path) -> "Stamp":
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}).") from None
        return Stamp(ascii(str(path.resolve()))[1:-1], status.st_size, str(status.st_mtime_ns))


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the tokens."""

    options: dict[str, str]
    inputs: tuple[Stamp, ...]


@dataclass(frozen=True)
class Progress:
    files: int = 0
    pieces: int = 0
    blank_records: int = 0
    shards: tuple[ShardEntry, ...] = ()
    repeated_headers: int = 0


def difference(old: Recipe, new: Recipe, files_begun: int | None) -> str | None:
    """Why work done by one recipe is of no use to the other. Files not yet begun may change."""
    before, after = old.inputs[:files_begun], new.inputs[:files_begun]
    for stamp in sorted(set(before) ^ set(after), key=lambda stamp: stamp.path):
        return f"{stamp.path} was changed, added or left out"
    if before != after:
        return "the files were in another order"
    for name, value in new.options.items():
        if old.options.get(name) != value:
            return f"the {name} has changed"
    return None


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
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
    """The lists go first, so that none ever names a file that is gone."""
    for path in (folder / MANIFEST, folder / PROGRESS, *shard_files(folder)):
        path.unlink(missing_ok=True)


def saved_progress(folder: Path, recipe: Recipe, tokenizer: Tokenizer) -> Progress:
    """Refuses a folder with work that was done by another recipe or tokenizer."""
    is_finished = (folder / MANIFEST).exists()
    if not is_finished and not (folder / PROGRESS).exists():
        return Progress()
    try:
        progress = Progress() if is_finished else schema.read(Progress, _read(folder / PROGRESS))
        old = schema.read(Recipe, _read(folder / RECIPE))
        cause = difference(old, recipe, None if is_finished else progress.files + 1)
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


def check_unchanged(paths: Sequence[Path], recipe: Recipe) -> None:
    for path, stamp in zip(paths, recipe.inputs, strict=True):
        if Stamp.of(path) != stamp:
            raise InputError(f"{path} changed while it was read. Run the command again.")


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}")
    with draft.open("w") as file:
        json.dump(value, file, indent=1, default=dataclasses.asdict)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _read(path: Path) -> object:
    return json.loads(path.read_bytes())
