"""A job's folder as one reproducible .tar.gz: packing, checking and unpacking."""

import gzip
import hashlib
import io
import itertools
import os
import reprlib
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from quadriga.wire.errors import InputError

MAX_BUNDLE_BYTES = 64 * 2**20
MAX_BUNDLE_FILES = 10_000
MAX_PATH_BYTES = 1024
MAX_FILE_NAME_BYTES = 255
CHUNK_BYTES = 2**20

# Contents, plus room for each file's headers and padding.
_MAX_TAR_BYTES = MAX_BUNDLE_BYTES + 4096 * MAX_BUNDLE_FILES
HOW_TO_SHRINK = (
    "List what the job needs under `files:`, or the rest in .gitignore; name large data by an "
    "absolute path or a URL that the workers can reach."
)


class File(NamedTuple):
    contents: bytes
    is_executable: bool


def digest(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


def archive(chosen: Mapping[str, Path]) -> bytes:
    """Packs only names, contents and executable bits, so that equal folders give equal bytes."""
    packed = io.BytesIO()
    try:
        _check_size({name: path.stat().st_size for name, path in chosen.items()})
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w") as tar,
        ):
            for name, path in sorted(chosen.items()):
                contents = path.read_bytes()
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(contents), _plain_mode(path.stat().st_mode)
                tar.addfile(entry, io.BytesIO(contents))
    except OSError as error:
        raise unreadable(error) from None
    _check_size({"the packed archive": packed.tell()})
    return packed.getvalue()


def read(data: bytes | bytearray) -> tuple[bytes, list[tarfile.TarInfo]]:
    """Returns the tar and its entries. Raises InputError if it is unsafe or over a limit."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as zipped:
            plain = zipped.read(_MAX_TAR_BYTES + 1)
        if len(plain) > _MAX_TAR_BYTES:
            raise _too_large_unpacked()
        with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as tar:
            entries = _checked_entries(tar)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, tarfile.TarError) as error:
        raise InputError(f"The bundle is not a whole .tar.gz file: {error}.") from None
    _check_no_file_is_a_folder(entries)
    return plain, entries


def files(data: bytes) -> dict[str, File]:
    """Names them as a task would open them: `tar cz .` begins each name with "./"."""
    plain, entries = read(data)
    return {
        str(PurePosixPath(entry.name)): File(_contents(plain, entry), bool(entry.mode & 0o100))
        for entry in entries
        if not entry.isdir()
    }


def file_digests(data: bytes) -> dict[str, str]:
    """Maps each file's name to a text that changes with its contents or its executable bit."""
    return {name: f"{digest(f.contents)} {f.is_executable}" for name, f in files(data).items()}


def unpack(data: bytes, destination: Path | str) -> None:
    """Raises InputError, before writing anything, if the archive is unsafe or over a limit."""
    plain, entries = read(data)
    Path(destination).mkdir(parents=True, exist_ok=True)
    for entry in entries:
        path = Path(destination, entry.name)
        (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if not entry.isdir():
            path.write_bytes(_contents(plain, entry))
            path.chmod(_plain_mode(entry.mode))


def _contents(plain: bytes, entry: tarfile.TarInfo) -> bytes:
    return plain[entry.offset_data : entry.offset_data + entry.size]


def _checked_entries(tar: tarfile.TarFile) -> list[tarfile.TarInfo]:
    entries: list[tarfile.TarInfo] = []
    total_bytes = 0
    for entry in tar:
        _check_path(entry.name)
        if not (entry.isreg() or entry.isdir()) or entry.issparse() or entry.size < 0:
            raise InputError(
                f"The bundle has {entry.name!r}, a link or special file. Pack its contents instead."
            )
        entries.append(entry)
        total_bytes += entry.size
        if total_bytes > MAX_BUNDLE_BYTES or len(entries) > MAX_BUNDLE_FILES:
            raise _too_large_unpacked()
    return entries


def _check_path(name: str) -> None:
    path = os.fsencode(name)
    parts = path.split(b"/")
    if len(path) > MAX_PATH_BYTES or max(map(len, parts)) > MAX_FILE_NAME_BYTES or b"\0" in path:
        raise InputError(
            f"The bundle has {reprlib.repr(name)}. A path may have {MAX_PATH_BYTES:,} bytes, "
            f"{MAX_FILE_NAME_BYTES} between slashes, and no NUL. Rename it."
        )
    if path.startswith(b"/") or b".." in parts:
        raise InputError(f"The bundle has {name!r}, which is outside its folder.")


def _check_no_file_is_a_folder(entries: Iterable[tarfile.TarInfo]) -> None:
    """Unpacking such an archive would raise OSError, which a worker would blame on its host."""
    root: tuple[tuple[str, ...], bool] = ((), True)
    paths = sorted([root, *((PurePosixPath(e.name).parts, e.isdir()) for e in entries)])
    for (path, is_folder), following in itertools.pairwise(paths):
        if not is_folder and following != (path, False) and following[0][: len(path)] == path:
            name = "/".join(path) or "."
            raise InputError(f"The bundle has {name!r} as a file and as a folder. Keep one.")


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644


def _check_size(bytes_by_name: Mapping[str, int]) -> None:
    total_bytes = sum(bytes_by_name.values())
    if total_bytes > MAX_BUNDLE_BYTES:
        names = sorted(bytes_by_name, key=bytes_by_name.__getitem__, reverse=True)[:3]
        largest = ", ".join(f"{name} ({bytes_by_name[name] / 2**20:,.1f} MiB)" for name in names)
        raise InputError(
            f"The job's files come to {total_bytes / 2**20:,.1f} MiB, over the limit of "
            f"{MAX_BUNDLE_BYTES // 2**20} MiB. The largest: {largest}. {HOW_TO_SHRINK}"
        )


def _too_large_unpacked() -> InputError:
    return InputError(
        f"The bundle unpacks to more than {MAX_BUNDLE_BYTES // 2**20} MiB or "
        f"{MAX_BUNDLE_FILES:,} files."
    )


def unreadable(error: OSError) -> InputError:
    return InputError(
        f"Cannot read {error.filename}: {error.strerror}. Make it readable, or list it in "
        ".gitignore."
    )
