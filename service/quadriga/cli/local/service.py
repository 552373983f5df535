"""Runs a coordinator and workers as child processes, for the length of one command."""

import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, Protocol

from quadriga.cli.children import PYTHON_MODULE, Child, ChildDiedError
from quadriga.cli.local.home import Home
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CREDENTIAL_VARIABLES, NO_CREDENTIALS, Credentials

ANY_PORT = "127.0.0.1:0"
_TICK_SECONDS = 0.02
_STOP_SECONDS = 60.0


@dataclass(frozen=True)
class LocalDevices:
    platform: str
    workers: int
    per_worker: int
    are_chosen: bool = True
    """Whether the user asked for a number of CPU devices, or for several workers."""
    hosts: int = 1
    by_kind: tuple[tuple[int, ...], ...] = ()
    """Each worker's count by kind of device, if they may differ. `per_worker` is the most."""

    @property
    def total(self) -> int:
        return sum(map(sum, self.by_kind)) or self.workers * self.per_worker


class Service(Protocol):
    """A coordinator and its workers: `LocalService`, or one that spans a Slurm allocation."""

    address: str
    credentials: Credentials

    def wait_for_coordinator(self, tick: Callable[[], None]) -> str | None: ...

    def start_workers(
        self, count: int | None, cpu_devices: int | None, secrets: Sequence[str]
    ) -> None: ...

    def wait_for_workers(self, tick: Callable[[], None]) -> LocalDevices: ...

    def check(self) -> None: ...

    def stop_workers(self, give_up: Callable[[], bool]) -> None: ...

    def end_workers(self) -> None: ...

    def close(self) -> None: ...


class Server(Child):
    """A coordinator or a worker, whose output goes to a log file."""

    def __init__(self, title: str, arguments: Sequence[object], log: Path) -> None:
        self._title, self._log = title, log
        # A home's jobs are in the home, whatever cluster the user works with otherwise.
        hidden = ("QUADRIGA_DATABASE", *CREDENTIAL_VARIABLES)
        with log.open("ab") as log_file:
            self._log_start = log_file.tell()
            super().__init__(
                [*PYTHON_MODULE, "quadriga.cli", *arguments],
                env={k: v for k, v in os.environ.items() if k not in hidden},
                stdin=DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,  # Ctrl-C is for the parent, which stops things in order.
            )

    def wait_until_ready(self, *ticks: Callable[[], None]) -> dict[str, Any]:
        """Returns what the command's --json would print once it serves."""
        while not select.select([self.channel], [], [], _TICK_SECONDS)[0]:
            for tick in ticks:
                tick()
        message = next(self.messages(), {})
        if "result" not in message:
            raise self._explain_exit(message)
        return dict(message["result"])

    def check(self) -> None:
        """Raises an error that says why, if the process has ended."""
        if self.poll() is not None:
            raise self._explain_exit([{}, *self.messages()][-1])

    def _explain_exit(self, last_message: dict[str, Any]) -> Exception:
        if (status := self.wait()) < 0:
            name = signal.Signals(-status).name
            return ChildDiedError(f"{self._title} was killed by {name}. Its log: {self._log}")
        if not shutil.disk_usage(self._log).free:  # Then the log cannot say why it ended.
            return InputError(
                f"{self._title} has ended, and the disk that holds {self._log.parent} is full. "
                "Free some space, or give another --home."
            )
        if "error" in last_message:
            return InputError(last_message["error"])
        with self._log.open("rb") as log_file:
            log_file.seek(self._log_start)
            last_line = log_file.read().decode(errors="replace").strip().rpartition("\n")[2]
        return ChildDiedError(
            f"{self._title} ended with status {status}, saying {last_line!r}. Its log: {self._log}"
        )


class LocalService:
    """Starts its processes without waiting for them, so that they load side by side."""

    def __init__(self, home: Home, http: str = ANY_PORT, checkpoints: str | None = None) -> None:
        self._home = home
        self.address, self.credentials = _free_address(), NO_CREDENTIALS
        arguments = ["coordinator", "--listen", self.address, "--http", http, "--home", home.path]
        if checkpoints:
            arguments += ["--checkpoints", checkpoints]
        self._coordinator = Server("The coordinator", arguments, home.log("coordinator"))
        self._workers: list[Server] = []
        self._are_devices_chosen = False

    def close(self) -> None:
        self.end_workers()
        self._coordinator.close()

    def start_workers(
        self, count: int | None, cpu_devices: int | None, secrets: Sequence[str]
    ) -> None:
        count = count or 1
        self._are_devices_chosen = bool(cpu_devices) or count > 1
        for index in range(count):
            id = f"local-{index}"
            arguments = worker_arguments(self._home, id, index, self.address, cpu_devices, secrets)
            arguments += ["--host", "127.0.0.1"]
            self._workers.append(Server(f"Worker {id}", arguments, self._home.log(id)))

    def wait_for_coordinator(self, tick: Callable[[], None] = lambda: None) -> str:
        """Returns the address of its /metrics."""
        return str(self._coordinator.wait_until_ready(self.check, tick)["http"])

    def wait_for_workers(self, tick: Callable[[], None]) -> LocalDevices:
        *_, last = [worker.wait_until_ready(self.check, tick) for worker in self._workers]
        return LocalDevices(
            last["platform"], len(self._workers), last["devices"], self._are_devices_chosen
        )

    def check(self) -> None:
        for child in (self._coordinator, *self._workers):
            child.check()

    def end_workers(self) -> None:
        """Ends the workers at once, which kills their trainers."""
        for worker in self._workers:
            worker.hang_up()
        for worker in self._workers:
            worker.close()

    def stop_workers(self, give_up: Callable[[], bool]) -> None:
        """Ends the workers once their trainers have saved."""
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers:
            while not worker.has_ended(_TICK_SECONDS):
                if give_up() or time.monotonic() > deadline:
                    return


def worker_arguments(
    home: Home, id: str, index: int, address: str, cpu_devices: int | None, secrets: Sequence[str]
) -> list[object]:
    arguments: list[object] = ["worker", "--id", id, "--home", home.worker(index)]
    arguments += ["--coordinator", address, "--compile-cache", home.compile_cache]
    if cpu_devices:
        arguments += ["--cpu-devices", cpu_devices]
    for name in secrets:
        arguments += ["--secret", name]
    return arguments


def _free_address() -> str:
    # Chosen here and not by the coordinator, so that the workers need not wait to learn it.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
