"""Runs the images that `make test-images` has built. Its name keeps it out of the other runs."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.infrastructure.prometheus import require
from tests.support.service.site import ROOT, Site, wait_for_workers
from tests.support.training.tiny_job import TinyJob
from tests.support.waiting import wait_until


def buildah(*arguments):
    result = subprocess.run([require("buildah"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


class Container:
    """Shares the host's network, so its servers move to free loopback ports."""

    def __init__(self, site, name, image, mounts):
        self._site, self._name = site, name
        self._config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
        self._id = buildah("from", "--pull=never", image)
        site.callback(buildah, "rm", self._id)
        volumes = [f"--volume={source}:{target}" for target, source in mounts.items()]
        self._run = ["run", "--network=host", "--env=QUADRIGA_CREDENTIALS=/etc/quadriga", *volumes]

    def start(self, *arguments):
        command = self._command(*self._config["Entrypoint"], *arguments)
        self.process = self._site.spawn(self._name, command, {"HOME": os.environ["HOME"]})
        health_check = self._command(*self._config["Healthcheck"]["Test"][1:])

        def is_healthy():
            assert self.process.popen.poll() is None, self.process.stderr
            return subprocess.run(health_check, capture_output=True).returncode == 0

        wait_until(is_healthy, f"the {self._name} to be healthy", timeout=180, poll_seconds=1)

    def run(self, *command):
        return buildah(*self._command(*command)[1:])

    def _command(self, *words):
        def address(match):
            host = match[1] if match[1].isalpha() else self._name
            return f"127.0.0.1:{self._site.ports[host, int(match[2])]}"

        words = [re.sub(r"([\w.]+):(746\d)", address, word) for word in words]
        return ["buildah", *self._run, self._id, "--", *words]


@pytest.fixture
def site(tmp_path):
    """With the credentials of the Compose file."""
    shutil.copy(ROOT / "deploy/secure.sh", tmp_path)
    with Site(tmp_path) as site:
        site.spawn("secure", [tmp_path / "secure.sh"], {}).finish()
        yield site


def test_the_images_train_a_job_together_over_tls(site):
    credentials, checkpoints = site.folder / "credentials", site.volume("checkpoints")
    checkpoints.chmod(0o777)
    coordinator, worker = (
        Container(
            site, name, image, {"/etc/quadriga": credentials / name, "/checkpoints": checkpoints}
        )
        for name, image in (
            ("coordinator", "quadriga-coordinator"),
            ("worker", "quadriga-worker-cpu"),
        )
    )
    assert not re.search("jax|flax|orbax", coordinator.run("pip", "list"))
    worker.run("pip", "check")
    coordinator.start()
    worker.start("--coordinator", "coordinator:7460", "--cpu-devices", "2")
    client = site.client(credentials / "user", "coordinator")
    wait_for_workers(client, 1)

    job = client.submit(TinyJob(site.folder).file, overrides=["resources.devices=2"])
    status = job.wait(timeout=300)
    assert status.state == "SUCCEEDED", status.error
    assert job.metrics()[-1]["loss"] < job.metrics()[0]["loss"]
    assert (checkpoints / status.checkpoint.removeprefix("/checkpoints/")).stat().st_uid == 10001

    (init,) = (process for process in worker.process.family() if process.name() == "dumb-init")
    init.terminate()
    assert "Leaving once the trainers have saved" in worker.process.finish().stderr
