"""`quadriga tokenize`: from files to a folder of shards, going on from wherever it stopped."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quadriga.corpus.readers.documents import check_fields_are_used, layout_of, texts_of
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.readers.records import Fields
from quadriga.corpus.shards import output
from quadriga.corpus.shards.format import (
    FORMAT_VERSION,
    MANIFEST,
    Manifest,
    as_corpus,
    read_manifest,
)
from quadriga.corpus.shards.output import Progress, Recipe, Stamp
from quadriga.corpus.shards.writer import ShardWriter
from quadriga.corpus.tokenizers.choice import RECORD, load_tokenizer
from quadriga.corpus.tokenizers.hugging_face import HfTokenizer
from quadriga.corpus.tokens.corpus import Corpus, default_eval_share, held_out_cut, token_type
from quadriga.corpus.tokens.encoding import TOKENIZING_VERSION, encode
from quadriga.corpus.tokens.pieces import PieceReader, Position
from quadriga.wire.errors import InputError

SAVE_INTERVAL_SECONDS = 1.0

OnProgress = Callable[[int, int, int], None]
"""Takes the bytes read, the bytes in all, and the tokens written."""


@dataclass(frozen=True)
class Summary:
    folder: str
    tokenizer: str
    vocabulary_size: int
    end_of_text: int | None
    layout: str
    files: int
    passed_over: list[str]
    documents: int
    blank_records: int
    repeated_headers: int
    tokens: int
    eval_tokens: int
    reused_tokens: int
    shards: int
    fingerprint: str


def tokenize(
    patterns: Sequence[str],
    folder: Path,
    tokenizer: str,
    fields: Fields = Fields(),  # noqa: B008
    *,
    eval_share: float | None = None,
    overwrite: bool = False,
    on_progress: OnProgress = lambda *_: None,
) -> Summary:
    if eval_share is not None and not 0 <= eval_share < 1:
        raise InputError(f"--eval-share is {eval_share}. Use at least 0 and below 1, as in 0.01.")
    inputs = find_inputs(patterns)
    check_fields_are_used(inputs.files, fields)
    stamps = tuple(map(Stamp.of, inputs.files))
    coder = load_tokenizer(tokenizer, texts_of(inputs.files, fields), "--tokenizer")
    layout = layout_of(inputs.files, fields)
    options = {
        "format's version": str(FORMAT_VERSION),
        "choice of fields": ascii(dataclasses.astuple(fields)),
        "tokenizer": f"{coder.digest} {coder.end_of_text}",
        "kind of data": layout,
    }
    if layout == "answers" and isinstance(coder, HfTokenizer):
        options["way that Quadriga joins prompts and completions"] = str(TOKENIZING_VERSION)
    recipe = Recipe(options, stamps)
    with output.claimed(folder):
        if overwrite:
            output.clear(folder)
        progress = output.saved_progress(folder, recipe, coder)
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            reused = manifest.shards
        else:
            output.write_json(folder / RECORD, coder.to_metadata())
            output.write_json(folder / output.RECIPE, recipe)
            start = Position(progress.files, progress.pieces, progress.repeated_headers)
            reader = PieceReader(inputs.files, fields, layout, coder, start)
            manifest = _write_shards(folder, reader, progress, on_progress)
            if not manifest.shards[0].tokens:
                raise InputError(f"{', '.join(patterns)}: there is no text to tokenize.")
            output.check_unchanged(inputs.files, recipe)
            reused = progress.shards
        manifest = _held_out(manifest, as_corpus(folder, manifest, coder), eval_share)
        output.write_json(folder / MANIFEST, manifest)
        (folder / output.PROGRESS).unlink(missing_ok=True)
    return Summary(
        folder=str(folder),
        tokenizer=coder.name,
        vocabulary_size=coder.vocabulary_size,
        end_of_text=None if layout == "text" else coder.end_of_text,
        layout=layout,
        files=len(inputs.files),
        passed_over=[str(path) for path in inputs.passed_over],
        documents=sum(entry.starts for entry in manifest.shards),
        blank_records=manifest.blank_records,
        repeated_headers=manifest.repeated_headers,
        tokens=sum(entry.tokens for entry in manifest.shards),
        eval_tokens=sum(entry.tokens - entry.held_out_from for entry in manifest.shards),
        reused_tokens=sum(entry.tokens for entry in reused),
        shards=len(manifest.shards),
        fingerprint=as_corpus(folder, manifest, coder).fingerprint,
    )


def _write_shards(
    folder: Path, reader: PieceReader, progress: Progress, on_progress: OnProgress
) -> Manifest:
    type_ = token_type(reader.tokenizer.vocabulary_size)
    writer = ShardWriter(folder, type_, progress.shards)
    tokens, blanks = sum(entry.tokens for entry in progress.shards), progress.blank_records
    saved_at = time.monotonic()
    for encoded, position, bytes_read in encode(reader):
        writer.append(encoded)
        tokens, blanks = tokens + len(encoded.tokens), blanks + encoded.blanks
        if time.monotonic() - saved_at >= SAVE_INTERVAL_SECONDS:
            writer.sync()
            files, pieces, headers = position
            progress = Progress(files, pieces, blanks, tuple(writer.entries), headers)
            output.write_json(folder / output.PROGRESS, progress)
            saved_at = time.monotonic()
        on_progress(bytes_read, reader.total_bytes, tokens)
    writer.seal()
    headers = reader.position.repeated_headers
    return Manifest(FORMAT_VERSION, reader.layout, type_, blanks, tuple(writer.entries), headers)


def _held_out(manifest: Manifest, corpus: Corpus, share: float | None) -> Manifest:
    if share is None:
        share = default_eval_share(sum(entry.tokens for entry in manifest.shards))
    entries = (
        dataclasses.replace(entry, held_out_from=held_out_cut(span.load(), share))
        for entry, span in zip(manifest.shards, corpus.shards, strict=True)
    )
    return dataclasses.replace(manifest, shards=tuple(entries))
