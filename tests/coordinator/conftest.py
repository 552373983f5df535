import pytest

from tests.support.infrastructure.postgres import running_postgres
from tests.support.service.coordinator_process import CoordinatorProcess, PlayedAgent
from tests.support.service.story import Story


@pytest.fixture
def story():
    return Story()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def coordinator(tmp_path_factory):
    """Shared, so a test's workers and jobs find each other by a label."""
    process = CoordinatorProcess(tmp_path_factory.mktemp("home"), "--worker-timeout", "600")
    yield process
    process.kill()


@pytest.fixture
def agent(coordinator, request):
    return PlayedAgent(coordinator, request.node.name)


@pytest.fixture
def start_coordinator(tmp_path):
    """Starts coordinators of the test's own, all with one home."""
    started = []

    def start(*flags):
        started.append(CoordinatorProcess(tmp_path, *flags))
        return started[-1]

    yield start
    for process in started:
        process.kill()
