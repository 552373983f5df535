"""Packs tokens into rows of one context each, any of which can be read by its number."""

import abc
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadriga.corpus.tokens.bin_packing import Bins, pack
from quadriga.corpus.tokens.corpus import Shard, Span
from quadriga.corpus.tokens.turns import Marked
from quadriga.wire.buckets import CONNECTIONS

Columns = dict[str, np.ndarray]

PACKING_VERSION = 2
"""Goes up when the same records may share rows in another way than before."""

WINDOW_RECORDS = 2**22
"""This many are packed together, which bounds the memory that packing takes while it runs."""

_REMOTE_READS = ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="bucket")


class PackedRows(abc.ABC):
    """A data set of `tokens`, `targets`, `mask` and, if asked for, `segments`.

    Past `max_rows`, it keeps that many, evenly spaced.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        context: int,
        vocabulary_size: int,
        *,
        segments: bool,
        max_rows: int | None = None,
    ) -> None:
        self._spans, self._context, self._vocabulary_size = spans, context, vocabulary_size
        self._segments = segments
        self.is_remote = any(span.is_remote for span in spans)
        self._first_rows = np.cumsum([0, *self._pack()])
        self.available = int(self._first_rows[-1])
        self._size = min(self.available, max_rows or self.available)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Columns:
        return {name: column[0] for name, column in self.__getitems__([index]).items()}

    def __getitems__(self, indices: ArrayLike) -> Columns:
        rows = np.asarray(indices, np.int64)
        if rows.min() < 0 or rows.max() >= self._size:
            raise IndexError(f"There are only {self._size} rows.")
        if self._size < self.available:
            rows = (rows * (self.available / self._size)).astype(np.int64)
        parts = self._first_rows.searchsorted(rows, "right") - 1
        batch = self._read(parts.tolist(), (rows - self._first_rows[parts]).tolist())
        if not self._segments:
            del batch["segments"]
        return batch

    @abc.abstractmethod
    def _pack(self) -> list[int]:
        """Divides the spans into parts, and counts the rows of each."""

    @abc.abstractmethod
    def _read(self, parts: list[int], numbers: list[int]) -> Columns:
        """Reads the rows that have these numbers within these parts."""

    def _each(self, read: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        return list((_REMOTE_READS.map if self.is_remote else map)(read, *arguments))

    def _has_foreign_id(self, ids: NDArray[np.int32]) -> bool:
        return bool(ids.view(np.uint32).max() >= self._vocabulary_size)


class ContiguousRows(PackedRows):
    """Rows that follow one another, so that every token of a span but the first is a target."""

    reads_are_pure = True  # The trainer then reads it with no lock and no seeding.

    def _pack(self) -> list[int]:
        return [max(0, -(-(span.end - span.begin - 1) // self._context)) for span in self._spans]

    def _read(self, parts: list[int], numbers: list[int]) -> Columns:
        ids, edges = np.zeros((2, len(parts), self._context + 1), np.int32)
        lengths = np.empty((len(parts), 1), np.int32)

        def copy(row: int, place: tuple[Shard, int, int]) -> None:
            shard, begin, end = place
            lengths[row] = end - begin
            ids[row, : end - begin] = shard.tokens[begin:end]
            first, last = shard.starts.searchsorted((begin + 1, end)).tolist()
            if first < last:
                edges[row, shard.starts[first:last] - begin] = 1

        # Shuffled rows lie in different shards, so each is copied alone. The rest is vectorised.
        self._each(copy, range(len(parts)), map(self._locate, parts, numbers))
        if self._has_foreign_id(ids):
            for shard, begin, end in map(self._locate, parts, numbers):
                shard.check_ids(begin, end, self._vocabulary_size)
        # The mask goes by position and never by id, since padding may look like any token.
        has_target = np.arange(1, self._context + 1, dtype=np.int32) < lengths
        return {
            "tokens": ids[:, :-1] * has_target,
            "targets": ids[:, 1:],
            "mask": has_target & (edges[:, 1:] == 0),
            "segments": edges[:, :-1].cumsum(axis=1, dtype=np.int32),
        }

    def _locate(self, part: int, number: int) -> tuple[Shard, int, int]:
        """Gives a row's shard and bounds, which include one more token as its last target."""
        span = self._spans[part]
        begin = span.begin + number * self._context
        return span.load(), begin, min(begin + self._context + 1, span.end)


class _Window(NamedTuple):
    """Consecutive records of one span, and the rows that they share."""

    span: Span
    first: int
    rows: Bins


class _Record(NamedTuple):
    ids: NDArray[Any]
    learned: NDArray[np.bool_]
    span: Span
    begin: int


class RecordRows(PackedRows):
    """Rows filled with whole records, so that no answer is parted from its prompt.

    A record's last token is only ever a target, so it takes no place among the inputs.
    """

    reads_are_pure = True  # The trainer takes this from no base class.

    shortened = 0
    """How many records lose the end of their answer."""
    left_out = 0
    """How many have a prompt that fills a row."""

    @property
    def has_shared_rows(self) -> bool:
        """If not, each record has a row of its own, in the order of the files."""
        return sum(len(window.rows.items) for window in self._windows) > self.available

    def first_record(self) -> Marked:
        """Gives the first record that is not left out, as far as it fits a row."""
        span, first, rows = next(window for window in self._windows if len(window.rows.items))
        ids, learned, _, _ = self._record((span, first + int(rows.items.min())))
        return Marked(ids.astype(np.int32), learned)

    def _pack(self) -> list[int]:
        self._windows: list[_Window] = []
        for span in self._spans:
            shard = span.load()
            begin, end = shard.starts.searchsorted([span.begin, span.end]).tolist()
            for first in range(begin, end, WINDOW_RECORDS):
                slots = self._slots(shard, first, min(first + WINDOW_RECORDS, end))
                self._windows.append(_Window(span, first, pack(slots, self._context)))
        return [len(window.rows.edges) - 1 for window in self._windows]

    def _slots(self, shard: Shard, first: int, last: int) -> NDArray[np.int64]:
        """Gives the inputs that each of these records takes, or 0 if it is left out."""
        edges = _edges(shard, first, last)
        inputs = np.diff(edges) - 1
        has_answer = shard.answers[first:last] - edges[:-1] <= self._context
        self.left_out += int((~has_answer).sum())
        self.shortened += int((has_answer & (inputs > self._context)).sum())
        slots: NDArray[np.int64] = inputs.clip(1, self._context) * has_answer
        return slots

    def _read(self, parts: list[int], numbers: list[int]) -> Columns:
        rows, wanted = [], []
        for row, (part, number) in enumerate(zip(parts, numbers, strict=True)):
            span, first, (items, edges) = self._windows[part]
            for item in items[edges[number] : edges[number + 1]].tolist():
                rows.append(row)
                wanted.append((span, first + item))
        records: list[_Record] = self._each(self._record, wanted)
        tokens, targets, opens = np.zeros((3, len(parts), self._context), np.int32)
        mask, filled = np.zeros(tokens.shape, bool), [0] * len(parts)
        for row, (ids, learned, _, _) in zip(rows, records, strict=True):
            begin, pairs = filled[row], len(ids) - 1
            tokens[row, begin : begin + pairs] = ids[:-1]
            targets[row, begin : begin + pairs] = ids[1:]
            mask[row, begin : begin + pairs] = learned[1:]
            opens[row, begin] = begin > 0
            filled[row] += max(pairs, 1)
        if self._has_foreign_id(tokens) or self._has_foreign_id(targets):
            for ids, _, span, begin in records:
                span.load().check_ids(begin, begin + len(ids), self._vocabulary_size)
        # Padding is a segment of its own, since LongRoPE goes by the length of each.
        is_padding = np.arange(self._context) >= np.array(filled)[:, None]
        segments = opens.cumsum(axis=1, dtype=np.int32) + is_padding
        return {"tokens": tokens, "targets": targets, "mask": mask, "segments": segments}

    def _record(self, place: tuple[Span, int]) -> _Record:
        span, index = place
        shard = span.load()
        begin, end = _edges(shard, index, index + 1).tolist()
        # A copy, since a view would hold its shard's files open.
        ids = shard.tokens[begin : min(end, begin + self._context + 1)].copy()
        if len(shard.learned):
            learned = shard.learned[begin : begin + len(ids)].copy()
        else:
            learned = np.arange(begin, begin + len(ids)) >= shard.answers[index : index + 1]
        return _Record(ids, learned, span, begin)


def _edges(shard: Shard, first: int, last: int) -> NDArray[np.int64]:
    """Gives where the records from `first` up to `last` start, and where the final one ends."""
    starts = shard.starts[first : last + 1]
    return starts if last < len(shard.starts) else np.append(starts, len(shard.tokens))
