"""Turns messages and plain values into JSON responses."""

import json
import math
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from starlette.responses import Response

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def json_response(value: object) -> Response:
    # JSONResponse encodes in one C call, which would keep the GIL from the gRPC loop throughout.
    return Response("".join(_ENCODER.iterencode(value)), media_type="application/json")


def plain(message: Message) -> dict[str, Any]:
    """Returns the fields that are set, with times as Unix seconds and enums like "worker_lost"."""
    return {field.name: _plain(field, value) for field, value in message.ListFields()}


def number(value: float) -> float | str:
    """Spells NaN and infinity, which JSON lacks, as strings that JavaScript's `Number` reads."""
    return value if math.isfinite(value) else json.dumps(value)


def _plain(field: FieldDescriptor, value: Any) -> Any:
    if isinstance(value, Timestamp):
        return value.ToMicroseconds() / 1e6
    if isinstance(value, Message):
        return plain(value)
    if isinstance(value, float):
        return number(value)
    if isinstance(value, int) and field.enum_type:
        names = field.enum_type.values_by_number
        prefix = names[0].name.removesuffix("UNSPECIFIED")
        return names.get(value, names[0]).name.removeprefix(prefix).lower()
    if isinstance(value, str | int):
        return value
    if hasattr(value, "items"):
        return {key: _plain(field, item) for key, item in value.items()}
    return [_plain(field, item) for item in value]
