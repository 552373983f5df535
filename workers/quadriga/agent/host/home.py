"""The folder in which an agent keeps its id, its caches and its trainers' working directories."""

import fcntl
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from quadriga.wire.errors import InputError
from quadriga.wire.security.homes import PRIVATE_FILE, PRIVATE_FOLDER, make_private

USERS = "users"
"""On a secured worker, the home and the compile cache have a folder in this for each user."""
_NAMES = ("attempts", "bundles", "compile-cache", "id", "id.partial", "lock", USERS)


@dataclass(frozen=True)
class WorkerHome:
    worker_id: str
    bundles: Path
    scratch: Path


@contextmanager
def open_home(path: Path, worker_id: str | None) -> Iterator[WorkerHome]:
    """Prepares the folder and locks it against other agents. Raises InputError."""
    with ExitStack() as stack:
        try:
            make_private(path, _NAMES)
            (path / "lock").touch(PRIVATE_FILE)
            lock = stack.enter_context((path / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            worker_id = worker_id or _stable_id(path / "id")
            home = WorkerHome(worker_id, path / "bundles", path / "attempts")
            # An agent that was killed leaves its working directories behind.
            for leftover in home.scratch.glob("attempt-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            home.scratch.mkdir(PRIVATE_FOLDER, exist_ok=True)
            home.bundles.mkdir(PRIVATE_FOLDER, exist_ok=True)
        except BlockingIOError:
            raise InputError(
                f"Another worker is using {path}. Stop it, or give this one its own --home."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {path}: {error.strerror}. Pass another --home.") from None
        yield home


def _stable_id(file: Path) -> str:
    """Reads the worker's id, or creates one. An unreadable id is an error, and is not replaced."""
    try:
        if stored := file.read_text(errors="replace").strip():
            return stored
    except FileNotFoundError:
        if file.is_symlink():
            raise
    host = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().partition(".")[0].lower()).strip("-")
    worker_id = f"{host[:40] or 'worker'}-{secrets.token_hex(3)}"
    partial = file.with_suffix(".partial")
    partial.touch(PRIVATE_FILE)
    partial.write_text(f"{worker_id}\n")
    partial.replace(file)
    return worker_id
