"""Keeps the home of a run, a coordinator or a worker from the machine's other users."""

import errno
import os
import stat
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from quadriga.wire.errors import InputError
from quadriga.wire.security.local_users import is_trusted, user_name

PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600


def make_private(home: Path, patterns: Collection[str], markers: Collection[str] = ()) -> None:
    """Creates `home` if need be, and closes the entries that match `patterns` to other users.

    The folder itself is closed only if it holds nothing but those and `markers`, since it may be
    a job's folder or another of the user's. So create each new entry with a private mode.
    Raises OSError, and InputError for a home that belongs to someone else.
    """
    home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    _check_owner(home)
    entries = list(home.iterdir())
    ours = [entry for entry in entries if any(map(entry.match, patterns))]
    for entry in ours:
        restrict(entry)
    has_other_uses = any(entry not in ours and entry.name not in markers for entry in entries)
    # The sticky bit marks a folder for everyone, such as /tmp, even while it is empty.
    if not has_other_uses and not home.stat().st_mode & stat.S_ISVTX:
        restrict(home)


def restrict(path: Path) -> None:
    """Takes away all access but the owner's. A symbolic link's target is left as it is.

    Raises OSError, and InputError if it belongs to someone else.
    """
    with suppress(FileNotFoundError):  # SQLite's side files come and go.
        _check_owner(path)
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode) or not mode & 0o077:
            return
        try:
            path.chmod(stat.S_IMODE(mode) & ~0o077)
        except OSError as error:
            # We cannot change root's mount point, or a file system whose mount options fix modes.
            if error.errno not in (errno.EPERM, errno.ENOTSUP):
                raise


def _check_owner(path: Path) -> None:
    owner = path.lstat().st_uid
    if not is_trusted(owner) and owner != _owner_of_new_files(path):
        raise InputError(
            f"{path} belongs to {user_name(owner)}, who could make it run code as you. Use it as "
            "that user, or give a --home of your own."
        )


def _owner_of_new_files(path: Path) -> int | None:
    """Some mounts, such as NFS with squashed ids, give all that we write to another user."""
    folder = path if stat.S_ISDIR(path.lstat().st_mode) else path.parent
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_uid
    return None
