"""Reads a data set that needs no lock and no seeding, such as the language model's token rows."""

from typing import Any

from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.sources.base import ReadRequest, Source


class PureDatasetSource(Source):
    """For a class that declares `reads_are_pure`: its `__getitems__` is thread-safe, draws no
    random numbers and returns columns of new arrays. A subclass does not inherit the promise."""

    precedence = 30
    is_pure = True

    def __init__(self, data: Any, fields: Fields) -> None:
        super().__init__(data, fields)
        self.size = len(data)

    @staticmethod
    def matches(data: Any) -> bool:
        return "reads_are_pure" in vars(type(data)) and data.reads_are_pure

    def read(self, request: ReadRequest) -> HostBatch:
        return self._fields.narrowed(self._fields.numeric(self._data.__getitems__(request.indices)))
