import os
import signal
import subprocess
import uuid

import psutil
import pytest

from quadriga.agent.processes import descendants


@pytest.mark.skipif(not psutil.LINUX, reason="It stands in for Linux's boot time")
def test_a_trainers_daemon_is_found_after_the_clock_was_set_back(monkeypatch):
    started_after, mark = descendants.earliest_start(), uuid.uuid4().hex
    boot_time = psutil.boot_time()
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: boot_time - 86_400)
    monkeypatch.setattr("psutil._pslinux.BOOT_TIME", None, raising=False)
    env = os.environ | {descendants.MARK_VARIABLE: mark}
    with subprocess.Popen(
        ["cat"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as daemon:
        daemon.stdin.write(b"up\n")
        daemon.stdout.readline()
        descendants.kill_descendants([], mark, started_after)
    assert daemon.returncode == -signal.SIGKILL
