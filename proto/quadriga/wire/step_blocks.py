"""Consecutive steps of a job's history as one table, in which they are reported and stored.

A small model takes 20,000 steps a second, and Python cannot afford an object for each.
"""

import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, groupby
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from quadriga.v1 import job_pb2
from quadriga.wire.metric_names import MAX_NAMES

MAX_CELLS = 2**16
"""The most steps times names in a message of more than one step."""
MAX_STEP = 2**62


class StepRecord(NamedTuple):
    """One line of a job's history."""

    step: int
    time: float
    values: dict[str, float]


class StepLike(Protocol):
    """A StepRecord or a StepMetrics message."""

    @property
    def step(self) -> int: ...
    @property
    def time(self) -> float: ...
    @property
    def values(self) -> Mapping[str, float]: ...


@dataclass(frozen=True, eq=False, slots=True)
class StepBlock:
    """Has a row for each step and a column for each name. Its arrays are never written to."""

    first_step: int
    times: NDArray[np.float64]
    names: tuple[str, ...]
    values: NDArray[np.float64]
    present: NDArray[np.bool_]
    """Which of `values` were measured. The others mean nothing, and NaN is a value like any."""

    @classmethod
    def of(cls, row: StepLike) -> Self:
        named = dict(row.values)
        values = np.array([list(named.values())], np.float64)
        times = np.array([row.time], np.float64)
        return cls(row.step, times, tuple(named), values, np.ones(values.shape, bool))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def last_step(self) -> int:
        return self.first_step + len(self) - 1

    def after(self, step: int) -> "StepBlock":
        """The later steps. A block without any is false."""
        return self._cut(max(0, step + 1 - self.first_step), len(self))

    def up_to(self, step: int) -> "StepBlock":
        return self._cut(0, max(0, step + 1 - self.first_step))

    def with_first(self, values: Mapping[str, float]) -> "StepBlock":
        """Adds these values to the first step."""
        first = self.record(self.first_step)
        changed = StepBlock.of(first._replace(values={**first.values, **values}))
        return _joined([changed, self.after(first.step)]) if values else self

    def only(self, names: Iterable[str]) -> "StepBlock":
        wanted = set(names)
        kept = [name in wanted for name in self.names]
        columns = self.values.compress(kept, axis=1), self.present.compress(kept, axis=1)
        return StepBlock(self.first_step, self.times, tuple(compress(self.names, kept)), *columns)

    def column(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps that have this metric, and its values at them."""
        if name not in self.names:
            return np.empty(0, np.int64), np.empty(0)
        index = self.names.index(name)
        (rows,) = self.present[:, index].nonzero()
        return rows + self.first_step, self.values[rows, index]

    def count(self, name: str) -> int:
        """How many steps have this metric, and other than 0."""
        return int(np.count_nonzero(self.column(name)[1]))

    def latest(self) -> dict[str, float]:
        """Each metric's last value in the block."""
        rows = len(self) - 1 - self.present[::-1].argmax(axis=0)
        values = self.values[rows, np.arange(len(self.names))].tolist()
        return dict(compress(zip(self.names, values, strict=True), self.present.sum(axis=0)))

    def record(self, step: int) -> StepRecord:
        row = range(self.first_step, self.last_step + 1).index(step)
        named = zip(self.names, self.values[row].tolist(), strict=True)
        values = dict(compress(named, self.present[row].tolist()))
        return StepRecord(step, float(self.times[row]), values)

    def records(self) -> Iterator[StepRecord]:
        """Makes objects for every step, so it is for those who ask for them."""
        rows = zip(self.times.tolist(), self.values.tolist(), self.present.tolist(), strict=True)
        for step, (time, values, present) in enumerate(rows, self.first_step):
            named = zip(self.names, values, strict=True)
            yield StepRecord(step, time, dict(compress(named, present)))

    def to_message(self) -> job_pb2.StepBlock:
        """Leaves out the names that no step has. See `merged` for the limits on a message."""
        used = self.present.sum(axis=0) > 0
        present, values = self.present[:, used], self.values[self.present]
        message = job_pb2.StepBlock(
            first_step=self.first_step,
            times=self.times.astype("<f8").tobytes(),
            names=compress(self.names, used.tolist()),
            present=b"" if present.all() else np.packbits(present, bitorder="little").tobytes(),
        )
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = values.astype("<f4")
        if np.array_equal(narrow, values, equal_nan=True):
            message.floats = narrow.tobytes()
        else:
            message.doubles = values.astype("<f8").tobytes()
        return message

    @classmethod
    def from_message(cls, message: job_pb2.StepBlock) -> Self:
        """Raises ValueError if the parts do not fit together, before it allocates for them."""
        times, names, bits = message.times, tuple(message.names), message.present
        steps, cells = len(times) // 8, len(times) // 8 * len(names)
        if not steps or len(times) % 8:
            raise ValueError(f"its times take {len(times):,} bytes")
        if not 0 < message.first_step <= MAX_STEP:
            raise ValueError(f"its first step is {message.first_step}")
        if steps > _most_steps(len(names)):
            raise ValueError(f"it has {steps:,} steps of {len(names):,} metrics")
        if len(set(names)) < len(names):
            raise ValueError("it has a name twice")
        if bits and len(bits) != -(-cells // 8):
            raise ValueError(f"it marks {cells:,} values with {len(bits):,} bytes")
        present = np.ones(cells, bool)
        if bits:
            present = np.unpackbits(np.frombuffer(bits, "u1"), None, cells, "little").view(bool)
        packed = message.doubles or message.floats
        dtype, count = np.dtype("<f8" if message.doubles else "<f4"), np.count_nonzero(present)
        if len(packed) != count * dtype.itemsize:
            raise ValueError(f"its {count:,} values take {len(packed):,} bytes")
        values, shape = np.zeros(cells), (steps, len(names))
        with np.errstate(invalid="ignore"):  # A signalling NaN becomes a quiet one.
            values[present] = np.frombuffer(packed, dtype)
        columns = values.reshape(shape), present.reshape(shape)
        return cls(message.first_step, np.frombuffer(times, "<f8"), names, *columns)

    def _cut(self, start: int, stop: int) -> "StepBlock":
        if start == 0 and stop >= len(self):
            return self
        columns = self.values[start:stop], self.present[start:stop]
        return StepBlock(self.first_step + start, self.times[start:stop], self.names, *columns)


def from_rows(rows: Iterable[StepLike]) -> list[StepBlock]:
    blocks = []
    # Consecutive rows with the same names fill one table, at a fraction of the cost of one each.
    for (_, names), run in groupby(
        enumerate(rows), lambda r: (r[1].step - r[0], tuple(r[1].values))
    ):
        times, cells = array("d"), array("d")
        for _, row in run:
            times.append(row.time)
            cells.extend(map(row.values.__getitem__, names))
        values = np.array(cells).reshape(len(times), len(names))
        first_step, present = row.step + 1 - len(times), np.ones(values.shape, bool)
        blocks.append(StepBlock(first_step, np.array(times), names, values, present))
    return merged(blocks)


def joined_messages(messages: Iterable[job_pb2.StepBlock]) -> Iterator[job_pb2.StepBlock]:
    """Joins the full tables that continue each other, and passes on the others, sound or not.

    A slow job sends a message for each step, and reading one costs as much as joining ten.
    """
    run: list[job_pb2.StepBlock] = []
    run_layout: tuple[list[str], int] | None = None
    next_step = 0
    for message in messages:
        layout, steps = _full_layout(message), len(message.times) // 8
        if run and not (
            layout
            and (layout, message.first_step) == (run_layout, next_step)
            and next_step + steps - run[0].first_step <= _most_steps(len(layout[0]))
        ):
            yield _concatenated(run)
            run = []
        run.append(message)
        run_layout, next_step = layout, message.first_step + steps
    if run:
        yield _concatenated(run)


def records_in(message: job_pb2.StepBlock, wanted: Sequence[int]) -> Iterator[StepRecord]:
    """Picks the ascending steps `wanted` out of a sound message, and leaves the rest unread."""
    first, times, names = message.first_step, message.times, message.names[:]
    bits, width = int.from_bytes(message.present, "little"), len(names)
    packed, code = (message.floats, "f") if message.HasField("floats") else (message.doubles, "d")
    last = first + len(times) // 8 - 1
    for step in wanted[bisect_left(wanted, first) : bisect_right(wanted, last)]:
        measured, start = names, (step - first) * width
        if bits:
            marks = f"{(bits >> start) & ((1 << width) - 1):b}"[::-1]
            measured = list(compress(names, map("1".__eq__, marks)))
            start = (bits & ((1 << start) - 1)).bit_count()
        values = struct.unpack_from(
            f"<{len(measured)}{code}", packed, start * struct.calcsize(code)
        )
        (time,) = struct.unpack_from("<d", times, 8 * (step - first))
        yield StepRecord(step, time, dict(zip(measured, values, strict=True)))


def records_of(blocks: Iterable[StepBlock]) -> list[StepRecord]:
    return [record for block in blocks for record in block.records()]


def merged(blocks: Iterable[StepBlock]) -> list[StepBlock]:
    """Joins the blocks that follow each other, and cuts them so that each fits in a message."""
    runs: list[list[StepBlock]] = []
    names: set[str] = set()
    for block in chain.from_iterable(map(_pieces, blocks)):
        if runs and block.first_step == runs[-1][-1].last_step + 1:
            joint = names if block.names == runs[-1][-1].names else names.union(block.names)
            steps = block.last_step + 1 - runs[-1][0].first_step
            if len(joint) <= MAX_NAMES and steps <= _most_steps(len(joint)):
                runs[-1].append(block)
                names = joint
                continue
        runs.append([block])
        names = set(block.names)
    return list(map(_joined, runs))


def overlaid(blocks: Iterable[StepBlock]) -> list[StepBlock]:
    """Puts the blocks in order. Of a step that several have, the last one's counts."""
    kept: list[StepBlock] = []
    for new in filter(None, blocks):
        start = bisect_left(kept, new.first_step, key=lambda block: block.last_step)
        before = [block.up_to(new.first_step - 1) for block in kept[start : start + 1]]
        after = [block.after(new.last_step) for block in kept[start:]]
        kept[start:] = filter(None, [*before, new, *after])
    return kept


def _most_steps(names: int) -> int:
    return max(1, MAX_CELLS // max(1, names))


def _full_layout(message: job_pb2.StepBlock) -> tuple[list[str], int] | None:
    """The names and the bytes of a value, if the message is sound and has every value."""
    names, (steps, excess) = message.names[:], divmod(len(message.times), 8)
    packed, size = (message.doubles, 8) if message.doubles else (message.floats, 4)
    is_full = steps and not (excess or message.present) and len(packed) == steps * len(names) * size
    return (names, size) if is_full and 0 < message.first_step <= MAX_STEP else None


def _concatenated(run: Sequence[job_pb2.StepBlock]) -> job_pb2.StepBlock:
    first = run[0]
    if len(run) == 1:
        return first
    times = b"".join(message.times for message in run)
    joined = job_pb2.StepBlock(first_step=first.first_step, times=times, names=first.names)
    if first.doubles:
        joined.doubles = b"".join(message.doubles for message in run)
    else:
        joined.floats = b"".join(message.floats for message in run)
    return joined


def _pieces(block: StepBlock) -> Iterator[StepBlock]:
    most = _most_steps(len(block.names))
    return (block._cut(start, start + most) for start in range(0, len(block), most))


def _joined(run: Sequence[StepBlock]) -> StepBlock:
    first = run[0]
    if len(run) == 1:
        return first
    times = np.concatenate([block.times for block in run])
    layouts = dict.fromkeys(block.names for block in run)
    index = {name: i for i, name in enumerate(dict.fromkeys(chain.from_iterable(layouts)))}
    columns = {names: np.array([index[name] for name in names], np.intp) for names in layouts}
    values, present = np.zeros((len(times), len(index))), np.zeros((len(times), len(index)), bool)
    for block in run:
        start = block.first_step - first.first_step
        place = slice(start, start + len(block)), columns[block.names]
        values[place], present[place] = block.values, block.present
    return StepBlock(first.first_step, times, tuple(index), values, present)
