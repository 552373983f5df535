"""Connects a command to the coordinator that its --coordinator or --home option names."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quadriga.cli.credentials import given_credentials
from quadriga.cli.local.home import Home
from quadriga.cli.local.service import LocalService
from quadriga.cli.terminal.watch import note_outages
from quadriga.client import Client
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import NO_CREDENTIALS


@dataclass(frozen=True)
class ServiceHandle:
    client: Client
    # False if the coordinator was started only to read a home, whose jobs then cannot advance.
    has_workers: bool = True


@contextlib.contextmanager
def connect(coordinator: str | None, home: Path | None = None) -> Iterator[ServiceHandle]:
    """Connects to `coordinator`, or to the run that is live in `home`, or else serves `home`."""
    note_outages()
    if home is None:
        # gRPC would log each failed TLS handshake, and bury the sentence that explains it.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        with Client(coordinator, credentials=given_credentials()) as client:
            yield ServiceHandle(client)
        return
    run_home = existing_home(home, coordinator)
    with run_home.lock() as lock:
        if isinstance(lock, str):
            # Nobody restarts a run's coordinator, so a long wait for it would be in vain.
            with Client(lock, credentials=NO_CREDENTIALS, outage_seconds=2) as client:
                yield ServiceHandle(client)
            return
        with contextlib.closing(LocalService(run_home)) as service:
            service.wait_for_coordinator()
            with Client(service.address, credentials=NO_CREDENTIALS) as client:
                yield ServiceHandle(client, has_workers=False)


def existing_home(path: Path, coordinator: str | None) -> Home:
    if coordinator:
        raise InputError("--home and --coordinator both say where the jobs are. Give one of them.")
    home = Home.at(path)
    home.check_has_jobs()
    home.create()
    return home
