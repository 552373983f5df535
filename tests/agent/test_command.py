"""`quadriga worker` as an operator meets it."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request

import pytest

from quadriga.agent.settings import Settings
from quadriga.wire.errors import InputError
from tests.support.waiting import wait_until


def fetch(agent, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{agent.summary['http']}{path}") as response:
        return response.read().decode()


def test_the_command_registers_the_host_as_its_options_describe_it(coordinator, tmp_path):
    options = "--cpu-devices 3 --id rack-1 --label zone=a=b --secret KEY --no-spare --json"
    with subprocess.Popen(
        [sys.executable, "-m", "quadriga.cli", "worker", "--home", tmp_path, *options.split()],
        env=os.environ | {"QUADRIGA_COORDINATOR": coordinator.address, "KEY": "value"},
        stdout=subprocess.PIPE,
    ) as command:
        try:
            summary = json.loads(command.stdout.readline())
            info = wait_until(lambda: coordinator.requests, "the worker to call")[0].worker
        finally:
            command.terminate()
    assert command.returncode == 0
    assert summary == {"id": "rack-1", "platform": "cpu", "devices": 3, "http": None}
    assert (info.id, info.device_count, info.secrets) == ("rack-1", 3, ["KEY"])
    assert info.labels == {"zone": "a=b"}
    assert info.jax_version == importlib.metadata.version("jax")


def test_a_home_serves_one_agent_at_a_time_and_keeps_its_id(coordinator, start_agent):
    first = start_agent()
    coordinator.assign("hang()").told("pid")
    rival = start_agent()
    assert rival.exit_status() == 2
    assert re.fullmatch(r"Another worker is using .* its own --home\.\n", rival.stderr)

    [leftover] = (first.home / "attempts").iterdir()
    first.close()
    assert start_agent().summary["id"] == first.summary["id"]
    assert not leftover.exists()
    earlier = coordinator.requests[0].worker.incarnation
    wait_until(lambda: coordinator.requests[-1].worker.incarnation > earlier, "a new incarnation")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinator": "host"}, "'host' is no address"),
        ({"coordinator": "a:1,"}, "'' is no address"),
        ({"http": "host:70000"}, "is no address"),
        ({"cpu_devices": 0}, "--cpu-devices is 0"),
        ({"id": "two words"}, "--id is 'two words'"),
        ({"labels": ["zone"]}, "Use KEY=VALUE"),
        ({"secrets": ["UNSET"]}, "UNSET is not set"),
        ({"secrets": ["KEY=value"]}, "Export KEY, then"),
        ({"secrets": ["QUADRIGA_TOKEN"]}, "pose as this worker"),
        ({"host": "0.0.0.0"}, "--host is '0.0.0.0'"),
        ({"host": "node:80"}, "without a port"),
        ({"grace_seconds": float("nan")}, "--grace-seconds is nan"),
    ],
)
def test_a_bad_option_is_refused_with_advice(options, message):
    with pytest.raises(InputError, match=message):
        Settings({}, **{"coordinator": "a:1", "home": "h", "grace_seconds": 1} | options)


def test_metrics_follow_the_devices_and_the_coordinator(coordinator, start_agent, tmp_path):
    agent = start_agent(http="127.0.0.1:0")
    coordinator.assign("hang()").told("pid")
    assert coordinator.requests[0].worker.http_address == agent.summary["http"]
    assert {
        "quadriga_worker_devices 2.0",
        "quadriga_worker_busy_devices 1.0",
        'quadriga_worker_trainers{stage="running"} 1.0',
        "quadriga_worker_coordinator_connected 1.0",
    } <= set(fetch(agent, "/metrics").splitlines())
    coordinator.stop()
    wait_until(lambda: "connected 0.0" in fetch(agent, "/metrics"), "the outage to show")
    assert fetch(agent, "/healthz") == "ok\n"

    rival = start_agent(http=agent.summary["http"], home=str(tmp_path / "other"))
    assert rival.exit_status() == 2
    assert "Pass another --http" in rival.stderr


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_finds_nothing_wrong_with_the_metrics(start_agent):
    metrics = fetch(start_agent(http="127.0.0.1:0"), "/metrics")
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=metrics, capture_output=True, text=True
    )
    assert check.returncode == 0, check.stderr
