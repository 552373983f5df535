"""Turns the model's records into JSON and back.

msgspec converts and checks the values. The text is left to `json`, because metrics may be NaN or
infinite, and msgspec would write those as null and refuse to read them.
"""

import json
from typing import Any, TypeVar

import msgspec

from quadriga.coordinator.model.entities import Job, Worker
from quadriga.coordinator.model.record import Record
from quadriga.coordinator.model.sweep import Sweep

R = TypeVar("R", bound=Record)

# These fields have a column or a table of their own.
_STORED_APART: dict[type, tuple[str, ...]] = {
    Job: ("spec", "attempts"),
    Sweep: ("spec", "trials"),
    Worker: ("info",),
}


def encode(record: Record) -> str:
    return json.dumps(record, default=_stored_fields, separators=(",", ":"), check_circular=False)


def decode(cls: type[R], text: str, **stored_apart: object) -> R:
    return msgspec.convert(json.loads(text) | stored_apart, cls)


def _stored_fields(record: Record) -> dict[str, Any]:
    fields = msgspec.structs.asdict(record)
    for name in _STORED_APART.get(type(record), ()):
        del fields[name]
    return fields
