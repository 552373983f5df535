"""Starts child processes that cannot outlive this one. `quadriga.wire.parent` is their side."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from quadriga.wire.errors import InputError
from quadriga.wire.parent import CHANNEL_VARIABLE

# -P keeps files in the working directory from shadowing the modules that Quadriga imports.
PYTHON_MODULE = (sys.executable, "-P", "-m")
_EXIT_SECONDS = 0.25


class ChildDiedError(RuntimeError):
    """A child process ended although nobody had asked it to."""


class Child(subprocess.Popen[bytes]):
    """A process with a channel to this one, which leaves its standard streams to the user."""

    def __init__(
        self, command: Sequence[object], env: Mapping[str, str] = os.environ, **options: Any
    ) -> None:
        self.channel, theirs = socket.socketpair()
        self._lines = self.channel.makefile("rb")  # One for all reads, since it reads ahead.
        with theirs:
            env = {**env, CHANNEL_VARIABLE: str(theirs.fileno())}
            words = [str(word) for word in command]
            super().__init__(words, env=env, pass_fds=[theirs.fileno()], **options)

    def messages(self) -> Iterator[dict[str, Any]]:
        """Yields what the child sends, until it has ended."""
        # A child that leaves its request unread resets the channel, and one that is killed may
        # leave half a line.
        with suppress(ConnectionError):
            yield from (json.loads(line) for line in self._lines if line.endswith(b"\n"))

    def call(
        self, request: Mapping[str, Any], on_progress: Callable[..., None] = lambda *_: None
    ) -> dict[str, Any] | None:
        """Returns the child's result, or None if it died first. Raises its error as InputError."""
        try:
            with suppress(ConnectionError):
                self.channel.sendall(json.dumps(request).encode() + b"\n")
            for message in self.messages():
                if "error" in message:
                    raise InputError(message["error"])
                if "result" in message:
                    return dict(message["result"])
                on_progress(*message["progress"])
            self.wait()
            return None
        finally:
            self.close(_EXIT_SECONDS)

    def hang_up(self) -> None:
        """Closes the channel, at which the child exits without saving."""
        self._lines.close()
        self.channel.close()

    def has_ended(self, timeout: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        return self.returncode is not None

    def close(self, timeout: float = 5.0) -> None:
        """Hangs up, and kills a child that has not ended within `timeout`."""
        self.hang_up()
        if not self.has_ended(timeout):
            self.kill()
            self.wait()
