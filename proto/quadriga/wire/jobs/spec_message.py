"""Converts a job's settings to and from their protobuf message."""

import json
from typing import Any

from google.protobuf.message import Message

from quadriga.v1 import spec_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, parse_spec, spec_to_dict
from quadriga.wire.jobs.stored_precision import with_own_precision, with_stored_precision

MAX_ARGS_DEPTH = 32


def spec_to_message(spec: JobSpec) -> spec_pb2.JobSpec:
    """Raises InputError for `args` that would not arrive unchanged."""
    _check_travels(spec.args, "args")
    fields = with_stored_precision(spec_to_dict(spec))
    args = fields.pop("args")
    if sweep := fields.get("sweep"):
        _check_travels(sweep["parameters"], "sweep.parameters")
        sweep["parameters_json"] = json.dumps(sweep.pop("parameters"))
    return spec_pb2.JobSpec(args_json=json.dumps(args), **fields)


def spec_from_message(message: spec_pb2.JobSpec) -> JobSpec:
    """Applies the same rules and defaults as a job file gets. Raises InputError."""
    fields = with_own_precision(set_fields(message))
    _read_json(fields, "args")
    if "sweep" in fields:
        _read_json(fields["sweep"], "parameters")
    return parse_spec(fields)


def spec_keys(message: spec_pb2.JobSpec) -> dict[str, Any]:
    """Converts a spec without checking it, since a newer coordinator may allow more."""
    keys = with_own_precision(set_fields(message))
    keys["args"] = json.loads(keys.pop("args_json", "{}"))
    if sweep := keys.get("sweep"):
        sweep["parameters"] = json.loads(sweep.pop("parameters_json", "{}"))
    return keys


def set_fields(message: Message) -> dict[str, Any]:
    """Returns the fields that are set, as plain values. MessageToDict would make int64 text."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def _read_json(fields: dict[str, Any], key: str) -> None:
    try:
        fields[key] = json.loads(fields.pop(f"{key}_json", None) or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{key}_json is not JSON: {error}.") from None
    _check_travels(fields[key], key)


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return set_fields(value)
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "keys") else list(value)


def _check_travels(value: object, key: str, depth: int = 0) -> None:
    if depth > MAX_ARGS_DEPTH:
        raise InputError(f"args are nested more than {MAX_ARGS_DEPTH} deep.")
    if isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str):
                raise InputError(f"{key} has the key {name!r}. Keys must be text: quote it.")
            _check_travels(item, f"{key}.{name}", depth + 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_travels(item, f"{key}[{index}]", depth + 1)
    elif not isinstance(value, str | int | float | None):
        raise InputError(
            f"{key} is a {type(value).__name__}. Use text, numbers, booleans, lists and mappings."
        )
