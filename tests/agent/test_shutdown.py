"""However a trainer or its agent ends, nothing is left running."""

import os
import signal

import pytest

from tests.support.service.agent_process import is_running
from tests.support.waiting import wait_until

# A child with an empty environment, and one that left the process group as a daemon does.
HAS_CHILDREN = """
import subprocess
bare = subprocess.Popen(["/bin/sleep", "600"], env={})
daemon = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True)
tell(family=[os.getpid(), bare.pid, daemon.pid]); step(1); hang()
"""
IGNORES_SIGTERM = "signal.signal(signal.SIGTERM, signal.SIG_IGN); step(1); hang()"


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_running, pids)), "every process to be gone", timeout=20)


def test_a_withdrawn_trainer_is_killed_with_all_that_it_started(coordinator, agent):
    bystander = coordinator.assign(HAS_CHILDREN, devices=[1])
    trainer = coordinator.assign(HAS_CHILDREN)
    family, others = trainer.told("family"), bystander.told("family")
    coordinator.withdraw(trainer)
    assert "withdrew its assignment" in trainer.detail()
    wait_until_gone(family)
    assert all(map(is_running, others))


@pytest.mark.parametrize("guard_died_before", [False, True])
def test_nothing_outlives_an_agent_that_is_killed(coordinator, agent, guard_died_before):
    family = coordinator.assign(HAS_CHILDREN).told("family")
    spare, guard = agent.wait_for_spare(besides=family), agent.wait_for_guard()
    if guard_died_before:
        os.kill(guard, signal.SIGKILL)
        guard = agent.wait_for_guard(besides=[guard])
        assert coordinator.assign("", devices=[1], spec={"env": {"A": "1"}}).outcome()
    for pid in (family[0], spare):
        os.kill(pid, signal.SIGSTOP)
    agent.process.kill()
    wait_until_gone([*family, spare, guard])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_has_the_trainers_save_before_the_agent_leaves(coordinator, agent, number):
    trainer = coordinator.assign(HAS_CHILDREN)
    family = trainer.told("family")
    helpers = [agent.wait_for_spare(besides=family), agent.wait_for_guard()]
    os.killpg(agent.process.pid, number)  # To the whole group, as a terminal does.
    assert agent.exit_status() == 0
    assert trainer.of_kind("saved")
    assert trainer.outcome() == "STOPPED"
    [last_word] = [r for r in coordinator.requests if "exited" in str(r.trainers)]
    assert last_word.draining
    assert coordinator.requests[-1].leaving
    assert not any(map(is_running, family + helpers))
    assert not any((agent.home / "attempts").iterdir())


def test_a_trainer_that_outstays_the_grace_period_is_killed(coordinator, start_agent):
    agent = start_agent(grace_seconds=0.2)
    trainer = coordinator.assign(IGNORES_SIGTERM)
    trainer.wait_for("progress")
    agent.process.terminate()
    assert agent.exit_status() == 0
    assert "had to shut down" in trainer.detail()


def test_a_draining_agent_starts_nothing_and_a_second_signal_kills(coordinator, start_agent):
    agent = start_agent(grace_seconds=600)
    stubborn = coordinator.assign(IGNORES_SIGTERM)
    stubborn.wait_for("progress")
    agent.process.terminate()
    wait_until(lambda: coordinator.requests[-1].draining, "the agent to report draining")
    late = coordinator.assign("", devices=[1])
    assert (late.outcome(), len(late.events)) == ("STOPPED", 1)
    pid = stubborn.told("pid")
    agent.process.terminate()
    assert agent.exit_status() == 0
    assert not is_running(pid)


def test_under_slurm_a_repeated_sigterm_lets_the_trainers_go_on_saving(coordinator, start_agent):
    agent = start_agent(grace_seconds=600, env={"SLURM_JOB_ID": "7"})
    saving = coordinator.assign(IGNORES_SIGTERM)
    saving.wait_for("progress")
    agent.process.terminate()
    wait_until(lambda: coordinator.requests[-1].draining, "the agent to report draining")
    agent.process.terminate()
    assert coordinator.assign("", devices=[1]).outcome() == "STOPPED"
    assert is_running(saving.told("pid"))


def test_the_agent_leaves_with_its_parent_even_without_a_coordinator(coordinator, start_agent):
    agent = start_agent(grace_seconds=600)
    pid = coordinator.assign(IGNORES_SIGTERM).told("pid")
    coordinator.stop()
    agent.process.hang_up()
    assert agent.exit_status() == 0
    assert not is_running(pid)
