"""Encodes chunks of text as tokens with document boundaries, in order and on all cores."""

import functools
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadriga.corpus.readers.records import blame
from quadriga.corpus.tokenizers.base import Tokens
from quadriga.corpus.tokens.chunks import ChunkReader, ReadPosition, TextChunk
from quadriga.corpus.tokens.turns import TurnEncoder, join
from quadriga.wire.errors import InputError

Offsets = NDArray[np.int64]

TOKENIZING_VERSION = 2
"""Goes up when the same files and tokenizer may give other tokens or rows than before."""

_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 32)
_CHUNK_OVERHEAD_CHARACTERS = 32

# The library spreads one batch over all cores. A second keeps them busy while Python works.
_BATCHES_AT_ONCE = 2


class EncodedChunks(NamedTuple):
    """The tokens of consecutive chunks. Offsets count from the first of them."""

    tokens: Tokens
    starts: Offsets
    answers: Offsets
    learned: NDArray[np.bool_]  # One for each token of chats, and otherwise empty.
    ends: Offsets  # A shard may end only where a chunk does.
    blanks: int  # Records with nothing to learn.
    position: ReadPosition  # Reading resumes here after these chunks.


def encode(reader: ChunkReader) -> Iterator[EncodedChunks]:
    encode_batch = functools.partial(_encode, reader)
    if reader.layout == "chats":
        encode_batch = functools.partial(_encode_chats, TurnEncoder(reader.tokenizer))
    with ThreadPoolExecutor(_BATCHES_AT_ONCE, thread_name_prefix="encode") as pool:
        running: deque[Future[EncodedChunks]] = deque()
        for chunks in _batches(reader):
            running.append(pool.submit(encode_batch, chunks, reader.position))
            if len(running) > _BATCHES_AT_ONCE:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _batches(reader: ChunkReader) -> Iterator[list[TextChunk]]:
    batch: list[TextChunk] = []
    size = 0
    for chunk in reader:
        batch.append(chunk)
        size += chunk.characters + _CHUNK_OVERHEAD_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(reader: ChunkReader, chunks: list[TextChunk], after: ReadPosition) -> EncodedChunks:
    tokenizer = reader.tokenizer
    filled = [chunk for chunk in chunks if chunk.text]
    ids = tokenizer.encode_batch([text for chunk in filled for text in _texts(chunk)])
    has_end = tokenizer.end_of_text is not None and reader.layout != "text"
    suffix = np.array([tokenizer.end_of_text] if has_end else [], np.int32)
    parts, starts, answers, ends = [suffix[:0]], [], [], []
    size = 0
    for chunk in filled:
        try:
            encoded = [next(ids) for _ in _texts(chunk)]
        except InputError as error:
            raise InputError(f"{chunk.place} or after: {error}") from None
        if chunk.prompt:
            tokens, given = join(tokenizer, *encoded)
        else:
            tokens, given = encoded[-1], len(encoded[0]) if chunk.before else 0
        if chunk.prompt is not None and given == len(tokens) + len(suffix):
            continue  # The tokenizer drops all of this answer.
        if chunk.before:
            own = [tokens[given:]]
        else:
            prefix = tokenizer.prefix_for((chunk.prompt or "") + chunk.text, tokens)
            own = [np.array(prefix, np.int32), tokens]
            starts.append(size)
            if chunk.prompt is not None:
                answers.append(size + len(prefix) + given)
        if chunk.is_last and not tokenizer.ends_itself(chunk.before + chunk.text, tokens[given:]):
            own.append(suffix)
        size += sum(map(len, own))
        parts += own
        ends.append(size)
    columns = np.concatenate(parts), _offsets(starts), _offsets(answers), np.zeros(0, bool)
    return EncodedChunks(*columns, _offsets(ends), len(chunks) - len(ends), after)


def _encode_chats(
    encoder: TurnEncoder, chunks: list[TextChunk], after: ReadPosition
) -> EncodedChunks:
    places, written = [], []
    for chunk in chunks:
        if chunk.chat and (chunk.chat.learned or chunk.chat.has_other_roles):
            with blame(chunk.place):
                written.append(encoder.write_out(chunk.chat))
            places.append(chunk.place)
    encoded, kept = encoder.encode_written(written), []
    for place in places:
        with blame(f"{place} or after"):
            if (marked := next(encoded)).learned.any():
                kept.append(marked)
    edges = _offsets([0, *(len(marked.ids) for marked in kept)]).cumsum()
    return EncodedChunks(
        tokens=np.concatenate([np.zeros(0, np.int32), *(marked.ids for marked in kept)]),
        starts=edges[:-1],
        answers=edges[:-1] + _offsets([int(marked.learned.argmax()) for marked in kept]),
        learned=np.concatenate([np.zeros(0, bool), *(marked.learned for marked in kept)]),
        ends=edges[1:],
        blanks=len(chunks) - len(kept),
        position=after,
    )


def _offsets(values: list[int]) -> Offsets:
    return np.array(values, np.int64)


def _texts(chunk: TextChunk) -> tuple[str, ...]:
    if chunk.prompt:
        return chunk.prompt, chunk.text, chunk.prompt + chunk.text
    return (chunk.before, chunk.before + chunk.text) if chunk.before else (chunk.text,)
