"""Cuts documents into pieces of bounded size that give the same tokens as the whole."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from quadriga.corpus.readers.decoding import open_file
from quadriga.corpus.readers.documents import Document, Layout, place_of, read_documents
from quadriga.corpus.readers.records import Fields
from quadriga.corpus.tokenizers.base import CUT_CONTEXT_CHARACTERS, Tokenizer
from quadriga.wire.errors import InputError

PIECE_CHARACTERS = 2**15
MAX_PIECE_CHARACTERS = 2**24


class Piece(NamedTuple):
    path: Path
    line: int
    text: str
    """Empty for a blank document."""

    lead: str = ""
    """The text just before it. Many tokenizers treat the start of a text in a way of its own."""

    is_last: bool = True
    prompt: str | None = None


class Position(NamedTuple):
    """How many files are done, and how many pieces of the next."""

    files: int = 0
    pieces: int = 0
    repeated_headers: int = 0
    """In the files that are done."""


class PieceReader:
    """The pieces of all files from a position on. They depend on nothing but the arguments."""

    def __init__(
        self,
        paths: Sequence[Path],
        fields: Fields,
        layout: Layout,
        tokenizer: Tokenizer,
        start: Position,
    ) -> None:
        self.layout, self.tokenizer = layout, tokenizer
        self._paths, self._fields = paths, fields
        self._files, self._pieces, self._headers = start
        self._sizes = [path.stat().st_size for path in paths]
        self.bytes_read, self.total_bytes = sum(self._sizes[: start.files]), sum(self._sizes)

    @property
    def position(self) -> Position:
        """Just after the piece that was given last."""
        return Position(self._files, self._pieces, self._headers)

    def __iter__(self) -> Iterator[Piece]:
        for path in self._paths[self._files :]:
            before, headers = self.bytes_read, list[int]()
            with open_file(path) as file:
                documents = _without_headers(read_documents(path, file, self._fields), headers)
                pieces = (piece for document in documents for piece in self._cut(path, document))
                for piece in itertools.islice(pieces, self._pieces, None):
                    self._pieces += 1
                    if not file.closed:
                        self.bytes_read = before + file.tell()
                    yield piece
            self.bytes_read = before + self._sizes[self._files]
            self._files, self._pieces = self._files + 1, 0
            self._headers += len(headers)

    def _cut(self, path: Path, document: Document) -> Iterator[Piece]:
        line, blocks, prompt, _ = document
        if (prompt is not None) != (self.layout == "answers"):
            raise InputError(
                f"{place_of(path, line)}: plain texts and prompts with completions cannot be in "
                "one data set. Give only files of one kind."
            )
        if prompt is not None:
            yield Piece(path, line, "".join(blocks), prompt=prompt)
            return
        text = lead = ""
        search_from = PIECE_CHARACTERS
        for block in blocks:
            for start in range(0, len(block), PIECE_CHARACTERS):
                text += block[start : start + PIECE_CHARACTERS]
                if len(text) < search_from + PIECE_CHARACTERS:
                    continue
                if cut := self.tokenizer.find_cut(text, search_from):
                    yield Piece(path, line, text[:cut], lead, is_last=False)
                    lead, text = text[cut - CUT_CONTEXT_CHARACTERS : cut], text[cut:]
                    search_from = PIECE_CHARACTERS
                elif (search_from := search_from + PIECE_CHARACTERS) > MAX_PIECE_CHARACTERS:
                    raise InputError(
                        f"{place_of(path, line)}: the text has over {MAX_PIECE_CHARACTERS:,} "
                        "characters in a row without the end of a word. Break it into lines."
                    )
        yield Piece(path, line, text, lead)


def _without_headers(documents: Iterator[Document], lines: list[int]) -> Iterator[Document]:
    """Adds the lines of those that it leaves out to `lines`."""
    for document in documents:
        if document.is_header:
            lines.append(document.line)
        else:
            yield document
