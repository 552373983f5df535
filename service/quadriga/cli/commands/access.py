"""The commands that manage access to a cluster: `secure`, `tokens` and `whoami`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.connection import Cluster, with_target_options
from quadriga.cli.options import AsJson
from quadriga.cli.terminal.job_text import local_time
from quadriga.cli.terminal.output import note, show, show_json, show_result, table
from quadriga.client import GrantStatus, NotFoundError, TokenStatus
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CA_FILE, TOKEN_FILE, write_private

tokens = typer.Typer(help="Create, list and revoke tokens, as an admin.", no_args_is_help=True)

_USES = (
    ("coordinator", "quadriga coordinator --credentials FOLDER"),
    ("worker", "quadriga worker --credentials FOLDER, on every worker"),
    ("admin", "export QUADRIGA_CREDENTIALS=FOLDER, then: quadriga tokens create NAME --out DIR"),
    ("user", "submits jobs"),
    ("viewer", "Prometheus and the web page"),
    ("authority", "signs certificates: keep it off the cluster"),
)


def secure(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Gets a folder for each role.")],
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host", metavar="NAME", help="A name or address of the coordinator. Repeatable."
        ),
    ] = None,
    renew: Annotated[
        bool, typer.Option("--renew", help="Sign the certificates again, with the same CA.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a cluster's certificates and first tokens. Keys and tokens that exist are kept."""
    # Imported here so that client commands do not pay for cryptography.
    from quadriga.coordinator.access import folders

    result = folders.secure(folder.expanduser(), hosts or (), datetime.now(UTC), renew=renew)
    if as_json:
        written = [str(file) for file in result.written]
        show_json({"hosts": result.hosts, "expiry": result.expiry.timestamp(), "written": written})
        return
    if any(file.name == folders.CA_KEY_FILE for file in result.written):
        show(table((folder / name, use) for name, use in _USES))
    elif result.written:
        show("\n".join(f"Wrote {file}" for file in result.written))
        show("Copy these to where they are used. A coordinator or worker reads them as it starts.")
    else:
        show(f"{folder} is complete, so nothing was changed.")
    show(f"The certificate is for {', '.join(result.hosts)}, until {result.expiry:%Y-%m-%d}.")


@tokens.command()
@with_target_options
def create(
    target: Cluster,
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
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    if out:
        _prepare(out, target)
    with target.connect() as client:
        token, status = client.create_token(name, role)
    if out:
        write_private(out / TOKEN_FILE, token)
    place = f" It is in {out}." if out else ""
    note(f"Created token {status.id} for {status.name}, with the role {status.role}.{place}")
    if as_json:
        show_json(vars(status) | {"token": None if out else token})
    elif not out:
        show(token)


@tokens.command("list")
@with_target_options
def list_tokens(target: Cluster, as_json: AsJson = False) -> None:
    """List tokens, oldest first."""
    with target.connect() as client:
        show_result(client.tokens(), as_json, _table)


@tokens.command()
@with_target_options
def revoke(
    target: Cluster,
    which: Annotated[
        str,
        typer.Argument(metavar="ID|NAME", help="One token's id, or a name, for all its tokens."),
    ],
    as_json: AsJson = False,
) -> None:
    """Refuse a token from now on, and end its open calls. Its jobs go on."""
    with target.connect() as client:
        if not (chosen := [t for t in client.tokens() if which in (t.id, t.name)]):
            raise NotFoundError("No token has that id or name. See `quadriga tokens list`.")
        # The caller's own token goes last, since revoking the others needs it.
        own = client.whoami()
        chosen.sort(key=lambda token: token == own)
        show_result([client.revoke_token(token.id) for token in chosen], as_json, _table)


def whoami(target: Cluster, as_json: AsJson = False) -> None:
    """Show the name and the role that the coordinator knows you by, and your grants."""
    with target.connect() as client:
        token, grant = client.whoami(), None
        if token and token.role == "user":
            own = (grant for grant in client.grants() if grant.user == token.name)
            grant = next(own, GrantStatus(token.name, 0, []))
    if as_json:
        show_json(vars(token) | {"grant": vars(grant)} if grant else token)
    elif token:
        show(f"{token.name}, with the role {token.role} (token {token.id})")
        if grant:
            secrets = ", ".join(grant.secrets) or "none"
            show(f"Highest priority: {grant.priority}. Secrets: {secrets}.")
    else:
        show("This coordinator checks no tokens: whoever it serves may do everything.")


def _prepare(folder: Path, target: Cluster) -> None:
    """Checks the output folder first, since a token that cannot be written is lost."""
    try:
        if (folder / TOKEN_FILE).exists():
            raise InputError(f"{folder / TOKEN_FILE} exists. Remove it, or give another --out.")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if ca := target.read_credentials().ca:
            write_private(folder / CA_FILE, ca)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Give another.") from None


def _table(statuses: list[TokenStatus]) -> str:
    rows = [("ID", "NAME", "ROLE", "CREATED", "REVOKED")]
    for token in statuses:
        created, revoked = local_time(token.create_time), local_time(token.revoke_time)
        rows.append((token.id, token.name, token.role, created, revoked or "-"))
    return table(rows)
