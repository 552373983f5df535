"""Opens an `args.data` that names several sources, each with a weight."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quadriga.corpus.loading import common_tokenizer, is_tokenized, open_corpus
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokens.corpus import Corpus
from quadriga.lm.data import DataArgs, Datasets, plain, read_args
from quadriga.train import Mixture
from quadriga.train.core.mixture import mistake_in
from quadriga.wire import metric_names as names
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema


@dataclass(frozen=True)
class _SourceArgs:
    path: tuple[str, ...]
    weight: float
    text_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None


def open_mixture(
    data: Mapping[str, Any],
    context: int,
    tokenizer: Tokenizer | str | None = None,
    chat_templates: Mapping[str, str] | None = None,
    **options: Any,
) -> Datasets:
    """As `open_data`. Without `eval_data`, each source's held-out part is an evaluation set."""
    sources = _read_sources(data)
    paths = [path for source in sources.values() for path in source.path]
    name = None if isinstance(tokenizer, Tokenizer) else tokenizer
    args = read_args(DataArgs, {"data": paths, "context": context, "tokenizer": name, **options})
    corpora, other = _open_corpora(sources, args, args.tokenizer or tokenizer, chat_templates)
    # The loss is traced once, so all batches need the same fields.
    with_records = [c for c in (*corpora.values(), other) if c and c.layout != "text"]
    segments, weights = bool(with_records), {name: s.weight for name, s in sources.items()}
    rows = {n: args.training_rows(corpora[n], segments) if weights[n] else None for n in sources}
    train = Mixture(rows, weights)
    trained = {name: corpora[name] for name in train.shares}
    corpus = max(trained.values(), key=lambda corpus: corpus.layout != "text")
    if other:
        return Datasets(train, args.eval_rows(other, segments), corpus, True, trained)
    each = dataclasses.replace(args, eval_tokens=math.ceil(args.eval_tokens / len(sources)))
    held_out = {n: each.rows(c, c.held_out, segments, is_eval=True) for n, c in corpora.items()}
    sets = {name: rows for name, rows in held_out.items() if rows}
    evaluated = {name: float(share) for name, share in train.shares.items() if name in sets}
    on_eval = functools.partial(_overall, evaluated) if evaluated else None
    return Datasets(train, None, corpus, False, trained, sets, on_eval)


def _overall(shares: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
    """Weighs the sources' held-out losses as training does, so that the two losses compare."""
    total = sum(
        share * metrics[f"{names.EVAL}/{name}/{names.LOSS}"] for name, share in shares.items()
    )
    loss = total / sum(shares.values())
    return {names.LOSS: loss, names.PERPLEXITY: float(np.exp(loss))}


def _read_sources(data: Mapping[str, Any]) -> dict[str, _SourceArgs]:
    sources = {}
    for name in sorted(data, key=str):
        if not isinstance(data[name], Mapping) or "/" in str(name):
            raise InputError(
                f"args.data.{name} is no source. Give each a name without a slash, a path and a "
                "weight, as in {web: {path: web.txt, weight: 3}}."
            )
        given = {key: plain(value) for key, value in data[name].items()}
        sources[name] = schema.read(_SourceArgs, given, f"args.data.{name}.")
        if not sources[name].path:
            raise InputError(f"args.data.{name}.path is empty. Name a file, a folder or a glob.")
    if mistake := mistake_in(sources, {name: source.weight for name, source in sources.items()}):
        raise InputError(f"args.data {mistake}")
    return sources


def _open_corpora(
    sources: Mapping[str, _SourceArgs],
    args: DataArgs,
    wanted: Tokenizer | str | None,
    chat_templates: Mapping[str, str] | None,
) -> tuple[dict[str, Corpus], Corpus | None]:
    """Opens each source, and `eval_data` if there is any, with one tokenizer."""

    def fields_of(source: _SourceArgs) -> FieldNames:
        own = FieldNames(source.text_field, source.prompt_field, source.completion_field)
        return args.fields if own == FieldNames() else own

    sets = [(source.path, fields_of(source)) for source in sources.values()]
    sets += [(args.eval_data, args.fields)] if args.eval_data else []
    sets = [(paths, fields.preferring_chats(bool(chat_templates))) for paths, fields in sets]
    tokenizer, corpora = common_tokenizer(sets, wanted), []
    if chat_templates:
        tokenizer = tokenizer.with_templates(chat_templates)
    for paths, fields in sets:
        # The job's field names need to suit only some of the files that they are for.
        alike = [p for ps, f in sets if f == fields and not is_tokenized(ps) for p in ps]
        hold_out = not args.eval_data
        corpora.append(open_corpus(paths, tokenizer, fields, hold_out=hold_out, companion=alike))
    return dict(zip(sources, corpora, strict=False)), corpora[-1] if args.eval_data else None
