"""The interface between a kind of data and the rest of the trainer."""

import abc
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from quadriga.train.core.media import Image, Text
from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.position import PLAIN, Mixing, Shares
from quadriga.train.data.ragged import Ragged
from quadriga.train.data.shuffle import Indices, shuffled_indices
from quadriga.train.data.structure import Structure


class ReadRequest(NamedTuple):
    """The examples to read, and their place in the run, which alone decides their random draws."""

    indices: Indices
    seed: int
    random_stream: int
    start: int
    """How many examples come before these, in training or in the evaluation set."""
    arguments: Mapping[str, Any] = {}
    """The values of `step`, `rng` and `model`, as far as the source wants them.

    A rollout has `rngs` for `rng`, and `starts`, which is a `start` for each example.
    """
    mixing: Mixing = Mixing()


class Source(abc.ABC):
    """Reads one kind of data. Callers go by these attributes, and never by the subclass."""

    precedence: ClassVar[int]
    """Of the kinds that match some data, the one with the highest precedence opens it."""
    size: int | None = None
    """The number of examples, or None if they never run out."""
    arrays: HostBatch | None = None
    """The whole data by field, if it lies in memory or in memory maps."""
    ragged_columns: Mapping[str, Ragged] | None = None
    """The fields whose examples differ in length, if the whole data lies in memory."""
    wants: frozenset[str] = frozenset()
    """The names that `read` needs among its request's arguments."""
    is_rollout = False
    """Whether it borrows the model, and makes all of a host's microbatches in one read."""
    runs_user_code = False
    """If it does not, any number of threads may read at once."""
    is_pure = False
    """Whether its data set promises rows that depend on their indices alone."""
    precomputed_field: str | None = None
    """The field that the job's first weights fill in. Such data may pack a microbatch's examples
    across its rows, as that of `dpo` does, so only a read of one example gives that example."""
    shares: Shares = MappingProxyType({})
    """Only a mixture has any."""
    members: Mapping[str, "Source"] = MappingProxyType({})
    """The sources that have those shares."""
    samples: Mapping[str, HostBatch] = MappingProxyType({})
    """A few examples of each member, from the first read on."""
    label = ""
    """What messages call it, such as "train_data"."""

    def __init__(self, data: Any, fields: Fields) -> None:
        self._data, self._fields = data, fields
        self.process_failures = Counter[object]()
        """Failures of loader processes by start method, kept from one evaluation to the next."""

    @staticmethod
    @abc.abstractmethod
    def matches(data: Any) -> bool:
        """Whether this class can read `data`."""

    @abc.abstractmethod
    def read(self, request: ReadRequest) -> HostBatch:
        """Returns one row per index in each field. The same request gives the same batch.

        The columns must pass through `self._fields.numeric`, which records their names.
        """

    @staticmethod
    def defined_at(data: Any) -> str | None:
        """The line that errors name, if the data has one of its own. Else they name the Task's."""
        return None

    @property
    def fields(self) -> Structure:
        """Every numeric field seen so far, whether the loss takes it or not, and their nesting."""
        return self._fields.structure

    @property
    def streams(self) -> dict[str, Any]:
        """Each `StreamSource` that it reads, by its name in the mixture, or else by PLAIN."""
        return {name: s for name, member in self.members.items() for s in member.streams.values()}

    @property
    def is_in_memory(self) -> bool:
        return self.arrays is not None

    def take_shown(self) -> dict[str, Image | Text]:
        """The first image or text of each name that reads have shown since the last call."""
        return {}

    def locate(self, index: int) -> tuple[str | None, int]:
        """The source in a mixture that a training example is from, and its row there."""
        return None, index

    def training_indices(self, seed: int, start: int, count: int, mixing: Mixing) -> Indices:
        """The examples at `count` positions from `start` of the training order."""
        if mixing.since:
            seed, start = mixing.seed(PLAIN, seed), mixing.consumed_by(start)[mixing.key(PLAIN)]
        if self.size is None:
            return np.arange(start, start + count)
        return shuffled_indices(self.size, seed, start, count)
