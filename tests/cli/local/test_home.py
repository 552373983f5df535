from pathlib import Path

import pytest

from quadriga.cli.local import home as home_module
from quadriga.cli.local.home import Home, HomeLock
from quadriga.wire.bundles import files
from quadriga.wire.errors import InputError
from tests.support.files import write_files


def test_each_job_folder_has_a_default_home_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first, again, other = (Home.default_for(tmp_path / n) for n in ("a/job", "a/job/.", "b/job"))
    assert first == again != other
    assert first.path.parent == tmp_path / ".quadriga/runs"


def test_a_home_inside_the_job_folder_stays_out_of_later_bundles(tmp_path):
    write_files(tmp_path, {"task.py": ""})
    Home.at(tmp_path / "first").create()
    write_files(tmp_path, {"first/checkpoints/weights": ""})
    assert list(files.select(tmp_path)) == ["task.py"]


def test_a_home_that_is_the_job_folder_leaves_the_jobs_files_alone(tmp_path):
    home = Home.at(write_files(tmp_path, {"task.py": ""}))
    home.create()
    write_files(tmp_path, dict.fromkeys(["checkpoints/a", "logs/a", "quadriga.db-wal"], ""))
    assert list(files.select(tmp_path, exclude=home.contents)) == ["task.py"]


def test_a_second_lock_gets_the_live_address_and_never_a_stale_one(tmp_path, monkeypatch):
    monkeypatch.setattr(home_module, "_LOCK_WAIT_SECONDS", 0.1)
    home = Home.at(write_files(tmp_path, {"run.lock": "left by a killed run"}))
    with home.lock() as first:
        with pytest.raises(InputError, match="Another quadriga command"), home.lock():
            pass
        with first.publishing("127.0.0.1:1234"), home.lock() as second:
            assert second == "127.0.0.1:1234"
    with home.lock() as third:
        assert isinstance(third, HomeLock)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_when_the_address_is_published():
    with Path("/dev/full").open("w") as lock:
        publishing = HomeLock(lock).publishing("127.0.0.1:1234")
        with pytest.raises(InputError, match="No space left on device"), publishing:
            pass
