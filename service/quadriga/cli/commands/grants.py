"""The `grants` commands, which let a user take a higher priority or name a secret."""

from typing import Annotated

import typer

from quadriga.cli.connection import Cluster, with_target_options
from quadriga.cli.options import AsJson
from quadriga.cli.terminal.output import show_result, table
from quadriga.client import GrantStatus
from quadriga.wire.errors import InputError

grants = typer.Typer(help="Grant users priorities and secrets, as an admin.", no_args_is_help=True)

User = Annotated[str, typer.Argument(metavar="USER", help="The name on their token.")]
Secrets = Annotated[
    list[str] | None, typer.Option("--secret", metavar="NAME", help="A secret. Repeatable.")
]


@grants.command()
@with_target_options
def add(
    target: Cluster,
    user: User,
    priority: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=2**31 - 1, help="The highest that they may take."),
    ] = None,
    secrets: Secrets = None,
    as_json: AsJson = False,
) -> None:
    """Let a user's jobs take a priority above 0, or name secrets."""
    with target.connect() as client:
        show_result(client.grant(user, priority=priority, secrets=secrets or ()), as_json, _row)


@grants.command()
@with_target_options
def revoke(
    target: Cluster,
    user: User,
    priority: Annotated[bool, typer.Option("--priority", help="Their priority.")] = False,
    secrets: Secrets = None,
    as_json: AsJson = False,
) -> None:
    """Take grants back. Without an option, all of the user's."""
    with target.connect() as client:
        held = [name for grant in client.grants() if grant.user == user for name in grant.secrets]
        # A mistyped name must not pass for a revocation.
        if unknown := [name.partition("=")[0] for name in secrets or () if name not in held]:
            raise InputError(f"{user} has no grant for {unknown[0]}. See `quadriga grants list`.")
        left = client.revoke_grant(user, priority=priority, secrets=secrets or ())
    show_result(left, as_json, _row)


@grants.command("list")
@with_target_options
def list_grants(target: Cluster, as_json: AsJson = False) -> None:
    """List the users who have grants."""
    with target.connect() as client:
        show_result(client.grants(), as_json, _table)


def _row(grant: GrantStatus) -> str:
    return _table([grant])


def _table(statuses: list[GrantStatus]) -> str:
    rows = [(s.user, str(s.priority), ", ".join(s.secrets) or "-") for s in statuses]
    return table([("USER", "PRIORITY", "SECRETS"), *rows])
