"""Reads a job file, in YAML or JSON, and applies `--set` overrides to it."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from quadriga.wire.errors import InputError, one_of
from quadriga.wire.jobs.schema import leaf_type, read, with_value
from quadriga.wire.jobs.spec import LENGTH_KEYS, JobSpec, StepSettings, parse_spec
from quadriga.wire.jobs.spec_message import spec_to_message
from quadriga.wire.jobs.sweep_spec import RANGE_KEYS
from quadriga.wire.jobs.trial_specs import check_trials
from quadriga.wire.jobs.yaml_reader import KeyPath, core_scalar, read_yaml

MAX_JOB_FILE_BYTES = 256 * 2**10

# "optimizer.learning_rate=3e-4" as typed, or {"optimizer.learning_rate": 3e-4}.
Overrides = Iterable[str] | Mapping[str, object]

_PARAMETERS = ("sweep", "parameters")
_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def load_job(path: Path | str, overrides: Overrides = ()) -> JobSpec:
    """Reads and checks a job file. Raises InputError, whose text starts with the file's name."""
    path = Path(path)
    try:
        keys = _read_keys(path)
        if isinstance(keys, dict) and keys.get("name") is None:
            keys["name"] = _default_name(path)
        return job_from_keys(keys, overrides)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def job_from_keys(keys: object, overrides: Overrides = ()) -> JobSpec:
    """Checks a job that is given as a dict of a job file's keys. The dict is left unchanged."""
    changes = _changes(overrides)
    # An override of steps or of epochs takes the place of the other too.
    if isinstance(keys, Mapping) and any(".".join(path) in LENGTH_KEYS for path, _ in changes):
        keys = {key: value for key, value in keys.items() if key not in LENGTH_KEYS}
    for path, value in changes:
        keys = with_value(_unswept(keys, path), path, value)
    spec = parse_spec(keys)
    check_trials(spec)
    spec_to_message(spec)  # Refuses args that cannot be sent, before anything is started.
    return spec


def names_schedule_length(job: Path | str | Mapping[str, object], overrides: Overrides) -> bool:
    """Whether a job, which must be valid, sets the schedule_steps that otherwise follow `steps`."""
    keys: Any = job if isinstance(job, Mapping) else _read_keys(Path(job))
    for path, value in _changes(overrides):
        keys = with_value(keys, path, value)
    return bool((keys.get("optimizer") or {}).get("schedule_steps"))


def step_settings(job: Mapping[str, object], overrides: Overrides) -> StepSettings:
    """Applies `overrides` to a job that is to be resumed, and refuses keys that cannot change."""
    names = [field.name for field in dataclasses.fields(StepSettings)]
    keys: object = {name: job.get(name) for name in names}
    for path, value in _changes(overrides):
        if path[0] not in names:
            raise InputError(
                f"A resume cannot change {path[0]!r}, only {one_of(names)}. To go on with other "
                "settings, use `quadriga fork`."
            )
        keys = with_value(keys, path, value)
    return read(StepSettings, keys)


def _changes(overrides: Overrides) -> list[tuple[KeyPath, object]]:
    if isinstance(overrides, Mapping):
        return [(_key_path(key), value) for key, value in overrides.items()]
    return [_read_override(text) for text in overrides]


def _key_path(key: str) -> KeyPath:
    """Splits at the dots, except for those within the name of a sweep's parameter."""
    path = tuple(key.split("."))
    if path[:2] != _PARAMETERS or len(path) == 2:
        return path
    if len(path) > 3 and path[-1] in RANGE_KEYS and path[2:-1] != ("args",):
        return (*_PARAMETERS, ".".join(path[2:-1]), path[-1])
    return (*_PARAMETERS, ".".join(path[2:]))


def _unswept(keys: Any, path: KeyPath) -> object:
    """Takes a key that an override fixes out of the sweep. With no key left, there is no sweep."""
    sweep = keys.get("sweep") if isinstance(keys, Mapping) else None
    parameters = sweep.get("parameters") if isinstance(sweep, Mapping) else None
    if not isinstance(parameters, Mapping) or (fixed := ".".join(path)) not in parameters:
        return keys
    rest = {key: values for key, values in parameters.items() if key != fixed}
    return with_value(keys, _PARAMETERS, rest) if rest else {**keys, "sweep": None}


def _read_keys(path: Path) -> object:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_JOB_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a YAML or JSON job file.") from None
    if len(source) > MAX_JOB_FILE_BYTES:
        raise InputError(
            f"A job file may have {MAX_JOB_FILE_BYTES // 2**10} KiB, and this is larger. "
            "Put data in a file of its own, and name that under args."
        )
    keys = _read_json(source) if path.suffix.lower() == ".json" else read_yaml(source, _read_scalar)
    if keys is None:
        raise InputError("The file is empty. A job needs task, steps and batch_size.")
    return keys


def _read_json(source: bytes) -> object:
    try:
        return json.loads(source, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: this is not JSON: {error.msg}.") from None
    except UnicodeError:
        raise InputError("This is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError("Values are nested too deep.") from None
    except ValueError as error:
        raise InputError(str(error)) from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"The key {key!r} appears {count} times in one object. Keep one.")
    return dict(pairs)


def _read_scalar(text: str, path: KeyPath) -> object:
    """Reads unquoted text by its key's type: `name: 1.10` stays text, and a flag takes `yes`."""
    if path[:2] == _PARAMETERS and len(path) > 2:
        if path[-1] in RANGE_KEYS and len(path) == 4:
            is_flag = path[-1] == "log" and text.lower() in _BOOLEAN_WORDS
            return _BOOLEAN_WORDS[text.lower()] if is_flag else core_scalar(text)
        path = (*path[2].split("."), *path[3:])
    wanted, value = leaf_type(JobSpec, path), core_scalar(text)
    if wanted is str and (value is not None or path[0] == "env"):
        return text
    return _BOOLEAN_WORDS.get(text.lower(), value) if wanted is bool else value


def _read_override(text: str) -> tuple[KeyPath, object]:
    key, equals, value = text.partition("=")
    path = _key_path(key.strip())
    if not equals or not all(path):
        raise InputError(f"--set {text!r} is not KEY=VALUE, as in optimizer.learning_rate=3e-4.")
    try:
        if leaf_type(JobSpec, path) is str and not value.startswith(("[", "'", '"')):
            return path, _read_scalar(value, path)
        return path, read_yaml(value, _read_scalar, path)
    except ValueError as error:
        raise InputError(f"--set {key}: {str(error).removeprefix('line 1: ')}") from None


def _default_name(path: Path) -> str:
    name = path.absolute().parent.resolve().name if path.stem == "job" else path.stem
    return "".join(filter(str.isprintable, name))[:100] or "job"
