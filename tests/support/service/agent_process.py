"""A real agent process whose trainers are the fake one."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from quadriga.cli.children import Child
from tests.support.waiting import wait_until

FAKE_TRAINER = str(Path(__file__).with_name("fake_trainer.py"))
# The real launcher, with a trainer that imports only `library`.
LAUNCHED = [sys.executable, "-P", "-m", "quadriga.agent.processes.launcher", "trainers.fake"]


class AgentProcess:
    def __init__(self, stderr_file, env=None, **options):
        self.home = Path(options["home"])
        self._stderr_file = stderr_file
        defaults = {
            "cpu_devices": 2,
            "grace_seconds": 20,
            "print_json": True,
            "trainer_command": [sys.executable, "-P", FAKE_TRAINER],
        }
        with stderr_file.open("w") as stderr:
            self.process = Child(
                [sys.executable, "-P", "-m", "quadriga.agent", json.dumps(defaults | options)],
                env=os.environ | (env or {}),
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        self.summary = json.loads(self.process.stdout.readline() or "null")

    @property
    def stderr(self):
        return self._stderr_file.read_text()

    def children(self, word):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if word in child.cmdline():
                    found.append(child.pid)
        return found

    def trainer_pids(self):
        return self.children(FAKE_TRAINER)

    def wait_for_spare(self, besides=()):
        return wait_until(lambda: set(self.trainer_pids()) - set(besides), "a spare").pop()

    def wait_for_guard(self, besides=()):
        guards = lambda: set(self.children("quadriga.agent.processes.orphan_guard")) - set(besides)  # noqa: E731
        return wait_until(guards, "a guard").pop()

    def exit_status(self):
        return self.process.wait(timeout=30)

    def close(self):
        self.process.kill()
        self.process.close()
        self.process.stdout.close()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
