"""Reads a dict of arrays, or a pandas data frame."""

from collections.abc import Mapping
from typing import Any

from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.sources.base import ReadRequest, Source


class ArraySource(Source):
    precedence = 40  # A dict and a data frame also have a length and [], which takes a column.
    arrays: HostBatch

    def __init__(self, data: Any, fields: Fields) -> None:
        super().__init__(data, fields)
        columns = dict(data.items())
        for name, column in columns.items():
            if hasattr(column, "__getitems__"):  # The splits of a Hugging Face DatasetDict have it.
                fields.refuse(f"holds data sets, not arrays. Choose one, as in splits[{name!r}].")
        self.arrays = fields.numeric(columns)
        self.size = len(next(iter(self.arrays.values())))

    @staticmethod
    def matches(data: Any) -> bool:
        return isinstance(data, Mapping) or (hasattr(data, "iloc") and hasattr(data, "columns"))

    def read(self, request: ReadRequest) -> HostBatch:
        return self._fields.narrowed({n: rows[request.indices] for n, rows in self.arrays.items()})
