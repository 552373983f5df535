"""Reads the documents of a file: a text file is one, and in other formats each record is."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from quadriga.corpus.readers import records
from quadriga.corpus.readers.decoding import open_file, text_blocks
from quadriga.corpus.readers.inputs import format_of
from quadriga.corpus.readers.records import FieldNames
from quadriga.wire.errors import InputError

Layout = Literal["text", "documents", "answers"]
"""A corpus is one continuous text, separate documents, or prompts with their answers."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_READERS = {
    "jsonl": records.read_json_lines,
    "csv": records.read_csv,
    "parquet": records.read_parquet,
}


class Document(NamedTuple):
    line: int
    blocks: Iterable[str]
    """Its text, which is read as it is used. A blank record has none."""

    prompt: str | None = None
    is_header: bool = False
    """A CSV row that repeats its header, and is left out."""


def read_documents(path: Path, file: BinaryIO, fields: FieldNames) -> Iterator[Document]:
    if (format_ := format_of(path)) == "text":
        yield Document(1, text_blocks(path, file))
        return
    for line, values in _READERS[format_](path, file, fields):
        if not values:
            yield Document(line, [], is_header=True)
            continue
        *prompt, text = [_checked(value, path, line) for value in values]
        blocks = [text] if text and not text.isspace() else []
        yield Document(line, blocks, prompt[0] if prompt else None)


def texts_of(paths: Iterable[Path], fields: FieldNames) -> Iterator[str]:
    """Yields all the text in the files that becomes tokens."""
    for document in _all_documents(paths, fields):
        yield from document.blocks
        if document.blocks and document.prompt:
            yield document.prompt


def layout_of(paths: Sequence[Path], fields: FieldNames) -> Layout:
    """Tells the layout of a corpus by its first document."""
    if len(paths) == 1 and format_of(paths[0]) == "text":
        return "text"
    prompts = (each.prompt for each in _all_documents(paths, fields) if not each.is_header)
    return "documents" if next(prompts, None) is None else "answers"


def check_fields_are_used(paths: Sequence[Path], fields: FieldNames) -> None:
    """Refuses a choice of fields if no file has any, as when saved as data.jsonl.txt."""
    if fields != FieldNames() and all(format_of(path) == "text" for path in paths):
        raise InputError(
            f"By its name {paths[0]} is plain text, which has no fields to choose. If it holds "
            "records, end its name in .jsonl, .csv or .parquet. If not, choose no field."
        )


def place_of(path: Path, line: int) -> str:
    return f"{path}, {'row' if format_of(path) == 'parquet' else 'line'} {line}"


def _all_documents(paths: Iterable[Path], fields: FieldNames) -> Iterator[Document]:
    for path in paths:
        with open_file(path) as file:
            yield from read_documents(path, file, fields)


def _checked(value: object, path: Path, line: int) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(
            f"{place_of(path, line)}: the field holds {reprlib.repr(value)}, which is not text. "
            "Make it a string, or choose another field."
        )
    if not value.isascii() and (half := _SURROGATE.search(value)):
        raise InputError(
            f"{place_of(path, line)}: {half[0]!a} is half of a character, as when text is cut in "
            "the middle of an emoji. Remove it."
        )
    return value
