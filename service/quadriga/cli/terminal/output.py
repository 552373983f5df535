"""Prints results to standard output and all else to standard error, with controls escaped."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import typer

from quadriga.client import JobStatus, SweepStatus
from quadriga.wire.terminal_text import escape_controls

T = TypeVar("T")

EXIT_JOB_UNFINISHED = 1
EXIT_BAD_INPUT = 2


def show(text: str) -> None:
    # Flushed inside the command, where typer ends quietly on a closed pipe.
    print(escape_controls(text), flush=True)


def note(text: str) -> None:
    # Training must not end because nobody reads its progress any more.
    with contextlib.suppress(OSError):
        print(escape_controls(text), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    print(to_json(value), flush=True)


def show_result(result: T, as_json: bool, to_text: Callable[[T], str]) -> None:
    print(to_json(result) if as_json else escape_controls(to_text(result)), flush=True)


def to_json(value: object) -> str:
    """Returns one line of strict JSON, in which a number that is not finite is null."""
    return json.dumps(_plain(value), allow_nan=False)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [[escape_controls(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(indent + line for line in lines)


def exit_unless_succeeded(status: JobStatus | SweepStatus) -> None:
    if status.state != "SUCCEEDED":
        raise typer.Exit(EXIT_JOB_UNFINISHED)


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(vars(value)) if dataclasses.is_dataclass(value) else value
