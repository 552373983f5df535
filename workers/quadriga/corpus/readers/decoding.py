"""Opens a file as text, and says where it is damaged."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from quadriga.corpus.optional_imports import require
from quadriga.corpus.readers.inputs import compression_of
from quadriga.wire.errors import InputError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BLOCK_CHARACTERS = 2**16
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
# Not fsspec's table, whose codecs vary with what is installed: isal's errors are none of the
# above, and zstandard reads a truncated file without complaint.
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None


@contextlib.contextmanager
def decoded(path: Path, file: BinaryIO) -> Iterator[TextIO]:
    """Decompresses and decodes a file, dropping its byte order mark and unifying line endings."""
    try:
        with _text(path, file, "strict") as text:
            yield text
    except UnicodeError as error:
        why = "" if isinstance(error, UnicodeDecodeError) else f" text ({error})"
        raise InputError(
            f"{path}, line {_first_bad_line(path)}: this is not UTF-8{why}. Save it as UTF-8."
        ) from None
    except _DAMAGE as error:
        raise InputError(
            f"{path}, line {_first_bad_line(path)}: the file is cut short, damaged, or not what "
            f"its name says ({error}). Copy or download it again."
        ) from None


def text_blocks(path: Path, file: BinaryIO) -> Iterator[str]:
    with decoded(path, file) as text:
        yield from iter(lambda: without_nul(text.read(_BLOCK_CHARACTERS)), "")


def without_nul(part: str) -> str:
    """Refuses a NUL character. Call it inside `decoded`, which adds the line to the error."""
    if "\0" in part:
        raise UnicodeError("it has a NUL character, as UTF-16 and archives do")
    return part


def checked_text(text: str) -> str:
    """Refuses half of a surrogate pair, which JSON can spell and no tokenizer can encode."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise InputError(
            f"{half[0]!a} is half of a character, as when text is cut in the middle of an emoji. "
            "Remove it."
        )
    return text


def _text(path: Path, file: BinaryIO, errors: str) -> TextIO:
    if (suffix := compression_of(path)) in _DECOMPRESSORS:
        file = _DECOMPRESSORS[suffix](file)
    elif suffix:
        file = require("pyarrow", f"Reading {path}").CompressedInputStream(file, "zstd")
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors=errors)


def _first_bad_line(path: Path) -> int:
    """Reads the file again, because a decoder works ahead of the lines that it has given."""
    line = 1
    with (
        contextlib.suppress(*_DAMAGE),
        open_file(path) as file,
        _text(path, file, "surrogateescape") as text,
    ):
        while (part := text.readline(_BLOCK_CHARACTERS)) and not _NOT_TEXT.search(part):
            line += part.endswith("\n")
    return line
