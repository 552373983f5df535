"""The `tokens` commands, and `whoami`."""

from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.connection import connect
from quadriga.cli.credentials import given_credentials, with_credentials
from quadriga.cli.options import AsJson, Coordinator
from quadriga.cli.terminal.job_text import local_time
from quadriga.cli.terminal.output import note, show, show_json, show_result, table
from quadriga.client import NotFoundError, TokenStatus
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CA_FILE, TOKEN_FILE, write_private

app = typer.Typer(help="Create, list and revoke tokens, as an admin.", no_args_is_help=True)


@app.command()
@with_credentials
def create(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="Its holder. The same name owns the same jobs.")
    ],
    role: Annotated[
        str, typer.Option("--role", metavar="ROLE", help="viewer, user, admin or worker.")
    ] = "user",
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write a credentials folder instead of printing."),
    ] = None,
    coordinator: Coordinator = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    if out:
        _prepare(out)
    with connect(coordinator) as service:
        token, status = service.client.create_token(name, role)
    if out:
        write_private(out / TOKEN_FILE, token)
    place = f" It is in {out}." if out else ""
    note(f"Created token {status.id} for {status.name}, with the role {status.role}.{place}")
    if as_json:
        show_json(vars(status) | {"token": None if out else token})
    elif not out:
        show(token)


@app.command("list")
@with_credentials
def list_tokens(coordinator: Coordinator = None, as_json: AsJson = False) -> None:
    """List tokens, oldest first."""
    with connect(coordinator) as service:
        show_result(service.client.tokens(), as_json, _table)


@app.command()
@with_credentials
def revoke(
    which: Annotated[
        str,
        typer.Argument(metavar="ID|NAME", help="One token's id, or a name, for all its tokens."),
    ],
    coordinator: Coordinator = None,
    as_json: AsJson = False,
) -> None:
    """Refuse a token from now on, and end its open calls. Its jobs go on."""
    with connect(coordinator) as service:
        client = service.client
        if not (chosen := [t for t in client.tokens() if which in (t.id, t.name)]):
            raise NotFoundError("No token has that id or name. See `quadriga tokens list`.")
        # The caller's own token goes last, since revoking the others needs it.
        own = client.whoami()
        chosen.sort(key=lambda token: token == own)
        show_result([client.revoke_token(token.id) for token in chosen], as_json, _table)


def whoami(coordinator: Coordinator = None, as_json: AsJson = False) -> None:
    """Show the name and the role that the coordinator knows you by."""
    with connect(coordinator) as service:
        token = service.client.whoami()
    if as_json:
        show_json(token)
    elif token:
        show(f"{token.name}, with the role {token.role} (token {token.id})")
    else:
        show("This coordinator checks no tokens: whoever it serves may do everything.")


def _prepare(folder: Path) -> None:
    """Checks the output folder first, since a token that cannot be written is lost."""
    try:
        if (folder / TOKEN_FILE).exists():
            raise InputError(f"{folder / TOKEN_FILE} exists. Remove it, or give another --out.")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if ca := given_credentials().ca:
            write_private(folder / CA_FILE, ca)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Give another.") from None


def _table(tokens: list[TokenStatus]) -> str:
    return table([("ID", "NAME", "ROLE", "CREATED", "REVOKED"), *map(_row, tokens)])


def _row(token: TokenStatus) -> tuple[str, ...]:
    revoked = local_time(token.revoke_time) if token.revoke_time else "-"
    return token.id, token.name, token.role, local_time(token.create_time), revoked
