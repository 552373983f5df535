"""Turns pieces into tokens with their documents' edges, in order and on all cores."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadriga.corpus.readers.documents import Layout, place_of
from quadriga.corpus.tokenizers.base import Tokenizer, Tokens
from quadriga.corpus.tokens.pieces import Piece, PieceReader, Position
from quadriga.wire.errors import InputError

Places = NDArray[np.int64]

TOKENIZING_VERSION = 2
"""Goes up when the same files and tokenizer may give other tokens or rows than before."""

_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 32)
_PIECE_OVERHEAD_CHARACTERS = 32

# The library spreads one batch over all cores. A second keeps them busy while Python works.
_BATCHES_AT_ONCE = 2


class Encoded(NamedTuple):
    """A run of pieces. Places count from its first token."""

    tokens: Tokens
    starts: Places
    answers: Places
    ends: Places
    """Of the pieces: where a shard may end."""

    blanks: int


class Batch(NamedTuple):
    encoded: Encoded
    position: Position
    """Where reading goes on after it."""

    bytes_read: int


def encode(reader: PieceReader) -> Iterator[Batch]:
    def work(pieces: Sequence[Piece], position: Position, bytes_read: int) -> Batch:
        return Batch(_encode(pieces, reader.tokenizer, reader.layout), position, bytes_read)

    with ThreadPoolExecutor(_BATCHES_AT_ONCE, thread_name_prefix="encode") as pool:
        running: deque[Future[Batch]] = deque()
        for pieces in _batches(reader):
            running.append(pool.submit(work, pieces, reader.position, reader.bytes_read))
            if len(running) > _BATCHES_AT_ONCE:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _batches(reader: PieceReader) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in reader:
        batch.append(piece)
        size += len(piece.text) + len(piece.prompt or "") + _PIECE_OVERHEAD_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(pieces: Sequence[Piece], tokenizer: Tokenizer, layout: Layout) -> Encoded:
    filled = [piece for piece in pieces if piece.text]
    ids = tokenizer.encode_batch([text for piece in filled for text in _texts(piece)])
    has_end = tokenizer.end_of_text is not None and layout != "text"
    suffix = np.array([tokenizer.end_of_text] if has_end else [], np.int32)
    parts, starts, answers, ends = [suffix[:0]], [], [], []
    size = 0
    for piece in filled:
        try:
            encoded = [next(ids) for _ in _texts(piece)]
        except InputError as error:
            raise InputError(f"{place_of(piece.path, piece.line)} or after: {error}") from None
        if piece.prompt:
            tokens, given = _join(tokenizer, *encoded)
        else:
            tokens, given = encoded[-1], len(encoded[0]) if piece.lead else 0
        if piece.prompt is not None and given == len(tokens) + len(suffix):
            continue  # The tokenizer drops all of this answer.
        if piece.lead:
            own = [tokens[given:]]
        else:
            prefix = tokenizer.prefix_for((piece.prompt or "") + piece.text, tokens)
            own = [np.array(prefix, np.int32), tokens]
            starts.append(size)
            if piece.prompt is not None:
                answers.append(size + len(prefix) + given)
        if piece.is_last and not tokenizer.ends_itself(piece.lead + piece.text, tokens[given:]):
            own.append(suffix)
        size += sum(map(len, own))
        parts += own
        ends.append(size)
    return Encoded(
        np.concatenate(parts),
        np.array(starts, np.int64),
        np.array(answers, np.int64),
        np.array(ends, np.int64),
        blanks=len(pieces) - len(ends),
    )


def _texts(piece: Piece) -> tuple[str, ...]:
    if piece.prompt:
        return piece.prompt, piece.text, piece.prompt + piece.text
    return (piece.lead, piece.lead + piece.text) if piece.lead else (piece.text,)


def _join(
    tokenizer: Tokenizer, prompt: Tokens, completion: Tokens, whole: Tokens
) -> tuple[Tokens, int]:
    """The tokens of a prompt with its completion, and how many of them are only the prompt's.

    The two stay apart if they can, since the model will be asked with the prompt's own tokens. They
    cannot if that changes the text, as when a tokenizer opens every text with a space.
    """
    apart = np.concatenate([prompt, completion])
    if np.array_equal(apart, whole) or tokenizer.decode(apart) == tokenizer.decode(whole):
        return apart, len(prompt)
    shared = min(len(prompt), len(whole))
    differing = np.flatnonzero(prompt[:shared] != whole[:shared])
    return whole, int(differing[0]) if len(differing) else shared
