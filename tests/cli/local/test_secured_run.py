import dataclasses
import errno
import fcntl
import os

import pytest

from quadriga.cli.local.home import Home, HomeLock
from quadriga.cli.local.secured_run import SecuredRun
from quadriga.wire.errors import InputError


def test_a_run_on_another_machine_holds_its_home_without_a_lock_until_it_falls_silent(tmp_path):
    run = SecuredRun(tmp_path, "7", "another-node", "abcd", grpc="10.0.0.5:40000")
    run.publish()
    run.folder.mkdir()
    with Home(tmp_path).lock() as lock:
        assert lock == run.grpc

    os.utime(tmp_path / "slurm/live.json", (0, 0))
    with Home(tmp_path).lock() as lock:
        assert isinstance(lock, HomeLock)
    assert not list((tmp_path / "slurm").iterdir())


def test_a_killed_run_of_this_machine_holds_nothing(tmp_path):
    with SecuredRun.claiming(tmp_path, "7") as run:
        dataclasses.replace(run, grpc="10.0.0.5:40000").publish()
        with Home(tmp_path).lock() as lock:
            assert isinstance(lock, HomeLock)


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(InputError, match="mounted with `flock`"), Home(tmp_path).lock():
        pass
