"""Reads each step's microbatches for this host's devices.

The loader picks the examples, a `Source` reads them, and `lay_out` stacks them for the devices.
`DataLoader.ahead` runs all that in the background, before the step needs it.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from quadriga.train.core.arithmetic import Arithmetic, in_job
from quadriga.train.core.errors import TaskError
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.data.fields import LENGTHS_ADVICE, HostBatch
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.padding import Padding, example_name
from quadriga.train.data.position import START, Position
from quadriga.train.data.prefetch import prefetch, prefetch_user_code
from quadriga.train.data.shuffle import Indices
from quadriga.train.data.sources.base import ReadRequest, Source

Item = TypeVar("Item")

ModelAt = Callable[[jax.Array], Any]
"""Gives a data function the current model, with random streams from the key."""

_DEFAULT_ARITHMETIC = Arithmetic()
_PLACE_OF_THE_MODEL = 2**31 - 1
"""A rollout's model takes its random streams from this place, which no example has."""


@dataclass(frozen=True)
class DataLoader:
    """Reads microbatches by their index in a step, or in the evaluation set."""

    source: Source
    seed: int
    microbatching: Microbatching
    train: bool
    origin: Position = START
    """Where training goes on from. It reads only later steps."""
    padding: Padding | None = None
    arithmetic: Arithmetic = _DEFAULT_ARITHMETIC
    """The job's, for data that is made with the model."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin", self.origin.with_shares(self.source.shares))

    @property
    def needs_model(self) -> bool:
        return "model" in self.source.wants

    def read_seconds(self) -> float:
        """About the most that a step's examples take to come from its streams, if it has any."""
        by_stream = (stream.seconds_per_example for stream in self.source.streams.values())
        return max(by_stream, default=0.0) * self.microbatching.batch_size

    def indices(self, step: int, index: int) -> Indices:
        """The examples of one microbatch."""
        size, start = self.microbatching.microbatch_size, self._start(step, index)
        if self.train:
            return self.source.training_indices(self.seed, start, size, self.origin.mixing)
        return np.arange(start, min(start + size, self.source.size or 0))

    def at_length(self, length: int | None) -> "DataLoader":
        """A loader that pads every microbatch to this one of its lengths."""
        if not self.padding or not length:
            return self
        return replace(self, padding=self.padding.only(length))

    def microbatches(
        self, step: int, indices: Sequence[int], model_at: ModelAt | None
    ) -> list[HostBatch]:
        """Reads those that one host needs. A rollout makes them together."""
        if not self.source.is_rollout or not indices:
            return [self.microbatch(step, index, model_at) for index in indices]
        assert model_at
        made = self._rolled_out(step, indices, model_at)
        return [self._padded(b, step, index) for b, index in zip(made, indices, strict=True)]

    def microbatch(self, step: int, index: int, model_at: ModelAt | None) -> HostBatch:
        """Of a rollout, this and `unpadded` give blank examples, which are enough for a plan."""
        return self._padded(self.unpadded(step, index, model_at), step, index)

    def _padded(self, batch: HostBatch, step: int, index: int) -> HostBatch:
        if not self.padding:
            return batch

        def describe(row: int) -> str:
            return example_name(*self.source.locate(int(self.indices(step, index)[row])))

        return self.padding.pad(batch, describe)

    def unpadded(self, step: int, index: int, model_at: ModelAt | None) -> HostBatch:
        stream = KeyStream.TRAIN_DATA if self.train else KeyStream.EVAL_DATA
        arguments: dict[str, Any] = {"step": step}
        if self.source.wants & {"rng", "model"}:
            # Evaluation's key leaves out the step, so that it sees the same data every time.
            arguments["rng"] = _data_key(self.seed, stream, step if self.train else 0, index)
        if self.needs_model and not self.source.is_rollout:
            assert model_at
            arguments["model"] = model_at(arguments["rng"])
        indices, start = self.indices(step, index), self._start(step, index)
        request = ReadRequest(indices, self.seed, stream, start, arguments, self.origin.mixing)
        with in_job(self.arithmetic):
            return self.source.read(request)

    def _rolled_out(self, step: int, indices: Sequence[int], model_at: ModelAt) -> list[HostBatch]:
        """Each example's key goes by its place in the step, or in the evaluation set."""
        stream = KeyStream.TRAIN_ROLLOUT if self.train else KeyStream.EVAL_ROLLOUT
        size, keyed_step = self.microbatching.microbatch_size, step if self.train else 0
        examples = [self.indices(step, index) for index in indices]
        places = np.concatenate(
            [i * size + np.arange(len(own)) for i, own in zip(indices, examples, strict=True)]
        )
        arguments = {
            "model": model_at(_data_key(self.seed, stream, keyed_step, _PLACE_OF_THE_MODEL)),
            "rngs": _example_keys(self.seed, stream, keyed_step, places),
            "step": step,
            "starts": self._start(step, 0) + places,
        }
        start = self._start(step, indices[0])
        request = ReadRequest(np.concatenate(examples), self.seed, stream, start, arguments)
        with in_job(self.arithmetic):
            made = self.source.read(request)
        ends = itertools.accumulate(map(len, examples), initial=0)
        return [{n: x[a:b] for n, x in made.items()} for a, b in itertools.pairwise(ends)]

    def ahead(
        self, read: Callable[[Item], HostBatch], items: Iterable[Item], most_at_once: int
    ) -> Generator[Future[HostBatch]]:
        """Prefetches `read` of each item. `read` may be pickled, so must not hold the trainer."""
        workers = 0 if self.needs_model else most_at_once
        for stream in self.source.streams.values() if workers else ():
            reads: Generator[Future[HostBatch]] = stream.ahead(read, items)
            return reads
        if workers and self.source.runs_user_code:
            return prefetch_user_code(read, items, workers, self.source.process_failures)
        return prefetch(read, items, workers)

    def step_rows(
        self, devices: range, like: HostBatch, step: int, model_at: ModelAt | None = None
    ) -> HostBatch:
        """Reads these devices' share of a step. Each microbatch must be shaped as `like` is.

        Ragged fields get the length that fits this share. Other hosts may need a longer one.
        """
        sizes = self.microbatching
        own = [index for index in sizes.on_devices(devices) if index < sizes.microbatches]
        rows = self.microbatches(step, own, model_at)
        if padding := self.padding:
            length = max(map(padding.length_of, rows), default=padding.lengths[0])
            like, *rows = (padding.resized(batch, length) for batch in (like, *rows))
        return lay_out(rows, like, len(devices), sizes.per_device, f"step {step}")

    def whole_steps(self, steps: range, rows: int, like: HostBatch) -> HostBatch:
        """Reads [device, step, accumulation step, example, ...], padded to `rows` steps."""
        sizes, start = self.microbatching, self._start(steps.start, 0)
        count = len(steps) * sizes.batch_size
        stream, mixing = KeyStream.TRAIN_DATA, self.origin.mixing
        indices = self.source.training_indices(self.seed, start, count, mixing)
        batch = self.source.read(ReadRequest(indices, self.seed, stream, start, mixing=mixing))

        def padded(name: str, first: np.ndarray) -> np.ndarray:
            shape = first.shape
            column = _fitting(batch, name, first, f"step {steps.start}", count)
            table = column.astype(first.dtype, copy=False).reshape(len(steps), -1, *shape)
            if len(steps) < rows or sizes.has_padding:
                filled = table
                table = np.zeros((rows, sizes.devices * sizes.per_device, *shape), first.dtype)
                table[: len(steps), : sizes.microbatches] = filled
            return table.reshape(rows, sizes.devices, sizes.per_device, *shape).swapaxes(0, 1)

        return {name: padded(name, first) for name, first in like.items()}

    def _start(self, step: int, index: int) -> int:
        """How many examples come before this microbatch."""
        sizes = self.microbatching
        earlier_steps = self.origin.examples_by(step - 1, sizes.batch_size) if self.train else 0
        return earlier_steps + index * sizes.microbatch_size


def lay_out(
    microbatches: Sequence[HostBatch], like: HostBatch, devices: int, per_device: int, what: str
) -> HostBatch:
    """Stacks microbatches as [device, accumulation step, example, ...], padded with zeros."""
    laid_out = {}
    for name, first in like.items():
        stacked = np.zeros((devices * per_device, *first.shape), first.dtype)
        for index, microbatch in enumerate(microbatches):
            stacked[index] = _fitting(microbatch, name, first, what, len(first))
        laid_out[name] = stacked.reshape(devices, per_device, *first.shape)
    return laid_out


@functools.partial(jax.jit, static_argnums=(0, 1))
def _data_key(seed: int, stream: KeyStream, step: int, index: int) -> jax.Array:
    return microbatch_key(stream_key(seed, stream), step, index)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _example_keys(seed: int, stream: KeyStream, step: int, places: Indices) -> Any:
    return jax.vmap(functools.partial(_data_key, seed, stream, step))(places)


def _fitting(batch: HostBatch, name: str, first: np.ndarray, what: str, rows: int) -> np.ndarray:
    """The field, if it has that many examples of the shape and type that `first` has."""
    found = batch.get(name)
    if found is None or found.shape != (rows, *first.shape[1:]) or not _fits(found, first):
        shown = found[: len(first)] if found is not None and len(found) == rows else found
        raise TaskError(
            f"The field {name!r} of {what} is {_describe(shown)}, but was "
            f"{_describe(first)} at first. The step is compiled for one shape and type. "
            f"{LENGTHS_ADVICE if _is_other_length(shown, first) else ''}".rstrip()
        )
    return found


def _fits(found: np.ndarray, first: np.ndarray) -> bool:
    if np.can_cast(found.dtype, first.dtype):
        return True
    # Whole numbers may turn up in a field of floats. No value may change on the way.
    with np.errstate(over="ignore"):
        return (
            first.dtype.kind == "f"
            and found.dtype.kind in "iuf"
            and np.array_equal(found.astype(first.dtype), found, equal_nan=True)
        )


def _is_other_length(found: np.ndarray | None, first: np.ndarray) -> bool:
    return found is not None and found.ndim == first.ndim > 1 and found.shape[1] != first.shape[1]


def _describe(array: np.ndarray | None) -> str:
    return "missing" if array is None else f"{array.dtype}{list(array.shape)}"
