"""Turns a pair into slots, each a token and its target. The prompt is there only once."""

import enum
from typing import NamedTuple

import numpy as np

from quadriga.corpus.readers.chats import ASSISTANT
from quadriga.corpus.tokens.turns import Marked, TurnEncoder
from quadriga.lm.dpo.records import Content, Pair, is_blank

NO_TARGET = -1


class LeftOut(enum.Enum):
    """Why a pair teaches nothing."""

    BLANK = "with a blank answer"
    IDENTICAL = "whose answers are the same"
    TOO_LONG = "whose answers do not differ within args.context"


class Encoded(NamedTuple):
    slots: np.ndarray
    """Rows of a token and its target: the shared prompt, the chosen answer, the rejected one."""
    lengths: tuple[int, int, int]
    """Of those three parts."""
    is_shortened: bool


def encode(pair: Pair, encoder: TurnEncoder, context: int) -> Encoded | LeftOut:
    if is_blank(pair.chosen) or is_blank(pair.rejected):
        return LeftOut.BLANK
    whole = mark(pair, encoder)
    if np.array_equal(whole[0].ids, whole[1].ids):
        return LeftOut.IDENTICAL
    if not all(text.learned.any() for text in whole):
        return LeftOut.BLANK
    cut = [Marked(text.ids[:context], text.learned[:context]) for text in whole]
    if np.array_equal(cut[0].ids, cut[1].ids) or not all(text.learned.any() for text in cut):
        return LeftOut.TOO_LONG
    # A prompt's last token has a target in each answer, so each has it for itself.
    shared = min(common_start(cut[0].ids, cut[1].ids), *(_first_learned(text) - 1 for text in cut))
    chosen, rejected = map(_slots, cut)
    lengths = shared, len(chosen) - shared, len(rejected) - shared
    is_shortened = any(text.learned[context:].any() for text in whole)
    return Encoded(np.concatenate([chosen, rejected[shared:]]), lengths, is_shortened)


def mark(pair: Pair, encoder: TurnEncoder) -> list[Marked]:
    """Gives the prompt with each answer. The tokens that count are those that TRL counts."""
    answers = pair.chosen, pair.rejected
    texts = [encoder.pair(pair.prompt or "", answer, pair.variables) for answer in answers]
    if not isinstance(pair.chosen, str) or isinstance(pair.prompt, list):
        return [_to_the_end(*each) for each in zip(texts, answers, strict=True)]
    # An answer's first token may have swallowed the prompt's last. Then both start before that.
    start = min(map(_first_learned, texts))
    start = common_start(texts[0].ids, texts[1].ids) if pair.prompt is None else start
    return [Marked(text.ids, np.arange(len(text.ids)) >= max(start, 1)) for text in texts]


def _to_the_end(text: Marked, answer: Content) -> Marked:
    """Also counts what a template writes after the last turn's end token, such as a line break."""
    if not text.learned.any() or not (isinstance(answer, str) or answer[-1]["role"] == ASSISTANT):
        return text
    return Marked(text.ids, text.learned | (np.arange(len(text.ids)) > _last_learned(text)))


def _slots(text: Marked) -> np.ndarray:
    targets = np.where(text.learned, text.ids.astype(np.int32), NO_TARGET)
    return np.stack([text.ids[:-1], targets[1:]], axis=1, dtype=np.int32)[: _last_learned(text)]


def _first_learned(text: Marked) -> int:
    return int(text.learned.argmax())


def _last_learned(text: Marked) -> int:
    return int(np.flatnonzero(text.learned)[-1])


def common_start(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if differing.size else length
