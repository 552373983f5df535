import contextlib

import pytest

from quadriga.cli.local.home import Home
from quadriga.cli.local.service import LocalDevices, LocalService
from quadriga.wire.errors import InputError
from tests.support.waiting import wait_until


@pytest.fixture
def home(tmp_path):
    home = Home.at(tmp_path)
    home.create()
    return home


def test_the_coordinators_refusal_reaches_the_user(home):
    service = LocalService(home, http="nowhere")
    with contextlib.closing(service), pytest.raises(InputError, match="'nowhere' is no address"):
        service.wait_for_coordinator()


def test_workers_report_their_devices_or_their_refusal(home):
    with contextlib.closing(LocalService(home)) as service:
        service.start_workers(1, 3, [])
        assert service.wait_for_workers(lambda: None) == LocalDevices("cpu", 1, 3)
        service.start_workers(1, 3, [])
        with pytest.raises(InputError, match=r"^Another worker is using"):
            wait_until(service.check, "the second worker to end")
