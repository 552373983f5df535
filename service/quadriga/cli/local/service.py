"""A coordinator and workers on this machine, for the length of one command."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quadriga.cli.calling import given_credentials
from quadriga.cli.local.children import Child
from quadriga.cli.local.home import Home
from quadriga.cli.terminal.follow import note_outages
from quadriga.client import Client
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import NO_CREDENTIALS

ANY_PORT = "127.0.0.1:0"
_TICK_SECONDS = 0.02
_STOP_SECONDS = 60.0


@dataclass(frozen=True)
class LocalDevices:
    platform: str
    workers: int
    per_worker: int


class LocalService:
    """Nothing waits until asked to, so the workers and the coordinator load side by side."""

    def __init__(self, home: Home, http: str = ANY_PORT, checkpoints: str | None = None) -> None:
        self._home = home
        self.address = _free_address()
        arguments = ["coordinator", "--listen", self.address, "--http", http, "--home", home.path]
        if checkpoints:
            arguments += ["--checkpoints", checkpoints]
        self._coordinator = Child("The coordinator", arguments, home.log("coordinator"))
        self._workers: list[Child] = []

    def close(self) -> None:
        self.end_workers()
        self._coordinator.end()

    def start_workers(self, count: int, cpu_devices: int | None, secrets: Sequence[str]) -> None:
        shared: list[object] = ["--coordinator", self.address, "--host", "127.0.0.1"]
        shared += ["--compile-cache", self._home.compile_cache]
        if cpu_devices:
            shared += ["--cpu-devices", cpu_devices]
        for name in secrets:
            shared += ["--secret", name]
        for index in range(count):
            id = f"local-{index}"
            arguments = ["worker", "--id", id, "--home", self._home.worker(index), *shared]
            self._workers.append(Child(f"Worker {id}", arguments, self._home.log(id)))

    def wait_for_coordinator(self, tick: Callable[[], None] = lambda: None) -> str:
        """Returns the address of its /metrics."""
        while not (greeting := self._coordinator.greeting(_TICK_SECONDS)):
            self.check()
            tick()
        return str(greeting["http"])

    def wait_for_workers(self, tick: Callable[[], None]) -> LocalDevices:
        for worker in self._workers:
            while not (greeting := worker.greeting(_TICK_SECONDS)):
                self.check()
                tick()
        assert greeting
        return LocalDevices(greeting["platform"], len(self._workers), greeting["devices"])

    def check(self) -> None:
        for child in (self._coordinator, *self._workers):
            child.check()

    def end_workers(self) -> None:
        """Kills whatever they still run."""
        for worker in self._workers:
            worker.tell_to_leave()
        for worker in self._workers:
            worker.end()

    def stop_workers(self, give_up: Callable[[], bool]) -> None:
        """Lets whatever they still run save first."""
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in self._workers:
            worker.ask_to_stop()
        for worker in self._workers:
            while not worker.has_left(_TICK_SECONDS):
                if give_up() or time.monotonic() > deadline:
                    return


@dataclass(frozen=True)
class Link:
    client: Client
    # False where a home is served only to be read: no job in it can move.
    has_workers: bool = True


@contextlib.contextmanager
def connect(coordinator: str | None, home: Path | None = None) -> Iterator[Link]:
    """A client of `coordinator`; or of the run that is live in `home`; or of `home`, served now."""
    note_outages()
    if home is None:
        # gRPC would log each failed TLS handshake, and bury the sentence that explains it.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        with Client(coordinator, credentials=given_credentials()) as client:
            yield Link(client)
        return
    run_home = existing_home(home, coordinator)
    with run_home.claim() as claim:
        if isinstance(claim, str):
            # A run's coordinator does not come back.
            with Client(claim, credentials=NO_CREDENTIALS, outage_seconds=2) as client:
                yield Link(client)
            return
        with contextlib.closing(LocalService(run_home)) as service:
            service.wait_for_coordinator()
            with Client(service.address, credentials=NO_CREDENTIALS) as client:
                yield Link(client, has_workers=False)


def existing_home(path: Path, coordinator: str | None) -> Home:
    if coordinator:
        raise InputError("--home and --coordinator both say where the jobs are. Give one of them.")
    home = Home.at(path)
    home.check_has_jobs()
    home.create()
    return home


def _free_address() -> str:
    # Chosen here and not by the coordinator, so that the workers need not wait to learn it.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
