"""Asks Linux who owns a TCP socket, in constant time. See sock_diag(7)."""

import errno
import os
import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

_AF_NETLINK, _NETLINK_SOCK_DIAG = 16, 4
_SOCK_DIAG_BY_FAMILY, _NLMSG_ERROR, _NLM_F_REQUEST = 20, 2, 1
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_LOOPBACK_INTERFACE = 1
_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2, _LISTEN = 1, 4, 5, 10

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ANSWER = struct.Struct("=xB62xII")  # The state, uid and inode of an inet_diag_msg.


class Endpoint(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "Endpoint":
        """An IPv6 socket may carry IPv4, under an address such as ::ffff:127.0.0.1."""
        address = ip_address(host)
        return cls(getattr(address, "ipv4_mapped", None) or address, port)


def socket_owner(local: Endpoint, remote: Endpoint | None) -> int | None:
    """Returns the uid of the socket from `local` to `remote`, or with no `remote` of the listener.

    Returns None if no process holds such a socket. Raises OSError.
    """
    with socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_question(local, remote))
        answer = kernel.recv(8192)
    if _HEADER.unpack_from(answer)[1] == _NLMSG_ERROR:
        number = -struct.unpack_from("=i", answer, _HEADER.size)[0]
        if number in (errno.ENOENT, errno.EINVAL):  # The second is for IPv6 where there is none.
            return None
        raise OSError(number, os.strerror(number))
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # Where it finds no connection, the kernel answers with a listener on the same port.
    states = (_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2) if remote else (_LISTEN,)
    # A socket that was closed lingers with no inode, and with root's uid whoever had it.
    return int(uid) if inode and state in states else None


def _question(local: Endpoint, remote: Endpoint | None) -> bytes:
    """Packs an inet_diag_req_v2 that asks for exactly one socket."""
    family = socket.AF_INET if local.host.version == 4 else socket.AF_INET6
    remote_host, remote_port = (remote.host.packed, remote.port) if remote else (b"", 0)
    body = (
        struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
        + struct.pack("!HH16s16s", local.port, remote_port, local.host.packed, remote_host)
        + struct.pack("=III", _LOOPBACK_INTERFACE, _NO_COOKIE, _NO_COOKIE)
    )
    return _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + body
