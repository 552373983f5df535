import pytest

from tests.support.broken_library import shadow
from tests.support.service.agent_process import FAKE_TRAINER, AgentProcess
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


@pytest.fixture
def installed(tmp_path):
    """Installs `library` with this source, and returns the environment that finds it."""
    folder = tmp_path / "site"
    (folder / "trainers").mkdir(parents=True)
    (folder / "trainers/__init__.py").write_text("import library")
    (folder / "trainers/fake.py").symlink_to(FAKE_TRAINER)

    def install(*source):
        (folder / "library.py").unlink(missing_ok=True)
        return shadow(folder, "library", *source) | {"PYTHONDONTWRITEBYTECODE": "1"}

    return install
