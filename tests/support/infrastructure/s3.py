"""A real S3 server, SeaweedFS, on free loopback ports."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pytest

from quadriga.wire import buckets
from quadriga.wire.transport.channels import is_loopback
from tests.support.infrastructure.prometheus import require
from tests.support.waiting import wait_until

BUCKET = "quadriga"
PROBE = f"{BUCKET}/ready"
_KEY, _SECRET = "dummy-key", "dummy-secret"
_PARTS = ("master", "volume", "filer", "s3")


class S3(NamedTuple):
    url: str
    files: Any


@contextlib.contextmanager
def running_s3(folder):
    """Meanwhile, S3 clients in this process and its children reach this server and no other."""
    weed = require("weed")
    s3fs = pytest.importorskip("s3fs", reason="needs quadriga[s3]")
    ports = _free_ports([f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")])
    identity = {
        "name": "test",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    data = folder / "seaweed"
    data.mkdir()
    (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        "dir": data,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "s3": "true",
        "s3.config": data / "s3.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with contextlib.ExitStack() as stack:
        _point_clients_at(stack.enter_context(pytest.MonkeyPatch.context()), ports["s3.port"])
        # A client keeps its endpoint, and an earlier test's server had another port.
        s3fs.S3FileSystem.clear_instance_cache()
        buckets._client.cache_clear()
        stack.callback(_remove_unix_sockets, ports.values())
        log = stack.enter_context((data / "log.txt").open("w"))
        server = stack.enter_context(subprocess.Popen(command, cwd=data, stdout=log, stderr=log))
        stack.callback(server.kill)

        def listening():
            assert server.poll() is None, (data / "log.txt").read_text()
            sockets = psutil.Process(server.pid).net_connections()
            return {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}

        wait_until(lambda: ("127.0.0.1", ports["s3.port"]) in listening(), "SeaweedFS to start")
        assert all(is_loopback(host) for host, _ in listening()), listening()
        files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        files.mkdir(BUCKET)
        # The first uploads stall until a volume is made, and may land long after their retries.
        files.pipe_file(PROBE, bytes(4096))
        yield S3(f"s3://{BUCKET}", files)


def _point_clients_at(patch, port):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        patch.setenv(name, value)


def _remove_unix_sockets(ports):
    for port in ports:
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            path.unlink()


def _free_ports(names):
    with contextlib.ExitStack() as stack:
        probes = {n: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for n in names}
        return {name: probe.getsockname()[1] for name, probe in probes.items()}
