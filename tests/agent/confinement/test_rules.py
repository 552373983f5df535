"""What a process can do once it has confined itself, on kernels and accounts of each kind."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from quadriga.agent.attempts.separation import owner_folder_name
from quadriga.agent.confinement import landlock, support, user_home
from quadriga.agent.confinement.request import Request
from quadriga.agent.confinement.rules import beneath
from quadriga.agent.settings import Settings
from quadriga.v1.trainer_pb2 import Assignment
from quadriga.wire.errors import InputError
from tests.support.infrastructure.other_users import ANN, as_user, needs_root

PROGRAM = """
import json, os, socket, sys
from quadriga.agent.confinement import gate, request
fields, tries = map(json.loads, sys.argv[1:])
agent, trainer = socket.socketpair()
agent.sendall(request.Request(**fields).encode())
gate.enter(trainer.fileno())
for name, code in tries.items():
    try:
        exec(code)
        print(name, flush=True)
    except OSError:
        pass
"""


def kernel_abi():
    try:
        return landlock.abi()
    except OSError:
        return 0


needs_landlock = pytest.mark.skipif(kernel_abi() < landlock.SCOPES_ABI, reason="needs Linux 6.12")


@pytest.fixture
def host():
    """A folder that another account can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        for file in ("own/x", "account/x", "secret/x", "shared/data/x", "shared/jobs/other/x"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).touch()
        yield folder


def what_works(host, tries, *, uid=None, **fields):
    own = str(host / "own")
    request = {"abi": kernel_abi(), "has_own_mounts": False, "home": own, "temporary": own}
    request |= {"hidden": [str(host / "secret")], "checkpoints": str(host / "shared/jobs/mine")}
    command = [sys.executable, "-P", "-c", PROGRAM, json.dumps(request | fields), json.dumps(tries)]
    done = subprocess.run(
        as_user(uid, command) if uid else command,
        cwd=host,
        env=os.environ | {"HOME": str(host / "account")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines())


@needs_landlock
@pytest.mark.parametrize(
    ("abi", "left_open"), [(1, {"truncate", "signal"}), (3, {"signal"}), (6, set())]
)
def test_an_older_kernel_denies_all_but_what_the_worker_reports(host, abi, left_open):
    tries = {
        "save": "open('shared/jobs/mine/x', 'w')",
        "read": "open('secret/x')",
        "write": "open('shared/jobs/other/x', 'a')",
        "truncate": "os.truncate('shared/jobs/other/x', 0)",
        "signal": "os.kill(os.getppid(), 0)",
    }
    assert what_works(host, tries, abi=abi) == {"save", *left_open}
    assert {name for name in tries if name in support.partial_support(abi, "").gap} == left_open


@needs_landlock
def test_a_writable_path_opens_no_checkpoints_and_nothing_hidden_within_it(host):
    paths = ("shared/data/x", "shared/jobs/other/x", "secret/x")
    tries = {path: f"open('{path}', 'a')" for path in paths}
    tries["move"] = "os.rename('shared/jobs', 'shared/data/jobs')"
    assert what_works(host, tries, writable=[str(host)]) == {"shared/data/x"}


@needs_landlock
def test_credentials_and_homes_beside_the_hidden_are_hidden_too(host):
    private = ("ann/token", "ann/ca.crt", "run/quadriga.db", "other/.quadriga/worker/id")
    for file in (*private, "other/data", "elsewhere/data"):
        (host / file).parent.mkdir(0o700, parents=True, exist_ok=True)
        (host / file).touch()
    tries = {path: f"open('{path}')" for path in (*private, "other/data", "elsewhere/data")}
    # The coordinator's home is on another host, and here that path holds data.
    found = what_works(host, tries, coordinators_paths=[str(host / "elsewhere")])
    assert found == {"other/data", "elsewhere/data"}


@needs_landlock
def test_a_link_that_a_job_left_hides_nothing_from_later_jobs(host):
    (host / "results").mkdir()
    (host / "results/.quadriga").symlink_to(host / "shared/data")
    tries = {"data": "open('shared/data/x')"}
    assert what_works(host, tries, writable=[str(host / "results")]) == {"data"}


@needs_landlock
@needs_root
def test_an_ordinary_account_confines_itself_and_gets_its_own_shared_memory(host):
    for path in host.rglob("*"):
        shutil.chown(path, ANN, ANN)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as segment:
        shutil.chown(segment.name, ANN)
        tries = {
            "save": "open('shared/jobs/mine/x', 'w')",
            "secret": "open('secret/x')",
            "own segment": f"open('{segment.name}-own', 'x'); os.unlink('{segment.name}-own')",
            "other segment": f"open('{segment.name}')",
            "name a thread": "open(f'/proc/self/task/{os.getpid()}/comm', 'w')",
        }
        found = what_works(host, tries, uid=ANN, has_own_mounts=True, has_accelerators=True)
    assert found == {"save", "own segment", "name a thread"}
    assert (host / "shared/jobs/mine/x").stat().st_uid == ANN


@needs_landlock
@needs_root
def test_root_keeps_no_power_over_the_kernel(host):
    tries = {
        "read data": "open('shared/data/x')",
        "setting": "os.close(os.open('/proc/sys/kernel/core_pattern', os.O_WRONLY))",
        "device": "os.mknod('own/null', 0o20600, os.makedev(1, 3))",
        "another account": f"os.setuid({ANN})",
    }
    assert what_works(host, tries, has_accelerators=True) == {"read data"}


def test_a_hidden_path_is_left_out_with_the_folders_that_lead_to_it(host):
    found = beneath(host / "shared", {host / "shared/jobs/mine", host / "secret"})
    assert set(found) == {host / "shared/data", host / "shared/jobs/other"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    ("number", "advice"),
    [(errno.ENOSYS, "5.13"), (errno.EOPNOTSUPP, "lsm="), (errno.EPERM, "seccomp")],
)
def test_a_worker_without_landlock_says_why(monkeypatch, number, advice):
    def refuse():
        raise OSError(number, "refused")

    monkeypatch.setattr(landlock, "abi", refuse)
    found = support.find_support([])
    assert not found.abi
    assert found.gap.startswith("Jobs are not confined")
    assert advice in found.gap


def test_every_name_gets_one_folder_of_its_own():
    names = ["ann", "Ann", "ann.", "../ann", "", ".", "änn", "a" * 300, "a" * 301]
    folders = {owner_folder_name(Assignment(user=name)) for name in names}
    assert len(folders) == len(names)
    assert all(name.replace("-", "").replace("_", "").isalnum() for name in folders)
    assert max(map(len, folders)) < 100


def test_the_operators_caches_stay_only_where_jobs_may_write():
    request = Request(abi=1, has_own_mounts=False, home="/h", temporary="/t", writable=["/open"])
    environ = {"HF_HOME": "/closed/hf", "WANDB_DIR": "/open/wandb", "DATA": "/closed/data"}
    env = user_home.environment(request, environ, Path("/account"))
    assert environ.keys() & env.keys() == {"WANDB_DIR", "DATA"}


def test_paths_for_confined_jobs_are_refused_where_none_is_confined(tmp_path):
    options = {"coordinator": "127.0.0.1:1", "home": str(tmp_path), "grace_seconds": 1}
    with pytest.raises(InputError, match="need --credentials"):
        Settings({}, hide=[str(tmp_path)], **options)
