"""The agent's first message to a trainer that must confine itself. The Launch follows it."""

import json
import socket
import struct
from dataclasses import asdict, dataclass, field

VARIABLE = "QUADRIGA_CONFINE"
"""Tells a new process to wait for a request before it runs anything of a job."""
SHARED_MEMORY = "/dev/shm"

_SIZE = struct.Struct("<I")


@dataclass(frozen=True, kw_only=True)
class Request:
    abi: int
    """The version of Landlock to use."""
    has_own_mounts: bool
    has_accelerators: bool = False
    is_in_gang: bool = False
    home: str
    """The user's own folder on this worker."""
    temporary: str
    own: list[str] = field(default_factory=list)
    """Further folders that no other user's job can write."""
    checkpoints: str = ""
    """The job's folder, unless it is in a bucket."""
    has_trained: bool = False
    """If so, a missing checkpoint folder means missing storage, and must not be made anew."""
    hidden: list[str] = field(default_factory=list)
    coordinators_paths: list[str] = field(default_factory=list)
    """Hidden too, if this host has the coordinator's files at these paths."""
    readable: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)
    import_env: dict[str, str] = field(default_factory=dict)
    """The job's variables, if it needs a process that starts with them."""

    def encode(self) -> bytes:
        body = json.dumps(asdict(self)).encode()
        return _SIZE.pack(len(body)) + body


def receive(link: socket.socket) -> Request | None:
    """Reads no further than the request. Returns None if the agent has no job for this process."""
    header = _read(link, _SIZE.size)
    body = header and _read(link, *_SIZE.unpack(header))
    return Request(**json.loads(body)) if body else None


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            return b""
        data += more
    return data
