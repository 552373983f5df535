"""Tokenizes small inputs into memory as a job starts."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quadriga.corpus.readers.documents import layout_of, texts_of
from quadriga.corpus.readers.records import FieldNames
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokens.chunks import ChunkReader, ReadPosition
from quadriga.corpus.tokens.corpus import Corpus, Shard, Span, digest_of, token_type
from quadriga.corpus.tokens.encoding import encode
from quadriga.wire.errors import InputError

MAX_RAW_BYTES = 100_000_000

_log = logging.getLogger(__name__)


def small_texts(name: str, paths: Sequence[Path], fields: FieldNames) -> Iterator[str]:
    """Like `texts_of`, but refuses more than a job takes directly, compressed or not."""
    _check_size(name, sum(path.stat().st_size for path in paths if path.exists()))
    size = 0
    for text in texts_of(paths, fields):
        _check_size(name, size := size + len(text))
        yield text


def tokenize_in_memory(
    name: str, paths: Sequence[Path], fields: FieldNames, tokenizer: Tokenizer, eval_share: float
) -> Corpus:
    # Reading is far quicker than tokenizing, so a fault or too much text is found first.
    if not sum(map(len, small_texts(name, paths, fields))):
        raise InputError(f"{name} has 0 tokens, too few to use: there is no text in it.")
    layout = layout_of(paths, fields)
    dtype = token_type(tokenizer.vocabulary_size)
    tokens, starts, answers = [], [], []
    size = blanks = 0
    reader = ChunkReader(paths, fields, layout, tokenizer, ReadPosition())
    for encoded in encode(reader):
        tokens.append(encoded.tokens.astype(dtype))
        starts.append(encoded.starts + size)
        answers.append(encoded.answers + size)
        size, blanks = size + len(encoded.tokens), blanks + encoded.blanks
    headers = reader.position.repeated_headers
    left_out = {"blank records": blanks, "repeated headers": headers}
    if counts := [f"{count:,} {kind}" for kind, count in left_out.items() if count]:
        _log.warning(f"{name}: left out {' and '.join(counts)}.")
    columns = [np.concatenate(column) for column in (tokens, starts, answers)]
    shard = Shard(name, *columns)
    digest = digest_of(hashlib.sha256(column.data).hexdigest() for column in columns)
    span = Span(lambda: shard, digest, 0, size)
    cut = shard.held_out_cut(eval_share)
    return Corpus(name, tokenizer, layout, [span], [cut], "files", headers)


def _check_size(name: str, size: int) -> None:
    if size > MAX_RAW_BYTES:
        raise InputError(
            f"{name} holds over {MAX_RAW_BYTES // 10**6} MB, too much to tokenize at each start. "
            "Run `quadriga tokenize` on it once, and name the folder that it writes."
        )
