"""Reads the documents of a file: a text file is one, and in other formats each record is."""

import reprlib
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from quadriga.corpus.readers import chats
from quadriga.corpus.readers.chats import Chat
from quadriga.corpus.readers.decoding import checked_text, open_file, text_blocks
from quadriga.corpus.readers.fields import Choice, FieldNames, find_name
from quadriga.corpus.readers.inputs import format_of
from quadriga.corpus.readers.records import Record, read_file
from quadriga.wire.errors import InputError

Layout = Literal["text", "documents", "answers", "chats"]
"""A corpus is one continuous text, separate documents, prompts with their answers, or chats."""

RECORD_LAYOUTS: tuple[Layout, ...] = ("answers", "chats")
"""In these, only a part of each document is learned, so a row holds whole documents."""


class Document(NamedTuple):
    place: str
    blocks: Iterable[str] = ()
    """Its text, which is read as it is used. A blank record has none, and neither has a chat."""

    prompt: str | None = None
    chat: Chat | None = None
    is_header: bool = False
    """A CSV row that repeats its header, and is left out."""

    @property
    def layout(self) -> Layout | None:
        """A blank record that is no chat has none, since its fields may be null."""
        if self.chat:
            return "chats"
        return None if not self.blocks else "documents" if self.prompt is None else "answers"


def read_documents(path: Path, file: BinaryIO, fields: FieldNames) -> Iterator[Document]:
    if format_of(path) == "text":
        yield Document(f"{path}, line 1", text_blocks(path, file))
        return
    choice = Choice("text", [])

    def choose(names: Sequence[str], place: str) -> list[str]:
        nonlocal choice
        choice = fields.choose(names, place)
        optional = (find_name(name, names) for name in chats.OPTIONAL_FIELDS)
        return list(dict.fromkeys([*choice.names, *filter(None, optional)]))

    for record in read_file(path, file, choose):
        try:
            document = _document(record, choice)
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None
        yield document


def texts_of(paths: Iterable[Path], fields: FieldNames) -> Iterator[str]:
    """Yields all the text in the files that becomes tokens."""
    has_chats = False
    for document in _all_documents(paths, fields):
        yield from document.blocks
        if document.blocks and document.prompt:
            yield document.prompt
        if document.chat:
            has_chats = True
            yield "".join(document.chat.texts)
    if has_chats:
        yield string.printable  # Stands for what a template puts around the messages.


def layout_of(paths: Sequence[Path], fields: FieldNames) -> Layout:
    """Tells the layout of a corpus by its first document that is not blank."""
    if len(paths) == 1 and format_of(paths[0]) == "text":
        return "text"
    return next(filter(None, (each.layout for each in _all_documents(paths, fields))), "documents")


def check_fields_are_used(paths: Sequence[Path], fields: FieldNames) -> None:
    """Refuses a choice of fields if no file has any, as when saved as data.jsonl.txt."""
    if fields != FieldNames() and all(format_of(path) == "text" for path in paths):
        raise InputError(
            f"By its name {paths[0]} is plain text, which has no fields to choose. If it holds "
            "records, end its name in .jsonl, .csv or .parquet. If not, choose no field."
        )


def _all_documents(paths: Iterable[Path], fields: FieldNames) -> Iterator[Document]:
    for path in paths:
        with open_file(path) as file:
            yield from read_documents(path, file, fields)


def _document(record: Record, choice: Choice) -> Document:
    if record.is_header:
        return Document(record.place, is_header=True)
    if choice.kind == "text" and type(text := record.fields.get(choice.names[0])) is str:
        # The usual record of a large corpus takes the shortest way.
        return Document(record.place, [checked_text(text)] if text and not text.isspace() else [])
    try:
        values = [record.fields[name] for name in choice.names]
    except KeyError as error:
        raise InputError(
            f"this record lacks the field {error}, which the first one has. Add it, or remove the "
            "record."
        ) from None
    if choice.kind in ("messages", "alpaca") or any(map(_holds_messages, values)):
        return Document(record.place, chat=_chat(record.fields, choice, values))
    *prompt, text = map(_checked, values)
    blocks = [text] if text and not text.isspace() else []
    return Document(record.place, blocks, prompt[0] if prompt else None)


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _chat(fields: Mapping[str, Any], choice: Choice, values: Sequence[object]) -> Chat:
    others = {
        name.strip().casefold(): value for name, value in fields.items() if name not in choice.names
    }
    if choice.kind == "alpaca":
        return chats.alpaca_chat(values[0], values[1], others)
    if choice.kind == "pair":
        return chats.pair_chat(values[0], values[1], chats.template_variables(others))
    return chats.messages_chat(values[0], choice.names[0], others)


def _checked(value: object) -> str:
    if not isinstance(value, str | None):
        raise InputError(
            f"the field holds {reprlib.repr(value)}, which is not text. Make it a string, or "
            "choose another field."
        )
    return checked_text(value or "")
