"""Which user of this machine is at the other end of a loopback connection.

Nothing is remembered between questions, since a port may pass to another user at any moment.
"""

import enum
import functools
import os
import pwd
import socket
import sys

from quadriga.wire.security import sock_diag
from quadriga.wire.security.sock_diag import Endpoint

_PROBE_SECONDS = 1.0


class Listener(enum.Enum):
    NOBODY = enum.auto()
    TRUSTED = enum.auto()
    STRANGER = enum.auto()


def is_trusted(uid: int | None) -> bool:
    """Trusts this process's own user, and root, who could become that user anyway."""
    return uid in (os.geteuid(), 0)


def user_name(uid: int) -> str:
    try:
        return f"the user {pwd.getpwuid(uid).pw_name}"
    except KeyError:
        return f"the user {uid}"


def numeric_hosts(host: str) -> tuple[str, ...]:
    """Expands localhost to its two addresses, since a different user may listen at each."""
    return ("127.0.0.1", "::1") if host.lower() == "localhost" else (host,)


def is_trusted_caller(caller: tuple[str, int], server: tuple[str, int]) -> bool:
    """Whether the open connection between these numeric addresses comes from a trusted user."""
    return is_trusted(_socket_owner(Endpoint.of(*caller), Endpoint.of(*server)))


def who_listens(host: str, port: int) -> Listener:
    """Tells who listens at a numeric loopback address. An unknown owner counts as a stranger."""
    local = Endpoint.of(host, port)
    owner = _socket_owner(local, None)
    if owner is None:
        if not _accepts_connections(host, port):
            return Listener.NOBODY
        owner = _socket_owner(local, None)  # It may have begun to listen just now.
    return Listener.TRUSTED if is_trusted(owner) else Listener.STRANGER


def _socket_owner(local: Endpoint, remote: Endpoint | None) -> int | None:
    if _has_sock_diag():
        return sock_diag.socket_owner(local, remote)
    # Imported here so that commands on Linux do not pay for psutil.
    from quadriga.wire.security.own_sockets import is_own_socket

    return os.geteuid() if is_own_socket(local, remote) else None


@functools.cache
def _has_sock_diag() -> bool:
    """Tries sock_diag, which macOS lacks, as do some Linux sandboxes such as gVisor."""
    if sys.platform != "linux":
        return False
    with socket.create_server(("127.0.0.1", 0)) as probe:
        try:
            return sock_diag.socket_owner(Endpoint.of(*probe.getsockname()), None) == os.geteuid()
        except OSError:
            return False


def _accepts_connections(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), _PROBE_SECONDS) as probe:
            # A socket that is given the very port that it calls connects to itself.
            return bool(probe.getsockname() != probe.getpeername())
    except OSError:
        return False
