"""Reads the chosen fields of each record in JSON Lines, CSV and Parquet."""

import csv
import itertools
import json
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from quadriga.corpus.optional_imports import require
from quadriga.corpus.readers.decoding import decoded, without_nul
from quadriga.wire.errors import InputError

MAX_RECORD_CHARACTERS = 2**28

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_PARQUET_BATCH_ROWS = 256

RawRecord = tuple[int, Sequence[object]]
"""A line or row number with a text, a prompt and completion, or (a repeated header) nothing."""


@dataclass(frozen=True)
class FieldNames:
    """The names of the record fields that the user chose to read, if any."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.completion):
            raise InputError("Choose a text field, or prompt and completion fields, but not both.")

    def find(self, names: Iterable[str]) -> list[str] | None:
        """Picks from a file's field `names` those to read, or returns None if it lacks them."""
        exact = {name: name for name in names}
        known = {name.strip().casefold(): name for name in exact} | exact
        for choice in self._choices():
            found = [known.get(name) or known.get(name.casefold(), "") for name in choice]
            if all(found):
                return found
        return None

    def require(self, names: Sequence[str], place: str) -> list[str]:
        if (found := self.find(names)) is None:
            wanted = ", nor ".join(" with ".join(map(repr, choice)) for choice in self._choices())
            raise InputError(
                f"{place}: the fields are {reprlib.repr(list(names))}, with no {wanted}. Choose "
                "with --text-field, or --prompt-field and --completion-field (in a job, "
                "args.text_field and so on), or name the file .txt if it is plain text."
            )
        if twice := [name for name in found if names.count(name) > 1]:
            raise InputError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
        return found

    def _choices(self) -> list[tuple[str, ...]]:
        pair = (self.prompt or "prompt", self.completion or "completion")
        if self.text:
            return [(self.text,)]
        return [pair] if self.prompt or self.completion else [pair, ("text",)]


def read_json_lines(path: Path, file: BinaryIO, fields: FieldNames) -> Iterator[RawRecord]:
    chosen = None
    with decoded(path, file) as text:
        for number, line in enumerate(_lines(path, text), 1):
            # utf-8-sig drops only the first byte order mark, and `cat` leaves one for each file.
            if not (line := line.removeprefix("\ufeff")) or line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                record = error
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: {_not_a_record(line, record)}")
            chosen = chosen or fields.require(list(record), f"{path}, line {number}")
            try:
                yield number, [record[name] for name in chosen]
            except KeyError as error:
                raise InputError(
                    f"{path}, line {number}: this record lacks the field {error}, which the first "
                    "one has. Add it, or remove the record."
                ) from None


def _not_a_record(line: str, parsed: object) -> str:
    if line.lstrip().startswith("["):
        return "this is a JSON array, not one object a line. Convert it with: jq -c '.[]' FILE"
    if isinstance(parsed, json.JSONDecodeError):
        problem = f"this is not JSON ({parsed.msg.removesuffix(' at')} at column {parsed.pos + 1})"
    else:
        problem = f"{reprlib.repr(line.strip())} is not a JSON object"
    return f'{problem}. Write one whole object on each line, as in {{"text": "..."}}.'


def read_csv(path: Path, file: BinaryIO, fields: FieldNames) -> Iterator[RawRecord]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with decoded(path, file) as text:
        rows = _csv_rows(path, _lines(path, text), fields)
        number, header = next(rows, (0, []))
        if not header:
            return
        chosen = fields.require(header, f"{path}, line {number} (taken as the header)")
        columns = [header.index(name) for name in chosen]
        width = max(column for column, name in enumerate(header, 1) if name or column == 1)
        for number, row in rows:
            if len(row) < width or any(row[len(header) :]):
                raise InputError(
                    f"{path}, line {number}: this row has {len(row)} cells, but the header has "
                    f"{len(header)}. Put text with separators or line breaks in double quotes."
                )
            yield number, [] if _repeats(row, header) else [row[column] for column in columns]


def _repeats(row: list[str], header: list[str]) -> bool:
    """Spots a header that `cat` repeated. In mid-file, utf-8-sig keeps its byte order mark."""
    first = row[0][1:].strip('"') if row[0].startswith("\ufeff") else row[0]
    return first == header[0] and row[1:] == header[1:]


def _csv_rows(
    path: Path, lines: Iterator[str], fields: FieldNames
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the number of its first line."""
    skipped = 0
    for header in lines:
        # Excel's note of the separator may come before the header.
        if header.strip(f'{_DELIMITERS}" \n') and not header.lower().startswith("sep="):
            break
        skipped += 1
    else:
        return
    delimiter = _delimiter(header, fields)
    reader = csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        skipinitialspace=header.count(f"{delimiter} ") == header.count(delimiter) > 0,
        strict=True,
    )
    number = skipped + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield number, row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: this row is not valid CSV ({error}). Close its quotes, and "
            'write a quote inside a cell as "".'
        ) from None


def _delimiter(header: str, fields: FieldNames) -> str:
    """Picks the delimiter that separates the wanted columns, or else the commonest, if any."""

    def fit(delimiter: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=delimiter))
        return fields.find(names) is not None, len(names)

    return max(_NO_DELIMITER + _DELIMITERS, key=fit)


def read_parquet(path: Path, file: BinaryIO, fields: FieldNames) -> Iterator[RawRecord]:
    arrow = require("pyarrow", f"Reading {path}")
    parquet = require("pyarrow.parquet", f"Reading {path}")
    try:
        # With a buffer, a row group is read a page at a time.
        table = parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        chosen = fields.require(table.schema_arrow.names, str(path))
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=chosen, use_threads=False)
        columns = ([batch[name].to_pylist() for name in chosen] for batch in batches)
        yield from enumerate((row for batch in columns for row in zip(*batch, strict=True)), 1)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is cut short, damaged, or not Parquet ({str(error).strip()}). Copy or "
            "download it again."
        ) from None


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: the line has over {MAX_RECORD_CHARACTERS:,} characters. "
                "Write one record a line, and so long a text as a .txt file."
            )
        yield without_nul(line)
