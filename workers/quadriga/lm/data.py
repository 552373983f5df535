"""Opens the language model's `args.data` and `args.eval_data` as rows of tokens."""

import functools
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol, TypeVar

from quadriga.corpus.loading import open_corpus
from quadriga.corpus.readers.documents import RECORD_LAYOUTS
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokens.corpus import EVAL_TOKENS, Corpus, Span
from quadriga.corpus.tokens.packing import ContiguousRows, PackedRows, RecordRows
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.train import Mixture
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class _HasData(Protocol):
    @property
    def data(self) -> tuple[str, ...]: ...


_Args = TypeVar("_Args", bound=_HasData)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Datasets:
    train: PackedRows | Mixture
    eval: PackedRows | None
    corpus: Corpus
    """`train` is cut from it. Of a mixture's sources, it is one with records if any has them."""
    has_eval_data: bool
    sources: Mapping[str, Corpus] = field(default_factory=dict)
    """Those that a mixture trains on."""
    eval_sets: Mapping[str, PackedRows] | None = None
    on_eval: Callable[..., Mapping[str, float]] | None = None

    @property
    def is_remote(self) -> bool:
        return any(span.is_remote for corpus in self._corpora for span in corpus.shards)

    @property
    def has_prompts(self) -> bool:
        return any(corpus.layout in RECORD_LAYOUTS for corpus in self._corpora)

    @property
    def has_chats(self) -> bool:
        return any(corpus.layout == "chats" for corpus in self._corpora)

    @property
    def fingerprint(self) -> str:
        if not self.sources:
            return self.corpus.fingerprint
        return json.dumps({name: corpus.fingerprint for name, corpus in self.sources.items()})

    @property
    def _corpora(self) -> list[Corpus]:
        return [self.corpus, *self.sources.values()]

    def preview(self) -> list[tuple[str, bool]]:
        """Marks what is learned of the first chat, or else of the first prompt and completion."""
        sources = self.train.sources if isinstance(self.train, Mixture) else {"": self.train}
        for name, corpus in sorted(
            (self.sources or {"": self.corpus}).items(), key=lambda item: item[1].layout != "chats"
        ):
            if isinstance(rows := sources[name], RecordRows):
                return TurnEncoder(corpus.tokenizer).preview(rows.first_record())
        return []


@dataclass(frozen=True)
class DataArgs:
    data: tuple[str, ...]
    context: Annotated[int, schema.Bounds(at_least=1)]
    eval_data: tuple[str, ...] = ()
    eval_tokens: Annotated[int, schema.Bounds(at_least=1)] = EVAL_TOKENS
    tokenizer: str | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    vocabulary_size: int | None = None  # The model's, if it has one already.

    @property
    def fields(self) -> FieldNames:
        return FieldNames(self.text_field, self.prompt_field, self.completion_field)

    def rows(
        self, corpus: Corpus, spans: Sequence[Span], segments: bool, *, is_eval: bool
    ) -> PackedRows:
        """Packs the spans, and warns of whatever the rows leave out."""
        context = self.context
        kind = RecordRows if corpus.layout in RECORD_LAYOUTS else ContiguousRows
        limit = self.vocabulary_size or corpus.tokenizer.vocabulary_size
        max_rows = -(-self.eval_tokens // context) if is_eval else None
        rows = kind(spans, context, limit, segments=segments, max_rows=max_rows)
        if isinstance(rows, RecordRows) and (rows.shortened or rows.left_out):
            lost = "their end" if corpus.layout == "chats" else "the end of their answer"
            _log.warning(
                f"{corpus.name}: in a context of {context}, {rows.shortened:,} "
                f"{'evaluation' if is_eval else 'training'} records lose {lost}, "
                f"and {rows.left_out:,} are left out because the prompt alone fills it."
            )
        if len(rows) < rows.available:
            _log.warning(f"{corpus.name}: evaluating {len(rows):,} of {rows.available:,} rows.")
        return rows

    def training_rows(self, corpus: Corpus, segments: bool) -> PackedRows:
        rows = self.rows(corpus, corpus.train, segments, is_eval=False)
        is_short = corpus.layout == "text" and _token_count(corpus.train) <= self.context
        if is_short or not rows:
            raise _too_little_data(corpus, f"train with a context of {self.context}")
        return rows

    def eval_rows(self, corpus: Corpus, segments: bool) -> PackedRows:
        """Packs all of a corpus that is meant for evaluation."""
        if not (rows := self.rows(corpus, corpus.shards, segments, is_eval=True)):
            raise _too_little_data(corpus, "evaluate")
        return rows


def open_data(
    data: Paths,
    context: int,
    tokenizer: Tokenizer | str | None = None,
    chat_templates: Mapping[str, str] | None = None,
    **options: Any,
) -> Datasets:
    """Opens the rows to train on, and `eval_data` or else the held-out part to evaluate on.

    `tokenizer` is the model's, if it has one already. `options` are the other fields of `DataArgs`.
    """
    name = None if isinstance(tokenizer, Tokenizer) else tokenizer
    args = read_args(DataArgs, {"data": data, "context": context, "tokenizer": name, **options})
    chosen = args.tokenizer or tokenizer
    open_set = functools.partial(open_corpus, chat_templates=chat_templates)
    corpus = open_set(
        args.data, chosen, args.fields, hold_out=not args.eval_data, companion=args.eval_data
    )
    other = corpus
    if args.eval_data:
        other = open_set(
            args.eval_data, corpus.tokenizer, args.fields, hold_out=False, companion=args.data
        )
    # The loss is traced once, so training and evaluation batches need the same fields.
    segments = corpus.layout != "text" or other.layout != "text"
    train = args.training_rows(corpus, segments)
    if args.eval_data:
        return Datasets(train, args.eval_rows(other, segments), corpus, has_eval_data=True)
    held_out = args.rows(corpus, corpus.held_out, segments, is_eval=True)
    return Datasets(train, held_out or None, corpus, has_eval_data=False)


def open_eval_data(
    data: Paths,
    context: int,
    tokenizer: Tokenizer,
    *,
    held_out: bool = False,
    trained_on: str | None = None,
    **options: Any,
) -> PackedRows:
    """Opens all of `data`, or with `held_out` the part that a job on it does not train on.

    `trained_on` is the fingerprint of the model's training data, if that is known.
    """
    args = read_args(DataArgs, {"data": data, "context": context, **options})
    corpus = open_corpus(args.data, tokenizer, args.fields, hold_out=held_out)
    if held_out and corpus.whole.fingerprint in (trained_on or ""):
        raise InputError(
            f"The job trained on all of {corpus.name}, so no part of it is held out. Leave out "
            "--held-out, and name other data, such as the job's eval_data."
        )
    spans = corpus.held_out if held_out else corpus.shards
    if not (rows := args.rows(corpus, spans, corpus.layout != "text", is_eval=True)):
        raise _too_little_data(corpus, "evaluate")
    return rows


def plain(value: object) -> object:
    """Turns paths into text, as a job file would give them."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_args(kind: type[_Args], given: Mapping[str, Any]) -> _Args:
    """Checks those of the `given` values that are fields of the dataclass `kind`."""
    own = {key: plain(value) for key, value in given.items() if key in kind.__annotations__}
    args = schema.read(kind, own, "args.")
    if not args.data:
        raise InputError("args.data is empty. Name a file, a folder or a glob.")
    return args


def _token_count(spans: Sequence[Span]) -> int:
    return sum(span.end - span.begin for span in spans)


def _too_little_data(corpus: Corpus, purpose: str) -> InputError:
    if corpus.layout in RECORD_LAYOUTS:
        return InputError(
            f"{corpus.name} has no prompt short enough to {purpose}. Raise args.context."
        )
    return InputError(
        f"{corpus.name} has {_token_count(corpus.shards)} tokens, too few to {purpose}. Use "
        "more text or a shorter args.context."
    )
