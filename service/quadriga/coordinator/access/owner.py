"""A private coordinator, one with neither credentials nor --insecure, serves its owner alone."""

import os
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from quadriga.coordinator.access.authorizer import ForbiddenError
from quadriga.wire.security.credentials import write_private
from quadriga.wire.security.homes import PRIVATE_FILE, PRIVATE_FOLDER, restrict
from quadriga.wire.security.local_users import is_trusted_caller, numeric_hosts, user_name
from quadriga.wire.transport.channels import split_address

_RECORD_SUFFIX = ".private"


def check_is_owner(caller: tuple[str, int], server: tuple[str, int]) -> None:
    """Raises ForbiddenError unless the connection between these ends comes from the owner."""
    if not is_trusted_caller(caller, server):
        raise ForbiddenError(
            f"This coordinator serves only {user_name(os.geteuid())}, who started it. To share "
            "one, make credentials with `quadriga secure` and start it with --credentials."
        )


def check_peer_is_owner(peer: str, listen_host: str, port: int) -> None:
    """Checks a peer as gRPC spells it, such as ipv6:%5B::1%5D:40000. Raises ForbiddenError."""
    family, _, address = unquote(peer).partition(":")
    hosts = numeric_hosts(listen_host)
    check_is_owner(split_address(address), (hosts[-1] if family == "ipv6" else hosts[0], port))


def make_database_private(database: Path) -> None:
    """Shuts other users out of the database and its side files. Raises OSError and InputError."""
    database.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    for suffix in ("", ".lock"):
        with suppress(FileExistsError):
            Path(f"{database}{suffix}").touch(PRIVATE_FILE, exist_ok=False)
    for suffix in ("", ".lock", _RECORD_SUFFIX, "-wal", "-shm"):
        restrict(Path(f"{database}{suffix}"))


def private_since(database: Path | None) -> float:
    """Returns the time from which every job without a user is known to be the owner's.

    It is kept beside an SQLite database. On PostgreSQL, any other coordinator may have been open.
    """
    now = time.time()
    if not database:
        return now
    record = Path(f"{database}{_RECORD_SUFFIX}")
    with suppress(OSError, ValueError):
        return float(record.read_text())
    # In a home of `quadriga run`, every job's code has already run as the owner, whoever sent it.
    is_of_run = database.with_name("run.lock").exists() and not record.exists()
    since = 0.0 if is_of_run else now
    with suppress(OSError):  # On a full disk, the next start claims a later time.
        write_private(record, str(since))
    return since


def record_as_open(database: Path) -> None:
    """Records that any user can submit jobs from here on. Raises OSError."""
    write_private(Path(f"{database}{_RECORD_SUFFIX}"), "")
