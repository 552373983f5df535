"""After a worker's first job, its trainers are forked from a process whose imports are done."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.service.agent_process import LAUNCHED, is_running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks trainers")

LIBRARY = "import os; print('imported'); IMPORTED_BY, VERSION = os.getpid(), 1\n"
TELLS = "import library; tell(imported_by=library.IMPORTED_BY, version=library.VERSION)\n"
# It runs no new program, so it has only the environment that the trainer shows in /proc.
HAS_A_DAEMON = """
if not (daemon := os.fork()):
    os.setsid(); tell(daemon=os.getpid())
hang()
"""


@pytest.fixture
def used_agent(coordinator, start_agent, installed):
    def start(library=LIBRARY):
        agent = start_agent(trainer_command=LAUNCHED, env=installed(library))
        wait_until(lambda: agent.children(LAUNCHED[-1]), "a spare")
        assert coordinator.assign("").outcome() == "SUCCEEDED"
        return agent

    return start


def is_forked(trainer):
    return trainer.told("imported_by") != trainer.told("pid")


def wait_until_gone(*pids):
    wait_until(lambda: not any(map(is_running, pids)), "every process to be gone", timeout=20)


def test_forked_trainers_log_and_end_as_others_do_and_none_outlives_the_agent(
    coordinator, used_agent
):
    agent = used_agent()
    bystander = coordinator.assign(TELLS + HAS_A_DAEMON, devices=[1])
    killed = coordinator.assign(TELLS + HAS_A_DAEMON)
    server = killed.told("imported_by")
    assert is_forked(killed) and bystander.told("imported_by") == server
    daemon, others = killed.told("daemon"), [bystander.told("pid"), bystander.told("daemon")]
    os.kill(killed.told("pid"), signal.SIGKILL)
    assert "was killed by SIGKILL" in killed.detail()
    wait_until_gone(daemon)

    failed = coordinator.assign("os.write(2, b'oh no'); os._exit(3)")
    assert "exited with status 3" in failed.detail()
    assert failed.log == ["imported", "oh no"]
    assert not is_forked(coordinator.assign(TELLS, spec={"env": {"A": "1"}}))
    assert all(map(is_running, others))

    family = [child.pid for child in psutil.Process(agent.process.pid).children(recursive=True)]
    assert {server, *others} <= set(family)
    os.kill(server, signal.SIGSTOP)
    agent.process.kill()
    wait_until_gone(*family)


def test_a_trainer_survives_the_server_and_an_upgrade_reaches_the_next_job(
    coordinator, used_agent, tmp_path
):
    agent = used_agent()
    survivor = coordinator.assign(f"{TELLS}wait_for('{tmp_path}/go'); os._exit(3)", devices=[1])
    assert is_forked(survivor)
    os.kill(survivor.told("imported_by"), signal.SIGKILL)

    def next_job():
        trainer = coordinator.assign(TELLS)
        assert trainer.outcome() == "SUCCEEDED"
        return trainer

    wait_until(lambda: is_forked(next_job()), "another server")
    wait_until(lambda: "fork server was killed by SIGKILL" in agent.stderr, "the agent to say so")
    (tmp_path / "site/library.py").write_text(LIBRARY + "VERSION = 2")
    assert next_job().told("version") == 2
    (tmp_path / "go").touch()
    assert "exited with status 3" in survivor.detail()


def test_no_trainer_is_forked_if_a_library_starts_a_thread(coordinator, used_agent):
    thread = "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"
    agent = used_agent(LIBRARY + thread)
    assert not is_forked(coordinator.assign(TELLS))
    wait_until(lambda: "no trainer is forked" in agent.stderr, "the agent to say why")


def test_each_fork_draws_its_own_random_numbers(coordinator, used_agent):
    used_agent(LIBRARY + "import numpy.random")
    draws = TELLS + "tell(drawn=library.numpy.random.random())"
    first, second = coordinator.assign(draws), coordinator.assign(draws, devices=[1])
    assert is_forked(first) and is_forked(second)
    assert first.told("drawn") != second.told("drawn")


def test_a_trainer_saves_when_every_process_gets_sigterm(coordinator, used_agent):
    """As Slurm sends it, and systemd by default."""
    agent = used_agent()
    saves_late = """
def save(*_):
    tell(is_saving=True); wait_for(go); save_and_leave()
signal.signal(signal.SIGTERM, save)
go = os.path.abspath('go'); tell(go=go); hang()
"""
    trainer = coordinator.assign(TELLS + saves_late)
    go = Path(trainer.told("go"))
    assert is_forked(trainer)
    root = psutil.Process(agent.process.pid)
    for process in [*root.children(recursive=True), root]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    wait_until(lambda: coordinator.requests[-1].draining, "the agent to drain")
    with suppress(FileNotFoundError):
        go.touch()
    assert trainer.outcome() == "STOPPED" and trainer.of_kind("saved")


def test_a_stop_does_not_wait_for_a_server_that_hangs(coordinator, used_agent, tmp_path):
    hangs, asked = tmp_path / "hangs", tmp_path / "asked"
    used_agent(f"""
import signal, sys, time
if '--fork-server' in sys.argv:
    signal.signal(signal.SIGCONT, lambda *_: open('{asked}', 'w'))
    open('{hangs}', 'w'); time.sleep(600)
""")
    wait_until(hangs.exists, "the server to hang")
    trainer = coordinator.assign("")
    wait_until(asked.exists, "the agent to ask for a trainer")
    coordinator.withdraw(trainer)
    assert trainer.detail() == "Stopped before it started."
