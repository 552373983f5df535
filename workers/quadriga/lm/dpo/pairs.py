"""Holds encoded pairs in a temporary file, and packs each microbatch of them end to end."""

import array
import hashlib
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quadriga.corpus.readers.records import blame
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.lm.dpo.encoding import NO_TARGET, LeftOut, common_start, encode
from quadriga.lm.dpo.records import Pair
from quadriga.lm.model.config import TransformerConfig
from quadriga.wire.errors import InputError

REFERENCE = "reference"
"""The field for the log-probabilities of the two answers under the job's first weights."""

_ROWS_PER_TEXT = 2
"""No text is longer than this many rows. Attention pads each text to that, or to the longest."""
_SLOTS_WORTH_MORE_LENGTHS = 2**20

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Pairs:
    reads_are_pure = True

    slots: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    """[pair, 3]: the slots of the shared prompt, and of each answer."""
    common: int
    """How many slots all pairs begin with, as for a system turn. A microbatch holds them once."""
    prompt_hashes: np.ndarray
    digest: str
    """Of `slots`, and of how they divide into pairs."""
    first: Pair
    has_chats: bool

    def __len__(self) -> int:
        return len(self.starts)

    def __getitems__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """The rows share all slots evenly, so the length that they need is about the mean pair's.

        Slots run down the columns, so that padding the rows adds slots only at the end.
        """
        rows, lengths = len(indices), self.lengths[indices]
        starts, skipped = self.starts[indices], self.common * (np.arange(rows) > 0)
        spans = map(slice, starts + skipped, starts + lengths.sum(axis=1))
        joined = np.concatenate([self.slots[span] for span in spans])
        length = max(len(joined) / rows, _longest_text(lengths) / min(rows, _ROWS_PER_TEXT))
        slots = np.zeros((math.ceil(length) * rows, 2), np.int32)
        slots[: len(joined)], slots[len(joined) :, 1] = joined, NO_TARGET
        return {
            "slots": slots.reshape(-1, rows, 2).swapaxes(0, 1),
            "lengths": lengths,
            "common": np.full(rows, self.common, np.int32),
            REFERENCE: np.zeros((rows, 2), np.float32),
        }

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.digest.encode() + self.starts.tobytes()).hexdigest()[:32]

    @property
    def longest_text(self) -> int:
        return _longest_text(self.lengths)

    @property
    def usual_sizes(self) -> np.ndarray:
        """The row length that a microbatch of four copies of each pair would need."""
        texts = self.lengths[:, 0] + self.lengths[:, 1:].max(axis=1)
        sizes = self.lengths.sum(axis=1) - 0.75 * self.common
        return np.asarray(np.maximum(sizes, texts / _ROWS_PER_TEXT))

    def only(self, which: np.ndarray) -> Self:
        columns = {n: getattr(self, n)[which] for n in ("starts", "lengths", "prompt_hashes")}
        return replace(self, **columns)

    def hold_out(self, most: int) -> tuple[Self, Self]:
        """Gives the rest and the held-out pairs. Those with the same prompt stay together."""
        is_held = self.prompt_hashes < np.partition(self.prompt_hashes, most)[most]
        return self.only(~is_held), self.only(is_held)


def text_length(rows: int, length: int, longest_text: int) -> int:
    """The most slots that a text has in a microbatch of this shape."""
    return min(longest_text, min(rows, _ROWS_PER_TEXT) * length)


def row_lengths(sizes: np.ndarray, longest: int) -> list[int]:
    """Chooses the lengths to compile for pairs of these sizes. The last fits the `longest`.

    One serves nearly all microbatches of four pairs. Tighter ones pay only for much data.
    """
    deviations = (0.2, 0.6, 1.25) if sizes.sum() > _SLOTS_WORTH_MORE_LENGTHS else (1.25,)
    wanted = [sizes.mean() + times * sizes.std() for times in deviations]
    while wanted[-1] < longest:
        wanted.append(2 * wanted[-1])
    lengths = [_rounded_up(longest)]
    for length in map(_rounded_up, reversed(wanted)):
        if 1.06 * length < lengths[0]:
            lengths.insert(0, length)
    return lengths


def encode_pairs(
    name: str, pairs: Iterable[tuple[str, Pair]], encoder: TurnEncoder, config: TransformerConfig
) -> Pairs:
    """Warns of what it shortens or leaves out. Only 28 bytes of each pair stay in memory."""
    lengths, hashes, digest = array.array("i"), bytearray(), hashlib.sha256()
    left_out, shortened, first, has_chats = Counter[LeftOut](), 0, None, False
    common = np.zeros(0, np.int32)
    with tempfile.TemporaryFile() as file:
        for place, pair in pairs:
            with blame(place):
                encoded = encode(pair, encoder, config.context)
                if isinstance(encoded, LeftOut):
                    left_out[encoded] += 1
                    continue
                _check_ids(encoded.slots, config.vocabulary_size)
            file.write(encoded.slots.data)
            digest.update(encoded.slots.data)
            lengths.extend(encoded.lengths)
            prompt = encoded.slots[: encoded.lengths[0] + 1, 0]
            hashes += hashlib.sha256(prompt.tobytes()).digest()[:8]
            common = common[: common_start(common, prompt[:-1])] if first else prompt[:-1]
            shortened, first = shortened + encoded.is_shortened, first or pair
            has_chats = has_chats or any(isinstance(part, list) for part in pair[:3])
        counts = ", ".join(f"{count:,} {why.value}" for why, count in left_out.items())
        if first is None:
            raise InputError(f"{name} has no pair to learn from{counts and f', only {counts}'}.")
        file.flush()
        slots = np.memmap(file, np.int32, "r").reshape(-1, 2)
    if counts:
        _log.warning(f"{name}: left out {left_out.total():,} pairs: {counts}.")
    if shortened:
        _log.warning(
            f"{name}: in a context of {config.context}, {shortened:,} pairs lose the end of an "
            "answer."
        )
    digest.update(lengths)
    parts = np.array(lengths, np.int32).reshape(-1, 3)
    sizes = parts.sum(axis=1, dtype=np.int64)
    starts, keys = sizes.cumsum() - sizes, np.frombuffer(hashes, "<u8")
    return Pairs(slots, starts, parts, len(common), keys, digest.hexdigest(), first, has_chats)


def _check_ids(slots: np.ndarray, vocabulary_size: int) -> None:
    if (highest := int(slots.max())) >= vocabulary_size:
        raise InputError(
            f"it has the token {highest}, and the model only {vocabulary_size:,} tokens. Use the "
            "model's own tokenizer."
        )


def _longest_text(lengths: np.ndarray) -> int:
    return int((lengths[:, 0] + lengths[:, 1:].max(axis=1)).max())


def _rounded_up(length: float) -> int:
    return 8 * math.ceil(length / 8)
