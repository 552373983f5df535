"""Tokenizes files into a folder of shards, resuming wherever an earlier run stopped."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from quadriga.corpus.readers.chats import NOTHING_TO_LEARN
from quadriga.corpus.readers.documents import check_fields_are_used, texts_of
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.shards import output
from quadriga.corpus.shards.format import (
    INDEX_FILE,
    ShardIndex,
    as_corpus,
    columns_for,
    read_index,
    version_for,
)
from quadriga.corpus.shards.output import FileVersion, Provenance, SavedProgress
from quadriga.corpus.shards.writer import ShardWriter
from quadriga.corpus.tokenizers.chat_template import with_chat_template
from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE, load_tokenizer
from quadriga.corpus.tokenizers.hugging_face import HfTokenizer
from quadriga.corpus.tokens.chunks import ChunkReader, ReadPosition
from quadriga.corpus.tokens.corpus import Corpus, default_eval_share, token_type
from quadriga.corpus.tokens.encoding import TOKENIZING_VERSION, encode
from quadriga.wire.errors import InputError

SAVE_INTERVAL_SECONDS = 1.0

OnProgress = Callable[[int, int, int], None]
"""Takes the bytes read, the bytes in all, and the tokens written."""


def tokenize(
    patterns: Sequence[str],
    folder: Path,
    tokenizer: str,
    fields: FieldNames = FieldNames(),  # noqa: B008
    *,
    chat_template: str | None = None,
    eval_share: float | None = None,
    overwrite: bool = False,
    on_progress: OnProgress = lambda *_: None,
) -> dict[str, Any]:
    """Returns the summary that `quadriga tokenize` prints."""
    if eval_share is not None and not 0 <= eval_share < 1:
        raise InputError(f"--eval-share is {eval_share}. Use at least 0 and below 1, as in 0.01.")
    inputs = find_inputs(patterns)
    check_fields_are_used(inputs.files, fields)
    versions = tuple(map(FileVersion.of, inputs.files))
    fields = fields.preferring_chats(chat_template is not None)
    loaded = load_tokenizer(tokenizer, texts_of(inputs.files, fields), "--tokenizer")
    loaded = with_chat_template(loaded, chat_template, "--chat-template")
    reader = ChunkReader(inputs.files, fields, loaded)
    layout = reader.layout
    options = {
        "format's version": str(version_for(layout)),
        "choice of fields": ascii((fields.text, fields.prompt, fields.completion)),
        "tokenizer": f"{loaded.digest} {loaded.end_of_text}",
        "kind of data": layout,
    }
    if layout == "answers" and isinstance(loaded, HfTokenizer):
        options["way that Quadriga joins prompts and completions"] = str(TOKENIZING_VERSION)
    if layout == "chats":
        options["chat template"] = loaded.template_digest
    provenance = Provenance(options, versions)
    with output.locked(folder):
        if overwrite:
            output.clear(folder)
        progress = output.saved_progress(folder, provenance, loaded)
        if (folder / INDEX_FILE).exists():
            index = read_index(folder)
            reused = index.shards
        else:
            output.write_json(folder / TOKENIZER_FILE, loaded.to_metadata())
            output.write_json(folder / output.PROVENANCE_FILE, provenance)
            index = _write_shards(folder, reader, progress, on_progress)
            if not index.shards[0].tokens:
                cause = NOTHING_TO_LEARN if layout == "chats" else "there is no text to tokenize."
                raise InputError(f"{', '.join(patterns)}: {cause}")
            for path, version in zip(inputs.files, versions, strict=True):
                if FileVersion.of(path) != version:
                    raise InputError(f"{path} changed while it was read. Run the command again.")
            reused = progress.shards
        index = _held_out(index, as_corpus(folder, index, loaded), eval_share)
        output.write_json(folder / INDEX_FILE, index)
        (folder / output.PROGRESS).unlink(missing_ok=True)
    return {
        "folder": str(folder),
        "tokenizer": loaded.name,
        "vocabulary_size": loaded.vocabulary_size,
        "end_of_text": None if layout in ("text", "chats") else loaded.end_of_text,
        "layout": layout,
        "files": len(inputs.files),
        "passed_over": [str(path) for path in inputs.passed_over],
        "documents": sum(entry.starts for entry in index.shards),
        "blank_records": index.blank_records,
        "repeated_headers": index.repeated_headers,
        "tokens": sum(entry.tokens for entry in index.shards),
        "eval_tokens": sum(entry.tokens - entry.held_out_from for entry in index.shards),
        "reused_tokens": sum(entry.tokens for entry in reused),
        "shards": len(index.shards),
        "fingerprint": as_corpus(folder, index, loaded).fingerprint,
    }


def _write_shards(
    folder: Path, reader: ChunkReader, progress: SavedProgress, on_progress: OnProgress
) -> ShardIndex:
    type_ = token_type(reader.tokenizer.vocabulary_size)
    writer = ShardWriter(folder, columns_for(reader.layout, type_), progress.shards)
    tokens, blanks = sum(entry.tokens for entry in progress.shards), progress.blank_records
    reader.position = ReadPosition(progress.files, progress.pieces, progress.repeated_headers)
    saved_at = time.monotonic()
    for encoded in encode(reader):
        writer.append(encoded)
        tokens, blanks = tokens + len(encoded.tokens), blanks + encoded.blanks
        if time.monotonic() - saved_at >= SAVE_INTERVAL_SECONDS:
            writer.sync()
            files, chunks, headers, _ = encoded.position
            progress = SavedProgress(files, chunks, blanks, tuple(writer.entries), headers)
            output.write_json(folder / output.PROGRESS, progress)
            saved_at = time.monotonic()
        on_progress(encoded.position.bytes_read, reader.total_bytes, tokens)
    writer.seal()
    headers = reader.position.repeated_headers
    layout, entries = reader.layout, tuple(writer.entries)
    return ShardIndex(version_for(layout), layout, type_, blanks, entries, headers)


def _held_out(index: ShardIndex, corpus: Corpus, share: float | None) -> ShardIndex:
    if share is None:
        share = default_eval_share(sum(entry.tokens for entry in index.shards))
    entries = (
        dataclasses.replace(entry, held_out_from=span.load().held_out_cut(share))
        for entry, span in zip(index.shards, corpus.shards, strict=True)
    )
    return dataclasses.replace(index, shards=tuple(entries))
