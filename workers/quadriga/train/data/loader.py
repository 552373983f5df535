"""Reads this host's rows of each step, ahead of time and in parallel."""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from quadriga.train.core.errors import TaskError
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.prefetch import read_ahead, read_users_code_ahead
from quadriga.train.data.seeding import Positions
from quadriga.train.data.shuffle import Indices
from quadriga.train.data.sources import HostBatch, Source

Item = TypeVar("Item")

ModelAt = Callable[[jax.Array], Any]
"""Gives a data function the current model, with random streams from the key."""


@dataclass(frozen=True)
class DataLoader:
    """Reads microbatches by their index in a step, or in the evaluation set."""

    source: Source
    seed: int
    microbatching: Microbatching
    train: bool

    @property
    def needs_model(self) -> bool:
        return "model" in self.source.wants

    def indices(self, step: int, index: int) -> Indices:
        """The examples of one microbatch."""
        size, start = self.microbatching.microbatch_size, self._positions(step, index).first
        if self.train:
            return self.source.training_indices(self.seed, start, size)
        return np.arange(start, min(start + size, self.source.size or 0))

    def microbatch(self, step: int, index: int, model_at: ModelAt | None) -> HostBatch:
        positions = self._positions(step, index)
        context: dict[str, Any] = {"step": step}
        if self.source.wants & {"rng", "model"}:
            # Evaluation sees the same data every time.
            counted = step if self.train else 0
            context["rng"] = _data_key(self.seed, positions.stream, counted, index)
        if self.needs_model:
            assert model_at
            context["model"] = model_at(context["rng"])
        return self.source.read(self.indices(step, index), positions, context)

    def ahead(
        self, read: Callable[[Item], HostBatch], items: Iterable[Item], most_at_once: int
    ) -> Generator[Future[HostBatch]]:
        """`read` of each item, in order. It may be pickled, so it must not hold the trainer."""
        if self.needs_model or not most_at_once:
            return read_ahead(read, items, 0)
        if self.source.runs_users_code:
            return read_users_code_ahead(read, items, most_at_once, self.source.reader_failures)
        return read_ahead(read, items, most_at_once)

    def step_rows(
        self, devices: range, like: HostBatch, step: int, model_at: ModelAt | None = None
    ) -> HostBatch:
        """What these devices take of a step, laid out as the microbatch `like` is."""
        microbatching = self.microbatching
        own = [
            index
            for index in microbatching.on_devices(devices)
            if index < microbatching.microbatches
        ]
        rows = [self.microbatch(step, index, model_at) for index in own]
        return lay_out(rows, like, len(devices), microbatching.per_device, f"step {step}")

    def whole_steps(self, steps: range, rows: int) -> HostBatch:
        """As [device, step, round, example, ...], with `rows` steps and zeros where none is."""
        microbatching = self.microbatching
        start, count = (
            (steps.start - 1) * microbatching.batch_size,
            len(steps) * microbatching.batch_size,
        )
        indices = self.source.training_indices(self.seed, start, count)
        batch = self.source.read(indices, self._positions(steps.start, 0), {})

        def laid_out(column: np.ndarray) -> np.ndarray:
            microbatch = (microbatching.microbatch_size, *column.shape[1:])
            table = np.zeros(
                (rows, microbatching.devices * microbatching.per_device, *microbatch), column.dtype
            )
            table[: len(steps), : microbatching.microbatches] = column.reshape(
                len(steps), -1, *microbatch
            )
            return table.reshape(
                rows, microbatching.devices, microbatching.per_device, *microbatch
            ).swapaxes(0, 1)

        return {name: laid_out(column) for name, column in batch.items()}

    def _positions(self, step: int, index: int) -> Positions:
        before = (step - 1) * self.microbatching.batch_size if self.train else 0
        stream = KeyStream.TRAIN_DATA if self.train else KeyStream.EVAL_DATA
        return Positions(self.seed, stream, before + index * self.microbatching.microbatch_size)


def lay_out(
    microbatches: Sequence[HostBatch], like: HostBatch, devices: int, per_device: int, what: str
) -> HostBatch:
    """Stacks microbatches as [device, round, example, ...], with zeros in the spare slots."""
    laid_out = {}
    for name, first in like.items():
        microbatching = np.zeros((devices * per_device, *first.shape), first.dtype)
        for slot, microbatch in enumerate(microbatches):
            found = microbatch.get(name)
            if not _fits(found, first):
                raise TaskError(
                    f"The field {name!r} of {what} is {_describe(found)}, but was "
                    f"{_describe(first)} at first. The step is compiled for one shape and type: "
                    "pad to a fixed length and add a mask."
                )
            microbatching[slot] = found
        laid_out[name] = microbatching.reshape(devices, per_device, *first.shape)
    return laid_out


@functools.partial(jax.jit, static_argnums=(0, 1))
def _data_key(seed: int, stream: KeyStream, step: int, index: int) -> jax.Array:
    return microbatch_key(stream_key(seed, stream), step, index)


def _fits(found: np.ndarray | None, first: np.ndarray) -> bool:
    if found is None or found.shape != first.shape:
        return False
    if np.can_cast(found.dtype, first.dtype):
        return True
    # Whole numbers may turn up in a field of floats. No value may change on the way.
    with np.errstate(over="ignore"):
        return (
            first.dtype.kind == "f"
            and found.dtype.kind in "iuf"
            and np.array_equal(found.astype(first.dtype), found, equal_nan=True)
        )


def _describe(array: np.ndarray | None) -> str:
    return "missing" if array is None else f"{array.dtype}{list(array.shape)}"
