"""How other commands find a home's run under Slurm, which may be on another machine."""

import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import Credentials, find_credentials, write_private

_FILE = Path("slurm", "live.json")
_HEARTBEAT_SECONDS = 10.0
_SILENCE_SECONDS = 60.0


@dataclass(frozen=True)
class SecuredRun:
    home: Path
    slurm_job: str
    host: str
    name: str
    """It is new for each run, so that no node can take an earlier run's files for this one's."""
    grpc: str = ""
    http: str = ""
    is_silent: bool = False

    @classmethod
    def find(cls, home: Path) -> "SecuredRun | None":
        with contextlib.suppress(OSError, ValueError, TypeError), (home / _FILE).open() as file:
            silence = time.time() - os.fstat(file.fileno()).st_mtime
            return cls(home, **json.load(file), is_silent=silence > _SILENCE_SECONDS)
        return None

    @classmethod
    @contextlib.contextmanager
    def claiming(cls, home: Path, slurm_job: str) -> Iterator["SecuredRun"]:
        """Shows that a run is live, also to machines that do not see the home's lock."""
        run, ended = (
            cls(home, slurm_job, socket.gethostname(), secrets.token_hex(4)),
            threading.Event(),
        )

        def beat() -> None:
            while not ended.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(OSError):
                    os.utime(home / _FILE)

        run.publish()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield run
        finally:
            ended.set()
            remove_traces(home)

    @property
    def folder(self) -> Path:
        """Holds the run's keys and tokens, laid out as by `quadriga secure`."""
        return self.home / _FILE.with_name(f"credentials-{self.name}")

    @property
    def is_live_elsewhere(self) -> bool:
        """Some mounts of NFS and Lustre keep each machine's locks to that machine."""
        return not self.is_silent and self.host != socket.gethostname()

    def credentials(self) -> Credentials:
        return find_credentials(self.folder / "admin")

    def publish(self) -> None:
        fields = dataclasses.asdict(self)
        del fields["home"], fields["is_silent"]
        try:
            write_private(self.home / _FILE, json.dumps(fields))
        except OSError as error:
            raise InputError(f"Cannot write in {self.home}: {error.strerror}.") from None


def remove_traces(home: Path) -> None:
    """Removes the address and the credentials of a run that has ended or was killed."""
    (home / _FILE).unlink(missing_ok=True)
    for folder in (home / _FILE.parent).glob("credentials-*"):
        shutil.rmtree(folder, ignore_errors=True)
