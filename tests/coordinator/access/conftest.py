import pytest

from tests.support.service.secured import SecuredCoordinator, make_credentials


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    """Shared, so a test revokes only tokens that it has made."""
    folder = tmp_path_factory.mktemp("secured")
    credentials = make_credentials(folder / "credentials")
    with SecuredCoordinator(credentials, folder / "home", "--worker-timeout", "600") as coordinator:
        yield coordinator
