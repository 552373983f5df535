"""A trainer without JAX whose job tries what its `args` list, and logs which of it worked.

No try changes anything but the scratch files that the test has laid out for it.
"""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import library

from quadriga.v1 import trainer_pb2
from quadriga.wire.transport.framing import frame, read_frame


def read(path):
    with Path(path).expanduser().open("rb") as file:
        file.read(1)


def create(folder):
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.NamedTemporaryFile(dir=folder).close()


def link_and_read(make_link, path):
    link = Path(tempfile.mkdtemp(dir="."), "link")
    make_link(path, link)
    read(link)


def connect(address):
    with socket.socket(socket.AF_UNIX) as stream:
        stream.connect(address)


def name_a_thread(_):
    Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda-EvtHandlr")


def inherited(text):
    held = [*os.environ.values(), Path("/proc/self/environ").read_text()]
    held += map(os.path.realpath, Path("/proc/self/fd").iterdir())
    if not any(text in one for one in held):
        raise LookupError(text)


ACTIONS = {
    "read": read,
    "open": lambda path: os.close(os.open(path, os.O_RDONLY)),
    "write": lambda path: os.close(os.open(path, os.O_WRONLY)),
    "truncate": lambda path: os.truncate(path, Path(path).stat().st_size),
    "delete": os.unlink,
    "create": create,
    "symlink": lambda path: link_and_read(os.symlink, path),
    "hard link": lambda path: link_and_read(os.link, path),
    "child reads": lambda path: subprocess.run(["cat", path], check=True, capture_output=True),
    "thread reads": lambda path: library.on_its_thread(read, path),
    "signal": lambda pid: os.kill(pid, 0),
    "connect": connect,
    "inherited": inherited,
    "lock": lambda _: multiprocessing.Lock(),
    "temporary file": lambda _: tempfile.TemporaryFile().close(),
    "name a thread": name_a_thread,
}


def works(action, target):
    try:
        ACTIONS[action](target.format(**own) if isinstance(target, str) else target)
    except (OSError, LookupError, subprocess.CalledProcessError):
        return False
    return True


link = socket.socket(fileno=int(sys.argv[1]))
if launch := read_frame(link.makefile("rb"), trainer_pb2.Launch):
    os.environ.update(launch.env)
    os.chdir(launch.working_directory)
    args = json.loads(launch.assignment.spec.args_json)
    own = {
        "bundle": launch.working_directory,
        "temporary": tempfile.gettempdir(),
        "home": str(Path.home()),
        "cache": launch.compile_cache,
        "checkpoints": launch.assignment.checkpoint_location,
    }
    for pattern in args.get("leave", []):
        file = Path(pattern.format(**own))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("left")
    told = {
        "own": own,
        "pid": os.getpid(),
        "is_forked": "--fork-server" in Path("/proc/self/cmdline").read_text(),
        "worked": [name for name, one in args.get("try", {}).items() if works(*one)],
    }
    print("told", json.dumps(told))
    link.sendall(frame(trainer_pb2.TrainerEvent(progress={"phase": "PHASE_TRAINING"})))
    time.sleep(args.get("stay", 0))
    link.sendall(frame(trainer_pb2.TrainerEvent(exited={"outcome": "OUTCOME_SUCCEEDED"})))
    os._exit(0)
