import pytest

from tests.support.service.agent_process import AgentProcess
from tests.support.service.scripted_coordinator import ScriptedCoordinator


@pytest.fixture
def coordinator():
    server = ScriptedCoordinator()
    yield server
    server.stop()


@pytest.fixture
def start_agent(coordinator, tmp_path):
    agents = []

    def start(**options):
        defaults = {"coordinator": coordinator.address, "home": str(tmp_path / "home")}
        agents.append(AgentProcess(tmp_path / f"agent{len(agents)}.log", **defaults | options))
        return agents[-1]

    yield start
    for agent in agents:
        agent.close()
        assert "Traceback" not in agent.stderr


@pytest.fixture
def agent(start_agent):
    return start_agent()
