"""Real processes of unprivileged users, which only root can start."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

ANN, BOB = 61001, 61002

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv"
)

TUNNEL = """
import contextlib, socket, sys, threading

def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)

def serve():
    while True:
        near, _ = server.accept()
        far = socket.create_connection((host.strip("[]"), int(port)))
        for ends in ((near, far), (far, near)):
            threading.Thread(target=copy, args=ends, daemon=True).start()

host, _, port = sys.argv[1].rpartition(":")
server = socket.create_server(("127.0.0.1", int(sys.argv[2])))
threading.Thread(target=serve, daemon=True).start()
print(server.getsockname()[1], flush=True)
sys.stdin.read()
"""


def as_user(uid, command):
    """It keeps the right to read any file, since Python may be installed in root's own folder."""
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", *ids, *reading, *command]


@contextlib.contextmanager
def tunnel(uid, target, port=0):
    """An address at which this user listens, and from which they call `target`, as ssh -L does."""
    command = as_user(uid, [sys.executable, "-I", "-S", "-c", TUNNEL, target, str(port)])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"127.0.0.1:{int(process.stdout.readline())}"


def readable_by(uid, folder):
    """The files under `folder` that this user can read, given the way in and their names."""
    folder.chmod(0o755)
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    script = 'for name; do head -c1 "$name" >/dev/null 2>&1 && echo "$name"; done'
    found = subprocess.run(
        ["sh", "-c", script, "sh", *names],
        cwd=folder,
        user=uid,
        group=uid,
        extra_groups=[],
        capture_output=True,
        text=True,
    )
    return sorted(found.stdout.splitlines())
