"""Encodes chunks of text as tokens with document boundaries, in order and on all cores."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadriga.corpus.tokenizers.base import Tokens
from quadriga.corpus.tokens.chunks import ChunkReader, ReadPosition, TextChunk
from quadriga.corpus.tokens.turns import join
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
    ends: Offsets  # A shard may end only where a chunk does.
    blanks: int
    position: ReadPosition  # Reading resumes here after these chunks.


def encode(reader: ChunkReader) -> Iterator[EncodedChunks]:
    with ThreadPoolExecutor(_BATCHES_AT_ONCE, thread_name_prefix="encode") as pool:
        running: deque[Future[EncodedChunks]] = deque()
        for chunks in _batches(reader):
            running.append(pool.submit(_encode, chunks, reader, reader.position))
            if len(running) > _BATCHES_AT_ONCE:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _batches(reader: ChunkReader) -> Iterator[list[TextChunk]]:
    batch: list[TextChunk] = []
    size = 0
    for chunk in reader:
        batch.append(chunk)
        size += len(chunk.text) + len(chunk.prompt or "") + _CHUNK_OVERHEAD_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(chunks: list[TextChunk], reader: ChunkReader, after: ReadPosition) -> EncodedChunks:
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
    offsets = np.array(starts, np.int64), np.array(answers, np.int64), np.array(ends, np.int64)
    return EncodedChunks(np.concatenate(parts), *offsets, len(chunks) - len(ends), after)


def _texts(chunk: TextChunk) -> tuple[str, ...]:
    if chunk.prompt:
        return chunk.prompt, chunk.text, chunk.prompt + chunk.text
    return (chunk.before, chunk.before + chunk.text) if chunk.before else (chunk.text,)
