"""Gives the client commands their options --credentials, --token and --ca."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from quadriga.wire.security.credentials import Credentials, find_credentials

_given = contextvars.ContextVar[dict[str, Any]]("given")


def _options(
    *,
    credentials: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Holds your token and ca.crt. Default: QUADRIGA_CREDENTIALS."
        ),
    ] = None,
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Your token. Default: QUADRIGA_TOKEN, which `ps` does not show."
        ),
    ] = None,
    ca: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The cluster's ca.crt. Default: QUADRIGA_CA."),
    ] = None,
) -> None:
    """Declares the options. Only its signature is used."""


def with_credentials(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the three options to a command. `given_credentials` reads their values."""

    @functools.wraps(command)
    def run(*, credentials: Path | None, token: str | None, ca: Path | None, **own: Any) -> None:
        _given.set({"folder": credentials, "token": token, "ca": ca})
        command(**own)

    parameters = [
        parameter
        for function in (command, _options)
        for parameter in inspect.signature(function, eval_str=True).parameters.values()
    ]
    # Typer finds the options through both the signature and the annotations.
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def given_credentials() -> Credentials:
    """Returns the credentials from the options, or else the environment. Raises InputError."""
    return find_credentials(**_given.get({}))
