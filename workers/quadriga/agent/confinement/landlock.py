"""Linux's Landlock, with which a thread gives up access for itself and all that it later starts."""

import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from enum import IntFlag
from pathlib import Path

from quadriga.agent.confinement import libc

# These numbers are from <linux/landlock.h>, and are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_PR_SET_NO_NEW_PRIVS = 38

REFER_ABI, TRUNCATE_ABI, SCOPES_ABI, SOCKETS_ABI = 2, 3, 6, 9


class Access(IntFlag):
    """Listing a folder is not among these, so it stays allowed everywhere.

    A right holds for all that is beneath a folder. If listing were denied in a hidden folder, it
    would be denied in each of its ancestors too, up to /.
    """

    WRITE_FILE = 1 << 1
    READ_FILE = 1 << 2
    CHANGE_FOLDER = 0b1_0111_1011_0000
    """Removing entries, and making any but devices."""
    MAKE_DEVICE = 1 << 6 | 1 << 11
    REFER = 1 << 13
    TRUNCATE = 1 << 14
    CONNECT = 1 << 16

    FILE = READ_FILE | WRITE_FILE | TRUNCATE | CONNECT
    FULL = FILE | CHANGE_FOLDER | REFER


Rule = tuple[Path, Access]

_FIRST_ABI = {Access.REFER: REFER_ABI, Access.TRUNCATE: TRUNCATE_ABI, Access.CONNECT: SOCKETS_ABI}


def abi() -> int:
    """Returns the kernel's version of Landlock. Raises OSError if it has none."""
    return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(rules: Iterable[Rule], abi: int, *, scope_abstract_sockets: bool) -> None:
    """Denies all that version `abi` can deny and `rules` do not allow. Raises OSError."""
    unknown = sum(access for access, first in _FIRST_ABI.items() if abi < first)
    handled = int(Access.FULL | Access.MAKE_DEVICE) & ~unknown
    scopes = _SCOPE_SIGNALS | _SCOPE_ABSTRACT_SOCKETS * scope_abstract_sockets
    attributes = struct.pack("QQQ", handled, 0, scopes if abi >= SCOPES_ABI else 0)
    ruleset = libc.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, access in rules:
            if access & handled:
                with suppress(OSError):  # What is gone or out of reach gets no access.
                    _allow(ruleset, path, access & handled)
        libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, access: int) -> None:
    """A link is not followed, since whoever made it could point it at something hidden."""
    flags = os.O_PATH | os.O_NOFOLLOW
    try:
        descriptor = os.open(path, flags | os.O_DIRECTORY)  # This mounts an automounted folder.
    except NotADirectoryError:
        descriptor = os.open(path, flags)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            access &= Access.FILE
        rule = struct.pack("=Qi", access, descriptor)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)
