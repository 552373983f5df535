"""Length-prefixed messages on the socket between an agent and its trainer."""

import struct
from typing import BinaryIO, TypeVar

from google.protobuf.message import Message

HEADER = struct.Struct("<I")

M = TypeVar("M", bound=Message)


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return HEADER.pack(len(body)) + body


def read_frame(stream: BinaryIO, message_type: type[M]) -> M | None:
    """Returns the next message, or None if the other end has gone, even in the middle of one."""
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        return None
    (size,) = HEADER.unpack(header)
    body = stream.read(size)
    return message_type.FromString(body) if len(body) == size else None
