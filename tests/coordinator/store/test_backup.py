import sqlite3
from contextlib import closing

import pytest

from quadriga.coordinator.store.backup import back_up
from quadriga.wire.errors import InputError


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "quadriga.db")) as connection:
        connection.execute("CREATE TABLE alembic_version (version_num)")
    return tmp_path / "quadriga.db"


def test_a_copy_is_for_its_owner_alone_and_never_replaces_a_file(database, tmp_path):
    back_up(database, tmp_path / "copy.db")
    assert (tmp_path / "copy.db").stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="exists already"):
        back_up(database, tmp_path / "copy.db")


def test_a_backup_that_fails_says_why_and_leaves_nothing(database, tmp_path):
    with pytest.raises(InputError, match="There is no database"):
        back_up(tmp_path / "absent.db", tmp_path / "copy.db")
    with pytest.raises(InputError, match="No such file or directory"):
        back_up(database, tmp_path / "absent" / "copy.db")
    database.write_text("")
    with pytest.raises(InputError, match="no such table"):
        back_up(database, tmp_path / "copy.db")
    database.write_text("This is no database, though it is long enough to be one.")
    with pytest.raises(InputError, match="not a database"):
        back_up(database, tmp_path / "copy.db")
    assert list(tmp_path.iterdir()) == [database]
