"""Finds the files behind paths, folders and globs, and tells their formats by their names."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE
from quadriga.wire.errors import InputError, one_of

Format = Literal["text", "jsonl", "csv", "parquet"]

FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")

# Files about the data, and what Office and Windows leave beside it.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|~\$.*|thumbs\.db|desktop\.ini|_success",
    re.IGNORECASE,
)


class Inputs(NamedTuple):
    files: list[Path]  # In the order given, and by name within a folder or a glob.
    passed_over: list[Path]


def compression_of(path: Path) -> str:
    return path.suffix.lower() if path.suffix.lower() in COMPRESSIONS else ""


def format_of(path: Path) -> Format:
    return FORMATS.get(_suffix(path), "text")


def find_inputs(patterns: Iterable[str]) -> Inputs:
    """Expands the patterns to files. A file that is named twice is listed once."""
    files: dict[Path, Path] = {}
    passed_over: list[Path] = []
    for pattern in patterns:
        found = _expand(pattern)
        passed_over += found.passed_over
        for path in found.files:
            files.setdefault(path.resolve(), path)
    return Inputs(list(files.values()), passed_over)


def _expand(pattern: str) -> Inputs:
    path = Path(pattern).expanduser()
    if "://" in pattern:
        raise InputError(f"{pattern} is a URL. Download it or mount its bucket, and give a path.")
    if path.is_file():
        return Inputs([path], [])
    if path.exists() and not path.is_dir():
        raise InputError(f"{pattern} is a pipe or a device, which cannot be read twice. Save it.")
    matches = _matches(path / "**" if path.is_dir() else path) if pattern else []
    if not matches and not (pattern and path.is_dir()):
        raise InputError(
            f"{pattern or repr('')} cannot be read: no file matches. Name a file, a folder or a "
            "glob; in a job, one in the job's folder or an absolute path that workers can reach."
        )
    shard_folders = {match.parent for match in matches if match.name == TOKENIZER_FILE}
    found = Inputs([], [])
    for match in matches:
        if match.parent not in shard_folders:
            # A glob may ask for any suffix, as *.py does.
            is_wanted = _suffix(match) in FORMATS or not path.is_dir()
            is_data = is_wanted and not _NOT_DATA.fullmatch(match.name)
            (found.files if is_data else found.passed_over).append(match)
    if not found.files:
        raise InputError(
            f"{pattern} has no data file. Their names end in {one_of(FORMATS)}. To read others as "
            "text, give a glob such as 'folder/**/*.py'."
        )
    return found


def _matches(pattern: Path) -> list[Path]:
    """Lists the visible files that match. Brackets in an existing folder's name are literal."""
    root = next(filter(Path.is_dir, pattern.parents))
    # Unlike Path.glob, this leaves out hidden files and follows links.
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = sorted(root / name for name in names)
    for folder in filter(Path.is_dir, [root, *paths]):
        # glob treats an unreadable folder as empty. Only lost+found is sure to hold no data.
        if folder.name != "lost+found" and not os.access(folder, os.R_OK | os.X_OK):
            raise InputError(f"{folder} cannot be listed. Allow reading it, or move it away.")
    return [path for path in paths if not path.is_dir()]


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if compression_of(path) else path).suffix.lower()
