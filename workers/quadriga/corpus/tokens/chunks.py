"""Cuts documents into chunks of bounded size that give the same tokens as the whole."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from quadriga.corpus.readers.chats import Chat
from quadriga.corpus.readers.decoding import open_file
from quadriga.corpus.readers.documents import Document, layout_of, read_documents
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.tokenizers.base import CUT_CONTEXT, Tokenizer
from quadriga.wire.errors import InputError

CHUNK_CHARACTERS = 2**15
MAX_CHUNK_CHARACTERS = 2**24

_KINDS = {"documents": "plain texts", "answers": "prompts with completions", "chats": "chats"}

_log = logging.getLogger(__name__)


class TextChunk(NamedTuple):
    place: str
    text: str  # Empty for a blank document.
    before: str = ""
    """The text just before the chunk, since many tokenizers treat the start of a text specially."""

    is_last: bool = True
    prompt: str | None = None
    chat: Chat | None = None

    @property
    def characters(self) -> int:
        if self.chat:
            return sum(map(len, self.chat.texts))
        return len(self.text) + len(self.prompt or "")


class ReadPosition(NamedTuple):
    """How many files are done, and how many chunks of the next."""

    files: int = 0
    chunks: int = 0
    repeated_headers: int = 0  # In the files that are done.
    bytes_read: int = 0  # Only to show progress. Resuming does not need it.


class ChunkReader:
    """Yields the chunks of all files from a position on. They depend on the arguments alone."""

    def __init__(self, paths: Sequence[Path], fields: FieldNames, tokenizer: Tokenizer) -> None:
        self._paths, self.tokenizer = paths, tokenizer
        self._fields = fields.preferring_chats(bool(tokenizer.chat_templates))
        self.layout = layout_of(paths, self._fields)
        if self.layout == "chats" and layout_of(paths, fields.preferring_chats(False)) != "chats":
            _log.warning(
                f"{paths[0]}: the records have both a chat and a text, and the chat is read. For "
                "the text, set args.text_field, or --text-field, to text."
            )
        self.position = ReadPosition()  # Just after the last chunk yielded. Set it to resume.
        self._offsets = [0, *itertools.accumulate(path.stat().st_size for path in paths)]
        self.total_bytes = self._offsets[-1]

    def __iter__(self) -> Iterator[TextChunk]:
        for path in self._paths[self.position.files :]:
            files, skipped, headers, _ = self.position
            self._headers, read = headers, self._offsets[files]
            with open_file(path) as file:
                documents = read_documents(path, file, self._fields)
                chunks = (chunk for document in documents for chunk in self._cut(document))
                for done, chunk in itertools.islice(enumerate(chunks, 1), skipped, None):
                    read = read if file.closed else self._offsets[files] + file.tell()
                    self.position = ReadPosition(files, done, headers, read)
                    yield chunk
            self.position = ReadPosition(files + 1, 0, self._headers, self._offsets[files + 1])

    def _cut(self, document: Document) -> Iterator[TextChunk]:
        place, blocks, prompt, chat, is_header = document
        if is_header:
            self._headers += 1
            return
        if self.layout != "text" and (own := document.layout) and own != self.layout:
            kinds = " and ".join(
                name for kind, name in _KINDS.items() if kind in (own, self.layout)
            )
            raise InputError(
                f"{place}: {kinds} cannot be in one data set. Give only files of one kind, or "
                "make each kind a source of a mixture."
            )
        if prompt is not None or chat:
            yield TextChunk(place, "".join(blocks), prompt=prompt, chat=chat)
            return
        text = before = ""
        search_from = CHUNK_CHARACTERS
        for block in blocks:
            for start in range(0, len(block), CHUNK_CHARACTERS):
                text += block[start : start + CHUNK_CHARACTERS]
                if len(text) < search_from + CHUNK_CHARACTERS:
                    continue
                if cut := self.tokenizer.find_cut(text, search_from):
                    yield TextChunk(place, text[:cut], before, is_last=False)
                    before, text = text[cut - CUT_CONTEXT : cut], text[cut:]
                    search_from = CHUNK_CHARACTERS
                elif (search_from := search_from + CHUNK_CHARACTERS) > MAX_CHUNK_CHARACTERS:
                    raise InputError(
                        f"{place}: the text has over {MAX_CHUNK_CHARACTERS:,} "
                        "characters in a row without the end of a word. Break it into lines."
                    )
        yield TextChunk(place, text, before)
