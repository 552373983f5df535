"""Page sizes and tokens (AIP 158)."""

import base64
import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar, cast

from google.protobuf.message import Message

from quadriga.coordinator.store.reader import PAGE_BYTES
from quadriga.wire.errors import InputError

T = TypeVar("T")
M = TypeVar("M", bound=Message)


def page_size(asked: int, default: int, most: int) -> int:
    if asked < 0:
        raise InputError(f"page_size is {asked}. Give 1 to {most:,}, or 0 for {default:,}.")
    return min(asked or default, most)


def make_token(query: object, position: object) -> str:
    """Encodes `position` for a next request that repeats `query`. Both are plain JSON values."""
    text = json.dumps(position)
    return base64.urlsafe_b64encode(f"{_checksum(query, text)} {text}".encode()).decode()


def read_token(token: str, query: object, first: T) -> T:
    """Returns the position that `make_token` was given, or `first` if there is no token."""
    if not token:
        return first
    with suppress(ValueError):
        checksum, _, text = base64.urlsafe_b64decode(token).decode().partition(" ")
        if checksum == _checksum(query, text):
            return cast(T, json.loads(text))
    raise InputError(
        "page_token is not from this request. Repeat the request that gave it, with its "
        "next_page_token and no other change, or leave it out for the first page."
    )


def within_page_bytes(messages: Iterable[M]) -> list[M]:
    """Takes the first messages that fit in a page, and always at least one."""
    page: list[M] = []
    size_bytes = 0
    for message in messages:
        size_bytes += message.ByteSize()
        if page and size_bytes > PAGE_BYTES:
            break
        page.append(message)
    return page


def evenly_spaced(after: int, last: int, most: int) -> range:
    """Picks at most `most` steps in (after, last], including `last`. With 0, it picks all."""
    stride = max(1, -(-(last - after) // most)) if most else 1
    return range(last, after, -stride)[::-1]


def _checksum(query: object, text: str) -> str:
    return f"{zlib.crc32(json.dumps([query, text]).encode()):x}"
