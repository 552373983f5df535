"""The `coordinator` and `backup` commands."""

import os
from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.local.home import Home
from quadriga.cli.options import HttpAddress
from quadriga.cli.terminal.output import show_json
from quadriga.wire.errors import InputError
from quadriga.wire.parent import Parent

_DEFAULT_HOME = Path("~/.quadriga/coordinator")

CoordinatorHome = Annotated[
    Path, typer.Option(metavar="DIR", help="Holds the default database and checkpoints.")
]
Database = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="QUADRIGA_DATABASE",
        help="postgresql://... or sqlite:///... Default: SQLite in the home folder.",
    ),
]


def coordinator(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve gRPC. Port 0 is a free one.")
    ] = "127.0.0.1:7460",
    http: HttpAddress = "127.0.0.1:7461",
    home: CoordinatorHome = _DEFAULT_HOME,
    database: Database = None,
    checkpoints: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="A folder, gs:// or s3:// that every worker reaches. Default: HOME/checkpoints.",
        ),
    ] = None,
    worker_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Silence after which a worker counts as lost.")
    ] = 20.0,
    quotas: Annotated[
        list[str] | None,
        typer.Option(
            "--quota",
            metavar="[USER=]N",
            help="The most devices that a user holds at once. Without USER, everyone not named. "
            "Repeatable.",
        ),
    ] = None,
    half_life_hours: Annotated[
        float,
        typer.Option(
            metavar="HOURS",
            help="For fair shares: the time in which past use of devices loses half its weight.",
        ),
    ] = 24.0,
    max_queued: Annotated[
        int | None, typer.Option(metavar="N", help="Queued jobs for each user. Default: 20,000.")
    ] = None,
    retention_days: Annotated[
        float | None,
        typer.Option(
            metavar="DAYS",
            help="Drop a job's log, history and bundle this long after its end. Default: never.",
        ),
    ] = None,
    credentials: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            envvar="QUADRIGA_CREDENTIALS",
            help="The coordinator's folder from `quadriga secure`. Turns on TLS and tokens.",
        ),
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure",
            help="Serve everyone, beyond loopback too, without credentials: anyone can run code "
            "on the workers.",
        ),
    ] = False,
    personal: Annotated[bool, typer.Option("--personal", hidden=True)] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the bound addresses as one line of JSON.")
    ] = False,
) -> None:
    """Run the coordinator, which queues jobs and places them on workers."""
    # Imported here so that client commands do not pay for SQLAlchemy.
    from quadriga.coordinator.server import run
    from quadriga.coordinator.settings import parse_policy, parse_settings
    from quadriga.coordinator.web.open_pages import OpenPages

    def on_serving(addresses: dict[str, str]) -> None:
        parent.send(result=addresses)
        if as_json:
            show_json(addresses)

    def end_with_parent() -> None:
        open_pages.close(Home.at(home).command("ui"))
        os._exit(0)

    parent, open_pages = Parent(), OpenPages()
    parent.watch(end_with_parent)
    try:
        settings = parse_settings(
            listen=listen,
            http=http,
            home=home,
            database=database,
            checkpoints=checkpoints,
            worker_timeout_seconds=worker_timeout,
            insecure=insecure,
            credentials=credentials,
            personal=personal,
            policy=parse_policy(
                quotas=quotas or (),
                max_queued_jobs=max_queued,
                retention_days=retention_days,
                half_life_hours=half_life_hours,
            ),
        )
        own_home = Home.at(home)
        stored = (settings.sqlite_file, Path(settings.checkpoint_root))
        if any(path and path.is_relative_to(own_home.path) for path in stored):
            own_home.make_private(serves_other_users=not settings.has_one_user)
        run(settings, on_serving, open_pages if settings.is_private else None)
    except InputError as error:
        parent.send(error=str(error))
        raise


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The copy, which must be new.")],
    home: CoordinatorHome = _DEFAULT_HOME,
    database: Database = None,
) -> None:
    """Copy a coordinator's SQLite database, on its own host and while it runs."""
    from quadriga.coordinator.store.backup import back_up
    from quadriga.coordinator.store.engine import database_url, is_sqlite

    url = database_url(database, home)
    if not is_sqlite(url):
        raise InputError("The database is PostgreSQL. Back it up with pg_dump --format=custom.")
    back_up(Path(str(url.database)), file.expanduser())
    typer.echo(f"Copied {url.database} to {file}. Checkpoints are not in it.")
