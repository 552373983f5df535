"""Opens whatever a job names as its data, with the tokenizer that fits it."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from quadriga.corpus.readers.chats import NOTHING_TO_LEARN
from quadriga.corpus.readers.documents import check_fields_are_used, texts_of
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.shards import nanogpt
from quadriga.corpus.shards.bucket import open_bucket
from quadriga.corpus.shards.format import INDEX_FILE, is_shard_folder, open_shards
from quadriga.corpus.tokenizers.base import Characters, Tokenizer
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.corpus.tokenizers.hugging_face import HfTokenizer
from quadriga.corpus.tokens.chunks import ChunkReader
from quadriga.corpus.tokens.corpus import EVAL_SHARE, Corpus, Shard, Span, digest_of, token_type
from quadriga.corpus.tokens.encoding import encode
from quadriga.wire.errors import InputError

MAX_RAW_BYTES = 100_000_000

_log = logging.getLogger(__name__)


def open_corpus(
    patterns: Sequence[str],
    tokenizer: Tokenizer | str | None,
    fields: FieldNames,
    *,
    hold_out: bool,
    companion: Sequence[str] = (),
    chat_templates: Mapping[str, str] | None = None,
) -> Corpus:
    """Opens text or tokens. Without a `tokenizer`, tokens keep their own and text gets `char`.

    `companion` is the job's other data set. A new `char` vocabulary also covers its text, and the
    `fields` may be meant for it alone. `chat_templates` take the place of the tokenizer's.
    """
    name = ", ".join(patterns)
    if (tokenized := _find_tokenized(patterns)) is None:
        files, passed_over = find_inputs(patterns)
        if passed_over:
            _log.warning(
                f"{name}: {len(passed_over):,} files are not data by their names, as "
                f"{passed_over[0]}."
            )
        fields = fields.preferring_chats(bool(chat_templates))
        texts = _small_texts(name, files, fields)
        if _find_tokenized(companion) is None:
            others = find_inputs(companion).files
            check_fields_are_used(files + others, fields)
            texts = itertools.chain(texts, _small_texts(", ".join(companion), others, fields))
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = load_tokenizer(tokenizer or Characters.name, texts)
        if chat_templates:
            tokenizer = tokenizer.with_templates(chat_templates)
        corpus = _tokenize_in_memory(name, files, fields, tokenizer)
        return corpus if hold_out else corpus.whole
    if isinstance(tokenized, str) or tokenized.is_dir():
        corpus = open_bucket(tokenized) if isinstance(tokenized, str) else open_shards(tokenized)
        _check_tokenizer(name, corpus.tokenizer, tokenizer)
        known = tokenizer if isinstance(tokenizer, Tokenizer) else corpus.tokenizer
        corpus = _with_templates(corpus, chat_templates or known.chat_templates)
        return corpus if hold_out else corpus.whole
    if own := nanogpt.own_tokenizer(tokenized):
        _check_tokenizer(name, own, tokenizer)
    elif tokenizer == Characters.name:
        raise InputError(f"{name} has no meta.pkl beside it to say which characters its ids mean.")
    chosen = own or _loaded(tokenizer or nanogpt.DEFAULT_TOKENIZER)
    return nanogpt.open_bin(tokenized, chosen, hold_out=hold_out)


def common_tokenizer(
    sets: Sequence[tuple[Sequence[str], FieldNames]], tokenizer: Tokenizer | str | None
) -> Tokenizer:
    """Gives the one tokenizer for several data sets, each as its patterns and its fields.

    That is the model's, or that of the first set of tokens, or a new one that covers all the text.
    """
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    for patterns, fields in sets:
        if is_tokenized(patterns):
            return open_corpus(patterns, tokenizer, fields, hold_out=False).tokenizer
    texts = (_small_texts(", ".join(p), find_inputs(p).files, fields) for p, fields in sets)
    return load_tokenizer(tokenizer or Characters.name, itertools.chain.from_iterable(texts))


def is_tokenized(patterns: Sequence[str]) -> bool:
    return _find_tokenized(patterns) is not None


def _find_tokenized(patterns: Sequence[str]) -> Path | str | None:
    """Returns the folder of shards, the .bin file or the bucket's URL that they name, if any."""
    for pattern in filter(None, patterns):
        path = Path(pattern).expanduser()
        folder = path.parent if path.name == INDEX_FILE else path
        found: Path | str | None = pattern
        if not pattern.startswith(("gs://", "s3://")):
            found = folder if is_shard_folder(folder) else nanogpt.find_bin(path)
        if found:
            if len(patterns) > 1:
                raise InputError(f"{pattern} is tokenized, and cannot be mixed with other data.")
            return found
    return None


def _small_texts(name: str, paths: Sequence[Path], fields: FieldNames) -> Iterator[str]:
    """Like `texts_of`, but refuses more than a job takes directly, compressed or not."""
    _check_size(name, sum(path.stat().st_size for path in paths if path.exists()))
    size = 0
    for text in texts_of(paths, fields):
        _check_size(name, size := size + len(text))
        yield text


def _tokenize_in_memory(
    name: str, paths: Sequence[Path], fields: FieldNames, tokenizer: Tokenizer
) -> Corpus:
    # Reading is far quicker than tokenizing, so a fault or too much text is found first.
    fields = fields.preferring_chats(bool(tokenizer.chat_templates))
    if not sum(map(len, _small_texts(name, paths, fields))):
        raise InputError(f"{name} has 0 tokens, too few to use: there is no text in it.")
    dtype = token_type(tokenizer.vocabulary_size)
    tokens, starts, answers, learned = [], [], [], []
    size = blanks = 0
    reader = ChunkReader(paths, fields, tokenizer)
    for encoded in encode(reader):
        tokens.append(encoded.tokens.astype(dtype))
        starts.append(encoded.starts + size)
        answers.append(encoded.answers + size)
        learned.append(encoded.learned)
        size, blanks = size + len(encoded.tokens), blanks + encoded.blanks
    headers = reader.position.repeated_headers
    has_chats = reader.layout == "chats"
    if has_chats and not size:
        raise InputError(f"{name}: {NOTHING_TO_LEARN}")
    blank = "records with nothing to learn" if has_chats else "blank records"
    left_out = {blank: blanks, "repeated headers": headers}
    if counts := [f"{count:,} {kind}" for kind, count in left_out.items() if count]:
        _log.warning(f"{name}: left out {' and '.join(counts)}.")
    columns = [np.concatenate(column) for column in (tokens, starts, answers)]
    columns += [np.concatenate(learned)] if has_chats else []
    shard = Shard(name, *columns)
    digest = digest_of(hashlib.sha256(column.data).hexdigest() for column in columns)
    span = Span(lambda: shard, digest, 0, size)
    cut = shard.held_out_cut(EVAL_SHARE)
    return Corpus(name, tokenizer, reader.layout, [span], [cut], "files", headers)


def _check_size(name: str, size: int) -> None:
    if size > MAX_RAW_BYTES:
        raise InputError(
            f"{name} holds over {MAX_RAW_BYTES // 10**6} MB, too much to tokenize at each start. "
            "Run `quadriga tokenize` on it once, and name the folder that it writes."
        )


def _check_tokenizer(name: str, own: Tokenizer, wanted: Tokenizer | str | None) -> None:
    if wanted is None or (wanted == Characters.name and isinstance(own, Characters)):
        return
    other = _loaded(wanted)
    # 0.1.0 made another digest of the same folder, and its shards and checkpoints stay in use.
    origins = [each.origin for each in (own, other) if isinstance(each, HfTokenizer)]
    is_older = len(origins) == 2 and "0.1.0" in origins
    if not own.encodes_like(other) and (not is_older or own.first_conflict(other)):
        raise InputError(
            f"{name} was made by the tokenizer {own.name} ({own.vocabulary_size:,} tokens), but "
            f"the model's is another, {other.name} ({other.vocabulary_size:,}). Tokenize the text "
            "again, giving --tokenizer the model's, or the folder of its training shards."
        )


def _with_templates(corpus: Corpus, templates: Mapping[str, str]) -> Corpus:
    """Gives shards the model's chat templates, unless they hold chats that another wrote out."""
    own = corpus.tokenizer
    if corpus.layout == "chats" and templates != own.chat_templates:
        raise InputError(
            f"{corpus.name} was made with a chat template that the model does not have. Name that "
            "folder as args.chat_template, or tokenize the chats again with the model's template."
        )
    if not templates or templates == own.chat_templates:
        return corpus
    return dataclasses.replace(corpus, tokenizer=own.with_templates(templates))


def _loaded(tokenizer: Tokenizer | str) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
