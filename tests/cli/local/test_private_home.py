import os
import stat

import pytest

from quadriga.cli.local.home import Home
from quadriga.coordinator.access import owner
from quadriga.wire.errors import InputError
from tests.support.files import write_files
from tests.support.infrastructure.other_users import ANN, BOB, needs_root, readable_by

STORED = ["quadriga.db", "quadriga.db-wal", "logs/a.log", "checkpoints/j/a", "compile-cache/a"]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_home_is_private_and_so_is_the_list_of_default_homes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    home = Home.default_for(tmp_path / "job")
    home.create()
    assert mode(home.path) == mode(home.path.parent) == 0o700


@needs_root
def test_a_home_that_everyone_could_read_is_closed_when_it_is_opened(tmp_path):
    home = write_files(tmp_path / "home", dict.fromkeys([*STORED, ".gitignore"], "x"))
    assert len(readable_by(BOB, tmp_path)) == len(STORED) + 1
    Home.at(home).create()
    assert readable_by(BOB, tmp_path) == []
    assert mode(home) == 0o700


@needs_root
@pytest.mark.parametrize("is_old", [False, True])
def test_in_the_jobs_folder_only_the_homes_own_entries_are_closed(tmp_path, is_old):
    folder = write_files(tmp_path / "job", dict.fromkeys(["task.py", *STORED * is_old], "x"))
    home = Home.at(folder)
    home.create()
    owner.make_database_private(folder / "quadriga.db")
    with home.lock():
        write_files(folder, dict.fromkeys(["checkpoints/k/a", "compile-cache/b", "workers/a"], "x"))
    assert readable_by(BOB, tmp_path) == ["job/task.py"]


def test_a_folder_for_everyone_and_a_links_target_are_left_open(tmp_path):
    scratch, disk = tmp_path / "scratch", tmp_path / "disk"
    for folder in (scratch, disk):
        folder.mkdir()
    scratch.chmod(0o1777)
    (scratch / "checkpoints").symlink_to(disk)
    Home.at(scratch).create()
    assert (mode(scratch), mode(disk), mode(scratch / "logs")) == (0o1777, 0o755, 0o700)


@pytest.mark.parametrize(
    ("before", "serves_other_users", "is_kept"),
    [(0o2775, True, True), (0o777, True, True), (0o775, True, False), (0o777, False, False)],
)
def test_checkpoints_stay_open_only_where_other_accounts_were_let_in(
    tmp_path, before, serves_other_users, is_kept
):
    home = write_files(tmp_path / "home", dict.fromkeys(STORED, "x"))
    (home / "checkpoints").chmod(before)
    Home.at(home).make_private(serves_other_users=serves_other_users)
    expected = (0o755, before) if is_kept else (0o700, 0o700)
    assert (mode(home), mode(home / "checkpoints")) == expected
    assert mode(home / "quadriga.db") == 0o600


@needs_root
@pytest.mark.parametrize("name", ["", "quadriga.db", "compile-cache"])
def test_what_another_user_owns_is_refused_and_left_as_it_is(tmp_path, name):
    home = write_files(tmp_path / "home", dict.fromkeys(STORED, "x"))
    os.chown(home / name, ANN, ANN)
    before = mode(home / name)
    with pytest.raises(InputError, match=f"{home / name} belongs to the user {ANN}"):
        Home.at(home).create()
    assert mode(home / name) == before
