"""The folder in which `run` keeps its jobs, and the lock that says who is serving it."""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from quadriga.cli.local.secured_run import SecuredRun, remove_traces
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import NO_CREDENTIALS, Credentials
from quadriga.wire.security.homes import PRIVATE_FILE, PRIVATE_FOLDER, make_private, restrict

_LOCK_WAIT_SECONDS = 30.0
_DEFAULT_HOMES = Path("~/.quadriga/runs")
_RUN_FOLDERS = ("compile-cache", "logs", "workers")
_NAMES = ("checkpoints", *_RUN_FOLDERS, "run.lock", "slurm")
_DATABASE_FILES = "quadriga.db*"


@dataclass(frozen=True)
class Home:
    """A home of `run`. `quadriga coordinator --home` finds the same jobs in it."""

    path: Path

    @classmethod
    def at(cls, path: Path) -> "Home":
        return cls(path.expanduser().resolve())

    @classmethod
    def default_for(cls, job_folder: Path) -> "Home":
        folder = job_folder.resolve()
        name = re.sub(r"[^\w.-]+", "-", folder.name, flags=re.ASCII)[:40]
        suffix = hashlib.sha256(bytes(folder)).hexdigest()[:8]
        return cls.at(_DEFAULT_HOMES / f"{name}-{suffix}")

    @classmethod
    def last_used(cls, job_folder: Path) -> "Home":
        """Picks the folder's default home if it has one, or else the newest. Raises InputError."""
        if ((own := cls.default_for(job_folder)).path / "run.lock").exists():
            return own
        if not (locks := list(_DEFAULT_HOMES.expanduser().glob("*/run.lock"))):
            raise InputError(
                f"`quadriga run` has kept no jobs in {_DEFAULT_HOMES}. Give the --home that it "
                "printed."
            )
        return cls.at(max(locks, key=lambda lock: lock.stat().st_mtime).parent)

    @property
    def compile_cache(self) -> Path:
        return self.path / "compile-cache"

    @property
    def contents(self) -> list[Path]:
        """Lists the paths that a bundle leaves out, even where the home is the job's own folder."""
        named = (self.path / name for name in _NAMES)
        return [self.path, *named, *self.path.glob(_DATABASE_FILES)]

    def worker(self, index: int) -> Path:
        return self.path / "workers" / str(index)

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def command(self, *words: str) -> str:
        return shlex.join(["quadriga", *words, "--home", str(self.path)])

    def create(self) -> None:
        """Creates the home, or makes an existing one private. Raises InputError."""
        with self._explaining_errors():
            is_new = not self.path.exists() or not any(self.path.iterdir())
            self.make_private()
            if self.path.parent == _DEFAULT_HOMES.expanduser().resolve():
                restrict(self.path.parent)  # This also protects homes that nobody opens again.
            for name in _RUN_FOLDERS:
                (self.path / name).mkdir(PRIVATE_FOLDER, exist_ok=True)
            if is_new:
                # Keeps checkpoints out of git, and out of the bundles of runs with other homes.
                (self.path / ".gitignore").write_text("*\n")

    def make_private(self, *, serves_other_users: bool = False) -> None:
        """Closes the home to other users. Raises InputError.

        A coordinator that serves other users leaves a deliberately shared checkpoint folder open.
        """
        checkpoints = self.path / "checkpoints"
        with self._explaining_errors():
            is_shared = serves_other_users and _has_other_writers(checkpoints)
            names = [name for name in _NAMES if not (is_shared and name == checkpoints.name)]
            make_private(self.path, [*names, _DATABASE_FILES], markers=[".gitignore"])
            if self.path.stat().st_mode & 0o077:  # A trainer would create it readable by all.
                with contextlib.suppress(FileExistsError):
                    checkpoints.mkdir(PRIVATE_FOLDER)

    def check_has_jobs(self) -> None:
        with self._explaining_errors():
            has_jobs = (self.path / "run.lock").exists()
        if not has_jobs:
            raise InputError(
                f"`quadriga run` has kept no jobs in {self.path}. Give the --home that it printed."
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator["HomeLock | str"]:
        """Yields the exclusive lock on this home, or the address of the live run that holds it.

        It waits for a holder that has published no address: a run that is starting or ending, or a
        short command.
        """
        with self._explaining_errors():
            (self.path / "run.lock").touch(PRIVATE_FILE)
        with (self.path / "run.lock").open("a+") as file:
            yield self._acquire(file) or HomeLock(file)

    def credentials(self) -> Credentials:
        """Returns what it takes to call the live run."""
        run = SecuredRun.find(self.path)
        return run.credentials() if run else NO_CREDENTIALS

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a home: {error.strerror}. Give another --home."
            ) from None

    def _acquire(self, lock: TextIO) -> str | None:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            is_held = self._try_to_lock(lock)
            run = SecuredRun.find(self.path)
            if is_held and not (run and run.is_live_elsewhere):
                lock.truncate(0)
                remove_traces(self.path)
                return None
            if is_held:
                fcntl.flock(lock, fcntl.LOCK_UN)
            lock.seek(0)
            if address := run.grpc if run else lock.read():
                return address
            time.sleep(0.05)
        raise InputError(f"Another quadriga command is using {self.path}. Let it finish first.")

    def _try_to_lock(self, lock: TextIO) -> bool:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise InputError(
                f"Cannot lock {self.path}: {error.strerror}. Give a --home on a file system with "
                "locks, which Lustre has only if it is mounted with `flock`."
            ) from None
        return True


@dataclass(frozen=True)
class HomeLock:
    _file: TextIO

    @contextlib.contextmanager
    def publishing(self, address: str) -> Iterator[None]:
        """Directs other commands on this home to the coordinator at `address`."""
        try:
            # Unbuffered, or a write that failed would fail again when the file is closed.
            os.write(self._file.fileno(), address.encode())
        except OSError as error:
            raise InputError(
                f"Cannot write to {self._file.name}: {error.strerror}. Free some space, or give "
                "another --home."
            ) from None
        try:
            yield
        finally:
            self._file.truncate(0)


def _has_other_writers(folder: Path) -> bool:
    """Tells whether others may write there on purpose, and not through a umask of 002."""
    if not folder.exists():
        return False
    found = folder.stat()
    has_chosen_group = found.st_gid != os.getegid() or found.st_mode & stat.S_ISGID
    return bool(
        found.st_uid != os.geteuid()
        or found.st_mode & stat.S_IWOTH
        or (found.st_mode & stat.S_IWGRP and has_chosen_group)
    )
