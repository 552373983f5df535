"""Reads nanoGPT's train.bin and val.bin: 16-bit ids with no header, and perhaps a meta.pkl."""

import hashlib
import pickle
from pathlib import Path
from typing import NoReturn

import numpy as np

from quadriga.corpus.readers.decoding import open_file
from quadriga.corpus.tokenizers.base import Characters, Tokenizer
from quadriga.corpus.tokens.corpus import Corpus, Shard, Span, default_eval_share, map_file
from quadriga.wire.errors import InputError

DEFAULT_TOKENIZER = "openai-community/gpt2"
"""What nanoGPT assumes where there is no meta.pkl."""

_SAMPLES = 256
_SAMPLE_BYTES = 2**16
_CHECKED_AT_START_TOKENS = 2**23


def find_bin(path: Path) -> Path | None:
    """Finds the file of tokens that `path` names, itself or as its folder."""
    file = path / "train.bin" if path.is_dir() else path
    return file if file.suffix.lower() == ".bin" and file.is_file() else None


def own_tokenizer(file: Path) -> Tokenizer | None:
    path = file.with_name("meta.pkl")
    if not path.exists():
        return None
    try:
        with path.open("rb") as pickled:
            table = _PlainData(pickled).load().get("itos")
        if table is None:
            return None
        characters = "".join(table[id_] for id_ in range(len(table)))
        if len(characters) != len(table):
            raise ValueError("its tokens are not single characters")
    except Exception as error:  # A damaged pickle may raise anything.
        raise InputError(
            f"{path} is not a plain table of characters ({error}). Remove it, and name the "
            "tokenizer in args.tokenizer."
        ) from None
    return Characters(characters)


def open_bin(file: Path, tokenizer: Tokenizer, *, hold_out: bool) -> Corpus:
    """With `hold_out`, evaluation gets the val.bin beside a train.bin, or else the file's end."""
    if tokenizer.vocabulary_size > 2**16:
        raise InputError(
            f"{file} is read as 16-bit ids, which cannot hold the {tokenizer.vocabulary_size:,} "
            f"tokens of {tokenizer.name}. Run `quadriga tokenize` on the text instead."
        )
    span = _open(file, tokenizer)
    beside = file.with_name("val.bin")
    if hold_out and file.name == "train.bin" and beside.exists():
        spans = [span, _open(beside, tokenizer)]
        return Corpus(str(file), tokenizer, "text", spans, [span.end, 0], "nanogpt")
    cut = span.load().held_out_cut(default_eval_share(span.end)) if hold_out else span.end
    return Corpus(str(file), tokenizer, "text", [span], [cut], "nanogpt")


def _open(path: Path, tokenizer: Tokenizer) -> Span:
    digest = _sampled_digest(path)
    if path.stat().st_size % 2:
        raise InputError(f"{path} has an odd number of bytes, so it is not whole 16-bit tokens.")
    shard = Shard(str(path), map_file(path, "<u2"))
    # The rest is checked as it is read.
    shard.check_ids(0, _CHECKED_AT_START_TOKENS, tokenizer.vocabulary_size)
    return Span(lambda: shard, digest, 0, len(shard.tokens))


def _sampled_digest(path: Path) -> str:
    """Hashes the size and evenly spaced blocks, which cover all of a small file."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    offsets = np.linspace(0, max(size - _SAMPLE_BYTES, 0), _SAMPLES, dtype=np.int64)
    with open_file(path) as file:
        for offset in np.unique(offsets).tolist():
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class _PlainData(pickle.Unpickler):
    """Builds only dicts, lists, texts and numbers, so that the file can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")
