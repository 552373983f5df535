"""Builds the Task behind `task: dpo`."""

import functools
import itertools
from dataclasses import asdict, dataclass
from typing import Annotated

from quadriga.corpus.tokens.corpus import EVAL_SHARE
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.lm.data import Paths, read_args
from quadriga.lm.dpo.encoding import mark
from quadriga.lm.dpo.loss import LossName, PreferenceLoss
from quadriga.lm.dpo.pairs import REFERENCE, Pairs, encode_pairs, row_lengths
from quadriga.lm.dpo.records import Pair, PairFields, read_pairs, texts_of
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.setup import ModelArgs, set_up, takes_model_args
from quadriga.train import Precomputed, Task
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.schema import Bounds

MOST_HELD_OUT = 512
_TRAINING_SETTINGS = ("context", "dropout", "remat", "scan")
"""These do not change what a model computes for a text in evaluation."""


@dataclass(frozen=True)
class DpoArgs:
    data: tuple[str, ...]
    beta: Annotated[float, Bounds(above=0)] = 0.1
    loss: LossName = "sigmoid"
    eval_data: tuple[str, ...] = ()
    eval_pairs: Annotated[int, Bounds(at_least=0)] | None = None
    prompt_field: str | None = None
    chosen_field: str = "chosen"
    rejected_field: str = "rejected"


@takes_model_args
def build(
    data: Paths,
    model: ModelArgs,
    *,
    beta: float | None = None,
    loss: LossName | None = None,
    eval_data: Paths | None = None,
    eval_pairs: int | None = None,
    prompt_field: str | None = None,
    chosen_field: str | None = None,
    rejected_field: str | None = None,
) -> Task:
    """Builds the task of preferring the chosen answers in `data`. `DpoArgs` has the defaults."""
    args = read_args(DpoArgs, locals())
    names = PairFields(args.prompt_field, args.chosen_field, args.rejected_field)
    everything = read_pairs(args.data + args.eval_data, names)
    setup = set_up(model, (text for _, pair in everything for text in texts_of(pair)))
    encoder = TurnEncoder(setup.tokenizer)

    def encoded(patterns: tuple[str, ...], most: int | None = None) -> Pairs:
        pairs = itertools.islice(read_pairs(patterns, names), most)
        return encode_pairs(", ".join(patterns), pairs, encoder, setup.config)

    train = encoded(args.data)
    if args.eval_data and args.eval_pairs != 0:
        held_out = encoded(args.eval_data, args.eval_pairs)
    elif args.eval_pairs is None:
        train, held_out = train.hold_out(min(int(len(train) * EVAL_SHARE), MOST_HELD_OUT))
    else:
        train, held_out = train.hold_out(min(len(train) // 2, args.eval_pairs))
    parts = [part for part in (train, held_out) if part]
    longest_pair = max(int(part.lengths.sum(axis=1).max()) for part in parts)
    longest_text = max(part.longest_text for part in parts)
    if longest_text > (limit := setup.config.max_cached_positions):
        raise InputError(
            f"{', '.join(args.data)}: a prompt with its answer has over {limit:,} tokens, where "
            "this model's longrope changes every position, so that two answers cannot share their "
            f"prompt. Set args.context to {limit} or less."
        )
    stops = list(encoder.stop_tokens) if train.has_chats else setup.tokenizer.end_of_text
    return setup.stopping_at(stops).task(
        loss=PreferenceLoss(args.loss, args.beta, longest_text),
        train_data=_with_reference(train, setup.config),
        eval_data=_with_reference(held_out, setup.config) if held_out else None,
        lengths=row_lengths(train.usual_sizes, longest_pair),
        read_threads=1,
        data_fingerprint=train.fingerprint,
        preview=functools.partial(_preview, train.first, encoder),
    )


def _with_reference(pairs: Pairs, config: TransformerConfig) -> Precomputed:
    """The same weights give other log-probabilities under another `rope_theta`, for example."""
    settings = {n: value for n, value in asdict(config).items() if n not in _TRAINING_SETTINGS}
    return Precomputed(pairs, REFERENCE, f"{pairs.fingerprint} {settings}")


def _preview(pair: Pair, encoder: TurnEncoder) -> list[tuple[str, bool]]:
    chosen, rejected = (encoder.preview(text) for text in mark(pair, encoder))
    return [("Chosen:\n", False), *chosen, ("\n\nRejected:\n", False), *rejected]
