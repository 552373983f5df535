import os
import re
import signal
import sys

from tests.support.waiting import wait_until


def test_a_job_gets_the_spare_and_the_next_spare_waits_for_its_first_step(
    coordinator, agent, tmp_path
):
    spare = agent.wait_for_spare()
    trainer = coordinator.assign(f"wait_for('{tmp_path}/compiled'); step(1); hang()")
    assert trainer.told("pid") == spare
    assert agent.trainer_pids() == [spare]

    (tmp_path / "compiled").touch()
    next_spare = agent.wait_for_spare(besides=[spare])
    os.kill(spare, signal.SIGKILL)
    assert trainer.outcome() == "CRASHED"
    assert coordinator.assign("").told("pid") == next_spare
    agent.wait_for_spare(besides=[next_spare])


def test_the_next_spare_does_its_imports_while_a_job_resumes(coordinator, agent):
    spare = agent.wait_for_spare()
    assert coordinator.assign("hang()", checkpoint={"step": 5}).told("pid") == spare
    agent.wait_for_spare(besides=[spare])


def test_a_job_with_env_gets_a_process_that_had_it_from_the_start(coordinator, agent):
    spare = agent.wait_for_spare()
    script = "tell(x64=ENV_AT_IMPORT['JAX_ENABLE_X64'])"
    trainer = coordinator.assign(script, spec={"env": {"JAX_ENABLE_X64": "1"}})
    assert (trainer.told("x64"), trainer.outcome()) == ("1", "SUCCEEDED")
    assert agent.trainer_pids() == [spare]


def test_spares_that_keep_dying_are_replaced_ever_more_slowly(start_agent):
    agent = start_agent(trainer_command=[sys.executable, "-c", "import no_such_package"])

    def waits():
        found = re.findall(r"No module named 'no_such_package'.*in ([\d.]+) s", agent.stderr)
        return found if len(found) >= 3 else None

    assert wait_until(waits, "three spares to die")[:3] == ["0", "0.5", "1"]


def test_without_a_spare_a_job_gets_a_process_of_its_own(coordinator, start_agent):
    agent = start_agent(keep_spare=False)
    assert coordinator.assign("step(1)").outcome() == "SUCCEEDED"
    assert not agent.trainer_pids()
