"""Real coordinators, workers and commands as processes, each of which a test can kill."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from typing import NamedTuple

import psutil

from quadriga.cli.children import Child
from quadriga.client import Client
from tests.support.waiting import wait_until

QUADRIGA = (sys.executable, "-P", "-m", "quadriga.cli")


class Launched(NamedTuple):
    """A trainer that an agent has given a job."""

    job_id: str
    attempt: int
    devices: set[int]
    pid: int


class Process:
    """A `quadriga` command in the background, with its output in files."""

    def __init__(
        self,
        folder,
        *arguments,
        env=None,
        program=QUADRIGA,
        popen=subprocess.Popen,
        stdin=subprocess.DEVNULL,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self._out, self._err = folder / "stdout.txt", folder / "stderr.txt"
        # Nothing of the developer's own set-up is used: not their cluster, nor their home.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("QUADRIGA_")}
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = popen(
                [*program, *map(str, arguments)],
                stdin=stdin,
                stdout=out,
                stderr=err,
                env=inherited | {"HOME": str(folder)} | (env or {}),
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def wait_for(self, condition, what):
        """As `wait_until`, but fails at once if the process ends first."""

        def met():
            has_ended = self.popen.poll() is not None
            value = condition()
            assert value or not has_ended, f"It ended before {what}:\n{self.stderr}"
            return value

        return wait_until(met, what)

    def greeting(self):
        self.wait_for(lambda: self.stdout.endswith("\n"), "its first line")
        return json.loads(self.stdout)

    def finish(self, expected_status=0):
        assert self.popen.wait(timeout=120) == expected_status, self.stderr
        return self

    def family(self):
        """The process and its descendants."""
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def launched(self):
        """An agent's trainers so far, by its log."""
        pattern = r"Started attempt (\d+) of job (\w+) on devices (\[.*\]) as process (\d+)\n"
        return [
            Launched(job_id, int(attempt), set(json.loads(devices)), int(pid))
            for attempt, job_id, devices, pid in re.findall(pattern, self.stderr)
        ]

    def kill(self):
        """kill -9, of this process alone."""
        self.popen.kill()
        self.popen.wait()

    def kill_family(self):
        if self.popen.poll() is None:
            for process in self.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.popen.wait()
        if isinstance(self.popen, Child):
            self.popen.hang_up()


class Processes(contextlib.ExitStack):
    """Starts commands, and leaves none of them behind."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._count = 0

    def start(self, *arguments, **options):
        self._count += 1
        process = Process(self.folder / f"{self._count}-{arguments[0]}", *arguments, **options)
        self.callback(process.kill_family)
        return process

    def serve(self, *arguments, env=None):
        """A coordinator or a worker, which ends when this process does."""
        return self.start(*arguments, "--json", env=env, popen=Child)


class Cluster(Processes):
    """A coordinator, which keeps its addresses and its home across restarts, and its workers."""

    def __init__(self, folder, *coordinator_options):
        super().__init__(folder)
        self.home = folder / "coordinator"
        self.address = self.http = "127.0.0.1:0"
        self._options = coordinator_options

    def __enter__(self):
        self.start_coordinator()
        self.client = self.enter_context(Client(self.address))
        return self

    def start_coordinator(self):
        addresses = ("--listen", self.address, "--http", self.http)
        self.coordinator = self.serve(
            "coordinator", *addresses, "--home", self.home, *self._options
        )
        bound = self.coordinator.greeting()
        self.address, self.http = bound["grpc"], bound["http"]

    def start_worker(self, id, *options, devices=2, env=None):
        identity = ("--id", id, "--home", self.folder / id, "--cpu-devices", devices)
        worker = self.serve("worker", "--coordinator", self.address, *identity, *options, env=env)
        worker.greeting()
        return worker

    def command(self, *arguments):
        """A client command that talks to this cluster."""
        return self.start(*arguments, env={"QUADRIGA_COORDINATOR": self.address})


@contextlib.contextmanager
def dead_address():
    """An address that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(processes):
    wait_until(lambda: not any(map(is_alive, processes)), f"the end of {processes}", timeout=20)
