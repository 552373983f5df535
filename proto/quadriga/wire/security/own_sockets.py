"""Finds a TCP socket among this user's own processes, for systems without sock_diag."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import psutil

from quadriga.wire.security.sock_diag import Endpoint

_CONNECTED = (psutil.CONN_ESTABLISHED, psutil.CONN_FIN_WAIT1, psutil.CONN_FIN_WAIT2)

# These are searched first, since the same few processes call again and again.
_recent_pids: deque[int] = deque(maxlen=16)


def is_own_socket(local: Endpoint, remote: Endpoint | None) -> bool:
    """Whether this user has a socket from `local` to `remote`, or with no `remote` a listener."""
    for pid in itertools.chain(_recent_pids.copy(), _newest_pids()):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().effective == os.geteuid() and _holds(process, local, remote):
                if pid not in _recent_pids:
                    _recent_pids.appendleft(pid)
                return True
    return False


def _newest_pids() -> Iterator[int]:
    yield from reversed(psutil.pids())


def _holds(process: psutil.Process, local: Endpoint, remote: Endpoint | None) -> bool:
    for held in process.net_connections("tcp"):
        if remote and held.status in _CONNECTED:
            if (Endpoint.of(*held.laddr), Endpoint.of(*held.raddr)) == (local, remote):
                return True
        elif not remote and held.status == psutil.CONN_LISTEN:
            host, port = Endpoint.of(*held.laddr)
            is_on_every_address = host.is_unspecified and host.version == local.host.version
            if port == local.port and (host == local.host or is_on_every_address):
                return True
    return False
