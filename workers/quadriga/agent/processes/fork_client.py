"""Starts a fork server, and asks it for trainers."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import IO

from quadriga.agent.processes.fork_server import ENDED, FLAG, MESSAGE_BYTES, STARTED

ANSWER_SECONDS = 60.0
"""A request may have to wait for the server's imports."""


class ForkedChild:
    """Stands in for the `Popen` of a process that is not the agent's own child."""

    def __init__(self, pid: int, stdout: IO[bytes], report: socket.socket) -> None:
        self.pid, self.stdout, self._report = pid, stdout, report
        self.returncode: int | None = None

    def wait(self) -> int:
        """If its parent is killed and can report nothing, the trainer counts as killed too."""
        with self._report:
            self._report.setblocking(True)
            message = self._report.recv(MESSAGE_BYTES)
        self.returncode = int(message.removeprefix(ENDED)) if message else -signal.SIGKILL
        return self.returncode


class ForkServer:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        """`command` is the launcher's. Raises OSError."""
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [*command, FLAG, str(theirs.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        assert self.process.stdout
        self._output = self.process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._requests.setblocking(False)
        self.printed = b""
        """What its imports printed, which belongs in the log of each of its trainers."""
        self.retired = asyncio.Event()

    async def fork(self, mark: str, job: socket.socket) -> ForkedChild | None:
        """Returns None, and retires, if the server gives no trainer."""
        with ExitStack() as unless_started:
            try:
                stdout, report = self._request(mark, job, unless_started)
                async with asyncio.timeout(ANSWER_SECONDS):
                    answer = await asyncio.get_running_loop().sock_recv(report, MESSAGE_BYTES)
            except OSError as error:
                answer = b""
                if isinstance(error, TimeoutError):
                    self.process.kill()
            if not answer.startswith(STARTED):
                self.retire()
                return None
            unless_started.pop_all()
        if not self.retired.is_set():
            self.printed += self._output.read() or b""
        return ForkedChild(int(answer.removeprefix(STARTED)), stdout, report)

    def retire(self) -> None:
        """The server exits once its trainers have."""
        self._requests.close()
        self._output.close()
        self.retired.set()

    def _request(
        self, mark: str, job: socket.socket, closing: ExitStack
    ) -> tuple[IO[bytes], socket.socket]:
        report, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        closing.enter_context(report).setblocking(False)
        with theirs:
            reading, writing = os.pipe()
            stdout = closing.enter_context(os.fdopen(reading, "rb"))
            with os.fdopen(writing, "wb"):
                given = [job.fileno(), writing, theirs.fileno()]
                socket.send_fds(self._requests, [mark.encode()], given)
        self.process.send_signal(signal.SIGCONT)  # A suspended server would not answer.
        return stdout, report
