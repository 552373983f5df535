"""A coordinator or a worker as a child process that cannot outlive this one."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quadriga.cli.terminal.output import EXIT_BAD_INPUT
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CREDENTIAL_VARIABLES


class ChildDiedError(RuntimeError):
    """A local coordinator or worker ended unasked."""


class Child:
    def __init__(self, title: str, arguments: Sequence[object], log: Path) -> None:
        self._title, self._log = title, log
        # A home's jobs are in the home, whatever cluster the user works with otherwise.
        hidden = ("QUADRIGA_DATABASE", *CREDENTIAL_VARIABLES)
        environment = {k: v for k, v in os.environ.items() if k not in hidden}
        command = [sys.executable, "-P", "-m", "quadriga.cli", *map(str, arguments)]
        with log.open("ab") as log_file:
            self._log_start = log_file.tell()
            self._process = subprocess.Popen(
                [*command, "--json", "--exit-with-stdin"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent, which stops things in order.
            )

    def greeting(self, timeout: float) -> dict[str, Any] | None:
        """The line of JSON that it prints once it is up, or None if that has not come yet."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            return None
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        raise self._death(self._process.wait())

    def check(self) -> None:
        """Raises if it has ended, saying why."""
        if (status := self._process.poll()) is not None:
            raise self._death(status)

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def tell_to_leave(self) -> None:
        """A worker then kills its trainers and leaves at once."""
        assert self._process.stdin
        self._process.stdin.close()

    def has_left(self, timeout: float) -> bool:
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        return True

    def end(self) -> None:
        self.tell_to_leave()
        if not self.has_left(timeout=5):
            self._process.kill()
            self._process.wait()
        assert self._process.stdout
        self._process.stdout.close()

    def _death(self, status: int) -> Exception:
        if status < 0:
            name = signal.Signals(-status).name
            return ChildDiedError(f"{self._title} was killed by {name}. Its log: {self._log}")
        if not shutil.disk_usage(self._log).free:  # Then its last words are not in the log.
            return InputError(
                f"{self._title} has ended, and the disk that holds {self._log.parent} is full. "
                "Free some space, or give another --home."
            )
        with self._log.open("rb") as log_file:
            log_file.seek(self._log_start)
            last_line = log_file.read().decode(errors="replace").strip().rpartition("\n")[2]
        if status == EXIT_BAD_INPUT:
            return InputError(last_line)
        return ChildDiedError(
            f"{self._title} ended with status {status}, saying {last_line!r}. Its log: {self._log}"
        )
