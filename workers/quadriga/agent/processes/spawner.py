"""Starts trainer processes in such a way that none can outlive the agent."""

import asyncio
import concurrent.futures
import itertools
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

import psutil

from quadriga.agent.confinement import gate, request
from quadriga.agent.processes import descendants, launcher
from quadriga.agent.processes.fork_client import ForkedChild, ForkServer
from quadriga.agent.processes.fork_server import CANNOT_FORK
from quadriga.v1.trainer_pb2 import Launch, ProfileRequest, TrainerEvent
from quadriga.wire.parent import MARK_VARIABLE
from quadriga.wire.transport.framing import HEADER, frame

READ_BYTES = 2**16
GUARD_RESTART_SECONDS = 0.2

log = logging.getLogger(__name__)


class TrainerProcess:
    """A trainer in a session of its own, so that a terminal's Ctrl-C does not reach it."""

    def __init__(
        self,
        child: subprocess.Popen[bytes] | ForkedChild,
        link: socket.socket,
        mark: str,
        started_after: float,
        printed: bytes = b"",
    ) -> None:
        """`printed` is the output of the imports that it has inherited."""
        self._child, self._socket, self._printed = child, link, printed
        self._socket.setblocking(False)
        self.pid = self._child.pid
        self.confinement: request.Request | None = None
        # Resolves to the return code once the process and all its descendants are gone.
        self.ended = _in_own_thread(lambda: self._wait_and_kill_rest(mark, started_after))

    @property
    def is_alive(self) -> bool:
        return self._child.returncode is None

    @property
    def is_suspended(self) -> bool:
        with suppress(psutil.Error):
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return psutil.Process(self.pid).status() in stopped
        return False

    def send_signal(self, number: signal.Signals) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if self.is_alive:
            descendants.kill_group(self.pid)

    async def events(
        self, launch: Launch, profiles: asyncio.Queue[ProfileRequest]
    ) -> AsyncIterator[TrainerEvent]:
        """Sends the trainer its job, and yields the events that it sends. Raises DecodeError."""
        reader, writer = await asyncio.open_unix_connection(sock=self._socket.dup())

        async def pass_on() -> None:
            while True:
                writer.write(frame(await profiles.get()))

        if self.confinement:
            writer.write(self.confinement.encode())
        writer.write(frame(launch))
        passing_on = asyncio.create_task(pass_on())
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                yield TrainerEvent.FromString(await reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        finally:
            passing_on.cancel()
            writer.close()

    async def output(self) -> AsyncIterator[bytes]:
        """Yields standard output and standard error, in the order written."""
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._child.stdout
        )
        try:
            if self._printed:
                yield self._printed
            while data := await reader.read(READ_BYTES):
                yield data
        finally:
            transport.close()

    def close(self) -> None:
        self._socket.close()

    async def dismiss(self) -> tuple[int, list[str]]:
        """Tells a process that it gets no job. Returns its exit status and its output's lines."""
        self.close()
        output = b"".join([data async for data in self.output()])
        return await asyncio.shield(self.ended), output.decode(errors="replace").splitlines()

    def _wait_and_kill_rest(self, mark: str, started_after: float) -> int:
        status = self._child.wait()
        descendants.kill_descendants([self.pid], mark, started_after)
        return status


class Spawner:
    """Starts trainers, and keeps a guard process that kills them if the agent dies."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], *, confines: bool = False
    ) -> None:
        """If it `confines`, each trainer must be given a `confinement` before its job."""
        self._command, self._confines = command, confines
        self._env = {**env, request.VARIABLE: "1"} if confines else env
        self._mark_prefix = f"{secrets.token_hex(8)}/"
        self._started_after = descendants.earliest_start()
        self._numbers = itertools.count()
        self._alive: set[TrainerProcess] = set()
        self._guard: subprocess.Popen[bytes] | None = None
        self._guarding = asyncio.create_task(self._keep_guard())
        # On macOS, system libraries do not survive a fork.
        self._can_fork = sys.platform == "linux" and launcher.__name__ in command
        self._fork_server: ForkServer | None = None

    @property
    def is_forking(self) -> bool:
        return self._fork_server is not None

    def spawn(self, extra_env: Mapping[str, str]) -> TrainerProcess:
        """Starts a trainer that waits for its job. Raises OSError."""
        command = self._command
        if self._confines and (extra_env or launcher.__name__ not in command):
            # LD_PRELOAD or PYTHONPATH would run the job's code at once, so the gate sets them.
            command, extra_env = [*gate.COMMAND, *command], {}
        mark, (link, theirs) = self._new_mark(), socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                [*command, str(theirs.fileno())],
                env={**self._env, **extra_env, MARK_VARIABLE: mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return self._guarded(TrainerProcess(child, link, mark, self._started_after))

    async def fork(self) -> TrainerProcess | None:
        """Returns a trainer whose imports are done, if `serve_forks` runs and can make one."""
        if not (server := self._fork_server):
            return None
        mark, (link, theirs) = self._new_mark(), socket.socketpair()
        with theirs, ExitStack() as unless_forked:
            unless_forked.enter_context(link)
            if not (child := await server.fork(mark, theirs)):
                return None
            unless_forked.pop_all()
        return self._guarded(TrainerProcess(child, link, mark, self._started_after, server.printed))

    async def serve_forks(self) -> None:
        """Keeps a fork server until it retires or dies. Returns at once where there can be none."""
        if not self._can_fork:
            return
        with suppress(OSError):
            server = ForkServer(self._command, {**self._env, MARK_VARIABLE: self._new_mark()})

            def note_end(ended: asyncio.Future[int]) -> None:
                if (status := ended.result()) == CANNOT_FORK:
                    log.info("A library starts a thread when imported, so no trainer is forked")
                    self._can_fork = False
                elif status:
                    log.warning("The fork server %s", describe_exit(status))
                server.retire()

            _in_own_thread(server.process.wait).add_done_callback(note_end)
            self._fork_server = server
            try:
                await server.retired.wait()
            finally:
                self._fork_server = None
                server.retire()

    async def close(self) -> None:
        """Kills what is left, and dismisses the guard."""
        self._guarding.cancel()
        for process in self._alive:
            process.kill()
        if exits := [process.ended for process in self._alive]:
            await asyncio.wait(exits, timeout=descendants.KILL_TIMEOUT_SECONDS)
        if self._guard:
            guard, self._guard = self._guard, None
            assert guard.stdin
            guard.stdin.close()
            guard.wait()

    def _new_mark(self) -> str:
        """All are of one length, since a forked trainer writes its own over the server's."""
        return f"{self._mark_prefix}{next(self._numbers):012d}/"

    def _guarded(self, process: TrainerProcess) -> TrainerProcess:
        self._alive.add(process)
        self._update_guard()
        process.ended.add_done_callback(lambda _: self._forget(process))
        return process

    def _forget(self, process: TrainerProcess) -> None:
        self._alive.remove(process)
        self._update_guard()

    def _update_guard(self) -> None:
        if self._guard and self._guard.stdin:
            with suppress(BrokenPipeError):  # The next guard gets the list when it starts.
                self._guard.stdin.write(b" ".join(b"%d" % p.pid for p in self._alive) + b"\n")

    async def _keep_guard(self) -> None:
        module = [sys.executable, "-P", "-m", "quadriga.agent.processes.orphan_guard"]
        while True:
            try:
                self._guard = subprocess.Popen(
                    [*module, self._mark_prefix, repr(self._started_after)],
                    env=self._env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
            except OSError as error:
                log.warning("Cannot start the guard process: %s", error)
            else:
                self._update_guard()
                status = await _in_own_thread(self._guard.wait)
                log.warning("The guard process %s. Starting another.", describe_exit(status))
            await asyncio.sleep(GUARD_RESTART_SECONDS)


def describe_exit(status: int) -> str:
    """Describes a return code, in words that complete "The process ..."."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _in_own_thread(wait: Callable[[], int]) -> asyncio.Future[int]:
    """Waits in a new thread, since a whole job would tie up one of asyncio.to_thread's few."""
    result = concurrent.futures.Future[int]()
    result.set_running_or_notify_cancel()  # The wait goes on even if its caller is cancelled.
    threading.Thread(target=lambda: result.set_result(wait()), daemon=True).start()
    return asyncio.wrap_future(result)
