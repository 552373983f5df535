"""The options that say which coordinator a command calls, and the connection to it."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from quadriga.cli.local.home import Home
from quadriga.cli.local.service import LocalService
from quadriga.cli.terminal.continuing import as_options
from quadriga.cli.terminal.watch import note_outages
from quadriga.client import Client
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import NO_CREDENTIALS, Credentials, find_credentials


class ServiceClient(Client):
    # False if the coordinator was started only to read a home, whose jobs then cannot advance.
    has_workers = True


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A coordinator to call. `with_target_options` turns the fields into a command's options."""

    coordinator: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The coordinator, or several with commas. Default: QUADRIGA_COORDINATOR, or else "
            "127.0.0.1:7460.",
        ),
    ] = None
    credentials: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Holds your token and ca.crt. Default: QUADRIGA_CREDENTIALS."
        ),
    ] = None
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Your token. Default: QUADRIGA_TOKEN, which `ps` does not show."
        ),
    ] = None
    ca: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The cluster's ca.crt. Default: QUADRIGA_CA."),
    ] = None

    def options(self) -> list[str]:
        """The words that make another command call the same coordinator. A token is not shown."""
        given = {"--coordinator": self.coordinator, "--credentials": self.credentials}
        return as_options(given | {"--ca": self.ca})

    def read_credentials(self) -> Credentials:
        return find_credentials(self.credentials, self.token, self.ca)

    def connect(self) -> contextlib.AbstractContextManager[ServiceClient]:
        note_outages()
        # gRPC would log each failed TLS handshake, and bury the sentence that explains it.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        return ServiceClient(self.coordinator, credentials=self.read_credentials())


@dataclass(frozen=True, kw_only=True)
class ClusterOrHome(Cluster):
    home: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Use the jobs that `quadriga run` keeps in this folder."),
    ] = None

    def connect(self) -> contextlib.AbstractContextManager[ServiceClient]:
        run_home = self.open_home()
        return _connect_to_home(run_home) if run_home else super().connect()

    def open_home(self) -> Home | None:
        if not self.home:
            return None
        if self.coordinator:
            raise InputError(
                "--home and --coordinator both say where the jobs are. Give one of them."
            )
        home = Home.at(self.home)
        home.check_has_jobs()
        home.create()
        return home


def with_target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a parameter `target`, if there is one, by an option for each field of its type."""
    parameters = dict(inspect.signature(command).parameters)
    if not (target := parameters.pop("target", None)):
        return command
    options = inspect.signature(target.annotation).parameters
    parameters |= options

    @functools.wraps(command)
    def run(**given: Any) -> None:
        chosen = target.annotation(**{name: given.pop(name) for name in options})
        command(target=chosen, **given)

    # Typer finds the options through both the signature and the annotations.
    run.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run


@contextlib.contextmanager
def _connect_to_home(home: Home) -> Iterator[ServiceClient]:
    """Connects to the run that is live in `home`, or else starts a coordinator for it."""
    note_outages()
    with home.lock() as lock:
        if isinstance(lock, str):
            # Nobody restarts a run's coordinator, so a long wait for it would be in vain.
            with ServiceClient(lock, credentials=home.credentials(), outage_seconds=2) as client:
                yield client
            return
        with contextlib.closing(LocalService(home)) as service:
            service.wait_for_coordinator()
            with ServiceClient(service.address, credentials=NO_CREDENTIALS) as client:
                client.has_workers = False
                yield client
