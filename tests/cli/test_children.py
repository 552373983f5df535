"""The channel between a command and its children, with real processes at both ends."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from quadriga.cli.children import Child
from quadriga.wire.errors import InputError
from tests.support.service.cluster import wait_until_gone


def program(body):
    opening = (
        "import os, signal, subprocess, sys\n"
        "from quadriga.wire.parent import Parent\n"
        "parent = Parent(); request = parent.request(); parent.watch()\n"
    )
    return [sys.executable, "-c", opening + body]


def test_progress_and_a_result_come_back_while_the_standard_streams_stay_free():
    body = "print(input(), flush=True); parent.send(progress=[1, 2]); parent.send(result=request)"
    request, progress = {"text": "é\n" * 500_000}, []
    with Child(program(body), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"typed\n")
        assert child.call(request, lambda *counts: progress.append(counts)) == request
        assert (progress, child.stdout.read()) == ([(1, 2)], b"typed\n")


def test_reading_one_message_loses_none_that_came_with_it():
    body = "parent.send(result={}); parent.send(error='Refused.')"
    with contextlib.closing(Child(program(body))) as child:
        child.channel.sendall(b"{}\n")
        child.wait()
        assert next(child.messages()) == {"result": {}}
        assert list(child.messages()) == [{"error": "Refused."}]


def test_an_error_is_raised_in_the_parent():
    with pytest.raises(InputError, match=r"^Two\nlines\.$"):
        Child(program("parent.send(error='Two\\nlines.')")).call({})


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_a_child_that_never_reads_its_request_gives_its_status(size):
    child = Child([sys.executable, "-c", "raise SystemExit(7)"])
    assert (child.call({"text": "x" * size}), child.returncode) == (None, 7)


@pytest.mark.timeout(60)
def test_grandchildren_do_not_hide_the_death_of_a_child():
    body = (
        "subprocess.Popen(['sleep', '600'], close_fds=False)\n"
        "if os.fork() == 0: signal.pause()\n"
        "os._exit(3)"
    )
    child = Child(program(body), start_new_session=True)
    try:
        assert (child.call({}), child.returncode) == (None, 3)
    finally:
        os.killpg(child.pid, signal.SIGKILL)


def test_a_child_ends_when_its_parent_is_killed():
    child = program("print(os.getpid(), flush=True); signal.pause()")
    code = f"from quadriga.cli.children import Child; Child({child!r}).call({{}})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        orphan = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until_gone([orphan])
