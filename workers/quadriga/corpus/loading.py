"""Opens whatever a job names as its data, with the tokenizer that fits it."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from quadriga.corpus.readers.documents import check_fields_are_used
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.readers.records import FieldNames
from quadriga.corpus.shards import nanogpt
from quadriga.corpus.shards.format import INDEX_FILE, is_shard_folder, open_shards
from quadriga.corpus.tokenizers.base import Characters, Tokenizer
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.corpus.tokens.corpus import EVAL_SHARE, Corpus
from quadriga.corpus.tokens.in_memory import small_texts, tokenize_in_memory
from quadriga.wire.errors import InputError

_log = logging.getLogger(__name__)


def open_corpus(
    patterns: Sequence[str],
    tokenizer: Tokenizer | str | None,
    fields: FieldNames,
    *,
    hold_out: bool,
    companion: Sequence[str] = (),
) -> Corpus:
    """Opens text or tokens. Without a `tokenizer`, tokens keep their own and text gets `char`.

    `companion` is the job's other data set. A new `char` vocabulary also covers its text, and the
    `fields` may be meant for it alone.
    """
    name = ", ".join(patterns)
    tokenized = _find_tokenized(patterns)
    if tokenized is None:
        if not isinstance(tokenizer, Tokenizer):
            texts = itertools.chain(_texts(patterns, fields), _texts(companion, fields))
            tokenizer = load_tokenizer(tokenizer or Characters.name, texts)
        inputs = find_inputs(patterns)
        if others := inputs.passed_over:
            _log.warning(
                f"{name}: {len(others):,} files are not data by their names, as {others[0]}."
            )
        if _find_tokenized(companion) is None:
            check_fields_are_used(inputs.files + find_inputs(companion).files, fields)
        return tokenize_in_memory(
            name, inputs.files, fields, tokenizer, EVAL_SHARE if hold_out else 0
        )
    if tokenized.is_dir():
        corpus = open_shards(tokenized)
        _check_tokenizer(name, corpus.tokenizer, tokenizer)
        return corpus if hold_out else corpus.whole
    if own := nanogpt.own_tokenizer(tokenized):
        _check_tokenizer(name, own, tokenizer)
    elif tokenizer == Characters.name:
        raise InputError(f"{name} has no meta.pkl beside it to say which characters its ids mean.")
    chosen = own or _loaded(tokenizer or nanogpt.DEFAULT_TOKENIZER)
    return nanogpt.open_bin(tokenized, chosen, hold_out=hold_out)


def _find_tokenized(patterns: Sequence[str]) -> Path | None:
    """Returns the folder of shards or the .bin file that the patterns name, if any."""
    for pattern in filter(None, patterns):
        path = Path(pattern).expanduser()
        folder = path.parent if path.name == INDEX_FILE else path
        if found := folder if is_shard_folder(folder) else nanogpt.find_bin(path):
            if len(patterns) > 1:
                raise InputError(f"{pattern} is tokenized, and cannot be mixed with other data.")
            return found
    return None


def _texts(patterns: Sequence[str], fields: FieldNames) -> Iterator[str]:
    if _find_tokenized(patterns) is None:
        yield from small_texts(", ".join(patterns), find_inputs(patterns).files, fields)


def _check_tokenizer(name: str, own: Tokenizer, wanted: Tokenizer | str | None) -> None:
    if wanted is None or (wanted == Characters.name and isinstance(own, Characters)):
        return
    if not own.suits(other := _loaded(wanted)):
        raise InputError(
            f"{name} was made by the tokenizer {own.name} ({own.vocabulary_size:,} tokens), but "
            f"the model's is another, {other.name} ({other.vocabulary_size:,}). Tokenize the text "
            "again, giving --tokenizer the model's, or the folder of its training shards."
        )


def _loaded(tokenizer: Tokenizer | str) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
