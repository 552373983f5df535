"""Confines a trainer's process when its job arrives, before anything of that job takes effect.

`python -m quadriga.agent.confinement.gate COMMAND... FD` does so and then runs the command. The
launcher calls `enter` instead, and so keeps what it has imported.
"""

import errno
import faulthandler
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from quadriga.agent.confinement import landlock, privileges, user_home
from quadriga.agent.confinement.request import VARIABLE, Request, receive
from quadriga.agent.confinement.rules import rules_for
from quadriga.wire.mounts import check_mounted
from quadriga.wire.parent import MARK_VARIABLE

COMMAND = (sys.executable, "-P", "-m", "quadriga.agent.confinement.gate")
ENV_TOO_LARGE = "env is too large for a process. Move it to a file."


def enter(descriptor: int) -> Request:
    """Waits for the request, and returns only once confined. The process must have one thread."""
    link = socket.socket(fileno=descriptor)
    request = receive(link)
    link.detach()
    if request is None:
        os._exit(0)
    try:
        _confine(request)
    except OSError as error:
        _give_up(descriptor, "HOST_FAULT", f"The worker could not confine the trainer: {error}")
    return request


def _confine(request: Request) -> None:
    home, environ = Path(os.path.expanduser("~")), dict(os.environ)  # noqa: PTH111
    if request.checkpoints and not request.has_trained:
        with suppress(OSError):  # The trainer meets the same error, and reports it.
            _create(Path(request.checkpoints))
    if request.has_own_mounts:
        privileges.enter_own_mounts()
    privileges.drop_capabilities()
    # The ranks of a gang that share a host pass GPU memory to each other through such sockets.
    landlock.restrict(
        rules_for(request, home), request.abi, scope_abstract_sockets=not request.is_in_gang
    )
    user_home.furnish(Path(request.home), environ, home)
    env = user_home.environment(request, environ, home)
    for name in {VARIABLE, *(environ.keys() - env.keys())}:
        os.environ.pop(name, None)
    os.environ.update(env.items() - environ.items())
    tempfile.tempdir = None


def _create(checkpoints: Path) -> None:
    """A rule needs the folder to exist, and the confined trainer could not make it."""
    check_mounted(checkpoints)
    checkpoints.parent.mkdir(0o700, parents=True, exist_ok=True)
    checkpoints.mkdir(exist_ok=True)


def _give_up(descriptor: int, outcome: str, detail: str) -> NoReturn:
    from quadriga.v1.job_pb2 import Outcome  # They load protobuf.
    from quadriga.v1.trainer_pb2 import Exited, TrainerEvent
    from quadriga.wire.transport.framing import frame

    exited = Exited(outcome=Outcome.Value(f"OUTCOME_{outcome}"), detail=detail)
    os.write(descriptor, frame(TrainerEvent(exited=exited)))
    os._exit(1)


def main(command: Sequence[str]) -> None:
    faulthandler.register(signal.SIGUSR1)
    descriptor, mark = int(command[-1]), {MARK_VARIABLE: os.environ[MARK_VARIABLE]}
    request = enter(descriptor)
    try:
        os.execve(command[0], list(command), os.environ | request.import_env | mark)
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        _give_up(descriptor, "FAILED", ENV_TOO_LARGE)


if __name__ == "__main__":
    main(sys.argv[1:])
