"""The folder that `quadriga secure` wrote in commit 33bcbf7."""

import contextlib
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from quadriga.client import Client
from quadriga.coordinator.access.folders import secure
from tests.support.service.agent_process import AgentProcess
from tests.support.service.secured import JOB, SecuredCoordinator, https_get
from tests.support.waiting import wait_until


@pytest.fixture
def credentials(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("credentials.tar.xz"), tmp_path, filter="data")
    return tmp_path / "credentials"


def test_each_folder_serves_its_role(credentials, tmp_path):
    with SecuredCoordinator(credentials, tmp_path / "home") as coordinator:
        for role in ("admin", "user", "viewer"):
            with Client(coordinator.address, credentials=credentials / role) as client:
                assert client.whoami().role == role
        user = coordinator.client(coordinator.first_token("user"))
        assert user.submit(JOB).cancel().user == "user"
        viewer = coordinator.first_token("viewer")
        page = https_get(
            coordinator.http_address, "/metrics", coordinator.ca, viewer, "head.example.com"
        )
        assert page[0] == 200
        agent = AgentProcess(
            tmp_path / "agent.log",
            home=str(tmp_path / "worker"),
            coordinator=coordinator.address,
            credentials=str(credentials / "worker"),
            keep_spare=False,
        )
        with contextlib.closing(agent):
            wait_until(coordinator.admin.workers, "the worker to join")


def test_secure_finds_it_complete_and_renews_only_its_certificates(credentials):
    assert secure(credentials, [], datetime.now(UTC)).written == []
    renewed = secure(credentials, [], datetime.now(UTC), renew=True)
    assert renewed.written == [credentials / name / "tls.crt" for name in ("coordinator", "worker")]
    assert "head.example.com" in renewed.hosts
