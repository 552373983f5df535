"""Reads `Precomputed` data: another source's examples, with one field taken from a table."""

from typing import Any, NamedTuple

import numpy as np

from quadriga.train.core.keys import KeyStream
from quadriga.train.core.precomputed import Precomputed
from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.shuffle import Indices
from quadriga.train.data.sources.base import ReadRequest, Source
from quadriga.train.data.structure import Structure


class Table(NamedTuple):
    """A row for each example."""

    values: np.ndarray
    is_known: np.ndarray

    def add(self, indices: Indices, values: np.ndarray) -> None:
        """An example keeps its first value, since other neighbours may round it differently."""
        _, firsts = np.unique(indices, return_index=True)
        new = firsts[~self.is_known[indices[firsts]]]
        self.values[indices[new]], self.is_known[indices[new]] = values[new], True


class PrecomputedSource(Source):
    """Its `Precomputed` holds an opened source."""

    precedence = 110
    precomputed_field: str

    def __init__(self, data: Precomputed, fields: Fields) -> None:
        super().__init__(data, fields)
        self._source: Source = data.data
        self.precomputed_field, self.fingerprint = data.field, data.fingerprint
        self.size, self.runs_user_code = self._source.size, self._source.runs_user_code
        self.ragged_columns = self._source.ragged_columns
        self.table: Table | None = None
        """Until it is set, reads give the data's own values, which suffice for planning."""
        if self.size is None or self._source.streams or self._source.wants:
            fields.refuse("is Precomputed, which takes only arrays, or a data set with a length.")

    @staticmethod
    def matches(data: Any) -> bool:
        return isinstance(data, Precomputed)

    @property
    def fields(self) -> Structure:
        return self._source.fields

    def read(self, request: ReadRequest) -> HostBatch:
        batch = self._source.read(request)
        if self.precomputed_field not in batch:
            self._fields.refuse(
                f"is Precomputed in the field {self.precomputed_field!r}. Give each example zeros "
                "under that name, and have the loss take it."
            )
        if self.table is None or request.random_stream == KeyStream.DATA_IDENTITY:
            return batch
        assert self.table.is_known[request.indices].all()
        return batch | {self.precomputed_field: self.table.values[request.indices]}
