"""Reads the records of JSON Lines, a JSON array, CSV and Parquet."""

import contextlib
import csv
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from quadriga.corpus.optional_imports import require
from quadriga.corpus.readers.decoding import decoded, open_file, without_nul
from quadriga.corpus.readers.inputs import format_of
from quadriga.wire.errors import InputError

MAX_RECORD_CHARACTERS = 2**28

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_PARQUET_BATCH_ROWS = 256
_JSON_BLOCK_CHARACTERS = 2**16
_JSON_GAP = re.compile(r"[\s\ufeff]*")

Choose = Callable[[Sequence[str], str], Sequence[str]]
"""Takes a file's field names and their place, and returns the names to read, or refuses them."""


class Record(NamedTuple):
    place: str
    """The file with a line or row, which opens a message about the record."""
    fields: dict[str, Any]
    is_header: bool = False
    """A CSV row that repeats its header."""

    def blame(self) -> contextlib.AbstractContextManager[None]:
        return blame(self.place)


@contextlib.contextmanager
def blame(place: str) -> Iterator[None]:
    """Puts the place before the message of any InputError that is raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def read_records(paths: Iterable[Path]) -> Iterator[Record]:
    """Yields every record of the files, with all of its fields."""
    for path in paths:
        if format_of(path) == "text":
            raise InputError(
                f"By its name {path} is plain text, which has no records. If it holds some, end "
                "its name in .jsonl, .json, .csv or .parquet."
            )
        with open_file(path) as file:
            yield from (record for record in read_file(path, file) if not record.is_header)


def read_file(
    path: Path, file: BinaryIO, choose: Choose = lambda names, _: names
) -> Iterator[Record]:
    """`choose` is asked before the first record. Records may have more fields than it names."""
    readers = {"jsonl": _read_json, "csv": _read_csv, "parquet": _read_parquet}
    return readers[format_of(path)](path, file, choose)


def _read_json(path: Path, file: BinaryIO, choose: Choose) -> Iterator[Record]:
    with decoded(path, file) as text:
        # Not a whole line, since an array is often written as a single one.
        line = 1
        while (part := text.read(1)) and _JSON_GAP.fullmatch(part):
            line += part == "\n"
        if part == "[":
            records = _JsonArray(path, text, line).records()
        else:
            records = _json_lines(path, text, line, part)
        if first := next(records, None):
            choose(list(first.fields), first.place)
            yield first
        yield from records


def _json_lines(path: Path, text: TextIO, first: int, opening: str) -> Iterator[Record]:
    name = str(path)
    for number, line in enumerate(_lines(path, text, first, opening), first):
        # utf-8-sig drops only the first byte order mark, and `cat` leaves one for each file.
        if not (line := line.removeprefix("\ufeff")) or line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            record = error
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: {_not_a_record(line, record)}")
        yield Record(f"{name}, line {number}", record)


class _JsonArray:
    """Reads an array whose opening bracket is behind it, holding one record in memory at a time."""

    def __init__(self, path: Path, text: TextIO, line: int) -> None:
        self._name, self._text, self._line = str(path), text, line
        self._buffer, self._at, self._number = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def records(self) -> Iterator[Record]:
        while True:
            while self._peek() != "]":
                place = self._place
                yield Record(place, self._object())
                if self._peek() not in (",", "]", ""):
                    raise self._fault("the record is followed by neither a comma nor a ]")
                self._at += self._peek() == ","
                self._number += 1
            self._at += 1
            if not self._peek():
                return
            if self._peek() != "[":  # Another array follows if `cat` joined two files.
                raise self._fault("more follows the end of the array")
            self._at += 1

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line} (record {self._number})"

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while True:
            gap = _JSON_GAP.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _object(self) -> dict[str, Any]:
        if not self._peek():
            raise self._fault("the file ends before the array does, so it may be cut short")
        if self._peek() != "{":
            found = reprlib.repr(self._buffer[self._at :].partition("\n")[0])
            raise self._fault(f"{found} is not a JSON object")
        while True:
            try:
                record, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # Far from the buffer's end, only an open string can be mended by more text.
                is_cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if is_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._fault(f"this is not JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                raise self._fault(f"this is not JSON ({error})") from None
            self._advance(end)
            return dict(record)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if (held := len(self._buffer) - self._at) >= MAX_RECORD_CHARACTERS:
            raise self._fault(f"the record has over {MAX_RECORD_CHARACTERS:,} characters")
        if more := without_nul(self._text.read(max(held, _JSON_BLOCK_CHARACTERS))):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _fault(self, problem: str) -> InputError:
        return InputError(
            f'{self._place}: {problem}. Write one array of objects, as in [{{"text": "..."}}], or '
            "one object on each line."
        )


def _not_a_record(line: str, parsed: object) -> str:
    if isinstance(parsed, json.JSONDecodeError):
        problem = f"this is not JSON ({parsed.msg.removesuffix(' at')} at column {parsed.pos + 1})"
    else:
        problem = f"{reprlib.repr(line.strip())} is not a JSON object"
    return f'{problem}. Write one whole object on each line, as in {{"text": "..."}}.'


def _read_csv(path: Path, file: BinaryIO, choose: Choose) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with decoded(path, file) as text:
        rows = _csv_rows(path, _lines(path, text), choose)
        number, header = next(rows, (0, []))
        if not header:
            return
        _check_unique(choose, header, f"{path}, line {number} (taken as the header)")
        width = max(column for column, name in enumerate(header, 1) if name or column == 1)
        for number, row in rows:
            if len(row) < width or any(row[len(header) :]):
                raise InputError(
                    f"{path}, line {number}: this row has {len(row)} cells, but the header has "
                    f"{len(header)}. Put text with separators or line breaks in double quotes."
                )
            fields = dict(zip(header, row, strict=False))
            yield Record(f"{path}, line {number}", fields, _repeats(row, header))


def _check_unique(choose: Choose, names: Sequence[str], place: str) -> Sequence[str]:
    """Returns the chosen columns, unless one of their names stands for two."""
    chosen = choose(names, place)
    if twice := [name for name in chosen if name and names.count(name) > 1]:
        raise InputError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    return chosen


def _repeats(row: list[str], header: list[str]) -> bool:
    """Spots a header that `cat` repeated. In mid-file, utf-8-sig keeps its byte order mark."""
    first = row[0][1:].strip('"') if row[0].startswith("\ufeff") else row[0]
    return first == header[0] and row[1:] == header[1:]


def _csv_rows(path: Path, lines: Iterator[str], choose: Choose) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the number of its first line."""
    skipped = 0
    for header in lines:
        # Excel's note of the separator may come before the header.
        if header.strip(f'{_DELIMITERS}" \n') and not header.lower().startswith("sep="):
            break
        skipped += 1
    else:
        return
    delimiter = _delimiter(header, choose)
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


def _delimiter(header: str, choose: Choose) -> str:
    """Picks the delimiter that separates the wanted columns, or else the commonest, if any."""

    def fit(delimiter: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=delimiter))
        try:
            choose(names, "")
        except InputError:
            return False, len(names)
        return True, len(names)

    return max(_NO_DELIMITER + _DELIMITERS, key=fit)


def _read_parquet(path: Path, file: BinaryIO, choose: Choose) -> Iterator[Record]:
    arrow = require("pyarrow", f"Reading {path}")
    parquet = require("pyarrow.parquet", f"Reading {path}")
    try:
        # With a buffer, a row group is read a page at a time.
        table = parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        chosen = _check_unique(choose, table.schema_arrow.names, str(path))
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=chosen, use_threads=False)
        types = {field.name: field.type for field in table.schema_arrow}
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            fields = {name: _as_json(value, types[name]) for name, value in row.items()}
            yield Record(f"{path}, row {number}", fields)
    except (arrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{path} is cut short, damaged, or not Parquet ({str(error).strip()}). Copy or "
            "download it again."
        ) from None


def _as_json(value: Any, type_: Any) -> Any:
    """Gives a value of an Arrow type as it was before it was stored in Parquet."""
    if (extension := getattr(type_, "extension_name", None)) and value is not None:
        # `datasets` stores a field whose type varies, such as a message's content, as JSON text.
        is_json = extension == "arrow.json"
        return json.loads(value) if is_json else _as_json(value, type_.storage_type)
    if isinstance(value, dict):
        # Every struct of a column has the keys of all the others, filled with null.
        filled = ((key, item) for key, item in value.items() if item is not None)
        return {key: _as_json(item, type_.field(key).type) for key, item in filled}
    if not isinstance(value, list):
        return value
    if hasattr(type_, "item_type"):  # A map.
        return {key: _as_json(item, type_.item_type) for key, item in value if item is not None}
    return [_as_json(item, type_.value_type) for item in value]


def _lines(path: Path, text: TextIO, first: int = 1, opening: str = "") -> Iterator[str]:
    """`opening` was already read from the line numbered `first`."""
    rest = iter(lambda: text.readline(MAX_RECORD_CHARACTERS), "")
    for number, line in enumerate(itertools.chain([opening + next(rest, "")], rest), first):
        if len(line) >= MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: the line has over {MAX_RECORD_CHARACTERS:,} characters. "
                "Write one record a line, and so long a text as a .txt file."
            )
        yield without_nul(line)
