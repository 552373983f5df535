"""Reads a request's query parameters. An empty one is absent, and a bad one an InputError."""

import re
import reprlib
from collections.abc import Collection

from starlette.requests import Request

from quadriga.wire.errors import InputError


def whole_number(request: Request, name: str, default: int, least: int = 0) -> int:
    if not (text := request.query_params.get(name)):
        return default
    if not re.fullmatch(r"[0-9]{1,15}", text) or int(text) < least:
        raise InputError(f"{name} is {reprlib.repr(text)}. Give a whole number from {least}.")
    return int(text)


def choice(request: Request, name: str, choices: Collection[str], default: str) -> str:
    if not (text := request.query_params.get(name)):
        return default
    if text not in choices:
        raise InputError(f"{name} is {reprlib.repr(text)}. Use one of {', '.join(choices)}.")
    return text


def steps(request: Request) -> range:
    """Returns the steps `from` to `to`, both included. By default, that is all of them."""
    first = whole_number(request, "from", 1, least=1)
    return range(first, whole_number(request, "to", 10**15, least=first) + 1)
