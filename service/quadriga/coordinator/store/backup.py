"""Copies a SQLite database while a coordinator writes to it."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from quadriga.wire.errors import InputError


def back_up(database: Path, destination: Path) -> None:
    """Writes a consistent snapshot, which appears whole or not at all. Raises InputError."""
    if not database.is_file():
        raise InputError(
            f"There is no database {database}. Give the coordinator's --home or --database."
        )
    if destination.exists():
        raise InputError(f"{destination} exists already. Name a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=destination.parent) as folder:
            partial = Path(folder, "partial.db")
            partial.touch(mode=0o600)
            # Without the mode, a database that has just gone away would be made anew, empty.
            source = f"{database.absolute().as_uri()}?mode=rw"
            with closing(sqlite3.connect(source, uri=True)) as connection:
                connection.execute("SELECT 1 FROM alembic_version")  # An empty file is no backup.
                connection.execute("VACUUM INTO ?", [str(partial)])
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.rename(destination)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror}.") from None
    except sqlite3.Error as error:
        raise InputError(f"Cannot copy {database} to {destination}: {error}.") from None
