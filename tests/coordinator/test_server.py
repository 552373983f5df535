"""Starting, stopping, and being killed."""

import re
import socket
import subprocess

import grpc
import pytest

from quadriga.client import Client
from quadriga.coordinator.settings import parse_settings
from quadriga.v1 import job_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import join_address, split_address
from quadriga.wire.transport.http_port import listen
from tests.support.bundles import BUNDLE
from tests.support.service.coordinator_process import PlayedAgent, coordinator_command
from tests.support.service.trainer_events import log, saved, started, steps
from tests.support.waiting import wait_until

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")


def test_kill_9_loses_nothing_acknowledged_and_interrupts_no_training(start_coordinator):
    first = start_coordinator()
    agent, vanished = PlayedAgent(first, "a"), PlayedAgent(first, "b")
    digest = first.upload(BUNDLE)
    job = first.submit(resources=agent.only, bundle_digest=digest, request_id="r")
    orphan, queued = first.submit(resources=vanished.only), first.submit(8)
    agent.call()
    before = agent.say(job, started(), steps(1, 5), saved(5))
    agent.add(job.id, steps(6, 7), log("once"))
    agent.begin().result()
    first.kill()

    second = start_coordinator("--worker-timeout", "2")
    agent.connect(second)
    after = agent.say(job, steps(8, 8))
    assert after.assignments == before.assignments
    assert after.assignments_version == before.assignments_version
    assert [row.step for row in second.history(job)] == list(range(1, 9))
    assert (second.log(job), second.download(digest)) == (["once"], BUNDLE)
    assert second.submit(resources=agent.only, bundle_digest=digest, request_id="r").id == job.id
    assert second.get(queued).queue_position == 1

    def heartbeat_until_the_orphan_is_queued():
        agent.finish(agent.begin())
        return second.get(orphan).state == job_pb2.JOB_STATE_QUEUED

    wait_until(heartbeat_until_the_orphan_is_queued, "the grace period to end")
    assert len(second.get(job).attempts) == 1

    held = agent.begin()
    second.process.terminate()
    assert second.process.wait() == 0
    assert held.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.OK)


def test_it_leaves_when_its_parent_hangs_up(start_coordinator):
    process = start_coordinator().process
    process.hang_up()
    assert process.wait() == 0


@pytest.mark.parametrize("shared", ["--listen", "--http", "--home"])
def test_a_second_coordinator_refuses_to_share(coordinator, tmp_path, shared):
    value = {
        "--listen": coordinator.address,
        "--http": coordinator.http_address,
        "--home": str(coordinator.home),
    }[shared]
    command = coordinator_command(tmp_path, shared, value)
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert value in line
    assert f"another {shared}" in line


@needs_ipv6
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_localhost_is_refused_if_either_of_its_addresses_is_taken(tmp_path, host):
    with listen(host, 0) as stranger:
        port = stranger.getsockname()[1]
        command = coordinator_command(tmp_path, "--listen", f"localhost:{port}")
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Address already in use" in result.stderr


@needs_ipv6
def test_localhost_is_served_on_one_port_at_both_of_its_addresses(start_coordinator):
    _, port = split_address(start_coordinator("--listen", "localhost:0").address)
    for host in ("127.0.0.1", "::1"):
        with Client(join_address(host, port)) as client:
            assert list(client.jobs()) == []


def settings_with(home, **flags):
    defaults = {
        "listen": "127.0.0.1:1",
        "http": "localhost:2",
        "database": None,
        "checkpoints": None,
        "worker_timeout_seconds": 20,
        "insecure": False,
    }
    return parse_settings(home=home, **defaults | flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"listen": "0.0.0.0:7460"}, "pass --insecure"),
        ({"http": "[::]:7461"}, "pass --insecure"),
        ({"listen": "7460"}, "--listen: '7460' is no address"),
        ({"database": "mysql://user:secret@host/db"}, "cannot be mysql://"),
        ({"database": "user:secret@host"}, "is no URL"),
        ({"database": "sqlite://"}, "no SQLite file"),
        ({"checkpoints": "ftp://host/x"}, "gs://BUCKET"),
        ({"checkpoints": "s3://"}, "s3://BUCKET"),
        ({"worker_timeout_seconds": float("nan")}, "--worker-timeout"),
    ],
)
def test_bad_flags_are_refused(tmp_path, flags, words):
    with pytest.raises(InputError, match=re.escape(words)) as caught:
        settings_with(tmp_path, **flags)
    assert "secret" not in str(caught.value)


def test_the_checkpoint_root_is_absolute_or_a_bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert settings_with(tmp_path, checkpoints="here").checkpoint_root == f"{tmp_path}/here"
    assert settings_with(tmp_path, checkpoints="gs://b/p/").checkpoint_root == "gs://b/p"
    assert settings_with(tmp_path, listen="0.0.0.0:1", insecure=True).listen == ("0.0.0.0", 1)
