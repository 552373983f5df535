"""The Compose file and the systemd unit, read by their own programs and run as real processes."""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.infrastructure.postgres import running_postgres
from tests.support.infrastructure.prometheus import Prometheus, require
from tests.support.service.cluster import wait_until_gone
from tests.support.service.site import DEPLOY, PATH, Site, entry_point, free_port, wait_for_workers
from tests.support.training.tiny_job import CHECKPOINT_STEP, STEPS, TinyJob, wait_until_held
from tests.support.waiting import wait_until

UNIT = DEPLOY / "systemd/quadriga-worker.service"
OWN_SETTINGS = ("COMPOSE_", "QUADRIGA_")


def run(*command):
    env = {name: value for name, value in os.environ.items() if not name.startswith(OWN_SETTINGS)}
    result = subprocess.run(command, env=env | {"PATH": PATH}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def secured_copy(folder):
    ignore = shutil.ignore_patterns("credentials", ".env")
    deploy = shutil.copytree(DEPLOY, folder / "my deploy", symlinks=True, ignore=ignore)
    run(deploy / "secure.sh", "--host", "head.example.com")
    return deploy


def services_of(deploy, *files):
    options = [f"--file={deploy / file}" for file in ("compose.yaml", *files)]
    return json.loads(run(require("docker-compose"), *options, "config", "--format=json"))[
        "services"
    ]


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    return secured_copy(tmp_path_factory.mktemp("compose"))


@pytest.fixture(scope="module")
def services(deploy):
    return services_of(deploy, "compose.cpu.yaml")


def test_the_worker_reserves_the_gpus_unless_it_is_for_cpus(deploy, services):
    worker = services_of(deploy)["worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert worker["build"]["args"]["EXTRAS"].startswith("cuda")
    assert not services["worker"].get("deploy")
    assert not services["worker"]["build"]["args"]["EXTRAS"]


def test_no_port_leaves_loopback_and_jobs_reach_neither_the_database_nor_grafana(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    shared = services["worker"]["networks"].keys()
    neighbours = {name for name in services if shared & services[name]["networks"].keys()}
    assert neighbours == {"coordinator", "prometheus", "worker"}


def test_containers_can_read_their_own_credentials_and_other_users_of_the_host_none(
    deploy, services
):
    assert stat.S_IMODE((deploy / "credentials").stat().st_mode) == 0o700
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    mounted = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert all(path.exists() for path in mounted)
    folders = [path for path in mounted if path.parent == deploy / "credentials"]
    assert sorted(folder.name for folder in folders) == ["coordinator", "viewer", "worker"]
    for folder in folders:
        assert folder.stat().st_mode & stat.S_IXOTH
        assert all(file.stat().st_mode & stat.S_IROTH for file in folder.iterdir())


def test_grafana_opens_on_a_dashboard_that_exists(services):
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert (DEPLOY / Path(home).relative_to("/etc")).is_file()


def test_each_site_has_passwords_of_its_own_and_keeps_them(services, tmp_path):
    def passwords(services):
        env = services["postgres"]["environment"] | services["grafana"]["environment"]
        return {env["POSTGRES_PASSWORD"], env["GF_SECURITY_ADMIN_PASSWORD"]}

    other = secured_copy(tmp_path)
    first = passwords(services_of(other))
    run(other / "secure.sh")
    assert passwords(services_of(other)) == first
    assert len(first | passwords(services)) == 4


def test_a_head_for_other_hosts_opens_only_the_coordinator_and_shares_checkpoints(tmp_path):
    deploy = secured_copy(tmp_path)
    (deploy / ".env").write_text("QUADRIGA_BIND=0.0.0.0\nQUADRIGA_SHARED_FOLDER=/mnt/runs\n")
    (deploy / "credentials/bucket.env").write_text("AWS_REGION=eu-west-1\n")
    services = services_of(deploy)
    hosts = {
        n: {port["host_ip"] for port in s["ports"]} for n, s in services.items() if "ports" in s
    }
    assert hosts == {"coordinator": {"0.0.0.0"}, "grafana": {"127.0.0.1"}}
    for service in (services["coordinator"], services["worker"]):
        assert {v["target"]: v["source"] for v in service["volumes"]}["/checkpoints"] == "/mnt/runs"
        assert service["environment"]["AWS_REGION"] == "eu-west-1"


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    def complaints(text):
        (tmp_path / UNIT.name).write_text(text.replace("/opt/quadriga", sys.prefix))
        command = [require("systemd-analyze"), "verify", "--man=no", tmp_path / UNIT.name]
        output = subprocess.run(command, capture_output=True, text=True).stderr
        return [line for line in output.splitlines() if UNIT.name in line]

    assert complaints(UNIT.read_text()) == []
    assert "KillMod" in complaints(UNIT.read_text().replace("KillMode", "KillMod"))[0]


class Compose(Site):
    def __init__(self, folder, services):
        super().__init__(folder)
        self.services = services

    def mounts(self, name):
        # What is not mounted there is the container's own.
        mounts = {"/var/lib/quadriga": self.volume(f"container-{name}")}
        for volume in self.services[name]["volumes"]:
            source = volume["source"]
            mounts[volume["target"]] = (
                Path(source) if volume["type"] == "bind" else self.volume(source)
            )
        return mounts

    def up(self, name):
        service = self.services[name]
        command = [*entry_point(service["build"]["target"]), *service["command"]]
        return self.start(name, command, service["environment"], self.mounts(name))

    def up_postgres(self):
        """With the user, database and password that its image would make."""
        server, env = (
            self.enter_context(running_postgres()),
            self.services["postgres"]["environment"],
        )
        self.ports["postgres", 5432], user = server.port, env["POSTGRES_USER"]
        server.add_user_with_database(user, env["POSTGRES_PASSWORD"])

    def up_prometheus(self):
        """With its image's configuration file."""
        mounts, folder = self.mounts("prometheus"), self.volume("etc-prometheus")
        for target, source in mounts.items():
            if Path(target).parent == Path("/etc/prometheus"):
                text = re.sub("(?m)^ *#.*", "", source.read_text())
                if target.endswith("prometheus.yml"):
                    text = self.localize(text, "prometheus", mounts)
                (folder / Path(target).name).write_text(text)
        address = f"127.0.0.1:{free_port()}"
        command = [
            require("prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={mounts['/prometheus']}",
            f"--web.listen-address={address}",
        ]
        process = self.spawn("prometheus", command, {})
        process.wait_for(lambda: "ready to receive" in process.stderr, "its start")
        return Prometheus(address)


@pytest.fixture
def compose(deploy, services, tmp_path):
    """With its database and its coordinator up."""
    with Compose(tmp_path / "site", services) as site:
        site.up_postgres()
        trust = {"ca": deploy / "credentials/user/ca.crt", "name": "coordinator"}
        site.up("coordinator").wait_for(
            lambda: site.status("coordinator", 7461, "/readyz", **trust) == 200, "leading"
        )
        yield site


@pytest.mark.slow
def test_a_job_is_watched_and_saves_when_its_worker_is_stopped(deploy, compose, tmp_path):
    client = compose.client(deploy / "credentials/user", "coordinator")
    worker = compose.up("worker")
    wait_for_workers(client, 1)
    prometheus = compose.up_prometheus()
    tiny = TinyJob(tmp_path).hold()
    job = client.submit(tiny.file)
    trainers = wait_until_held(job)
    wait_until(lambda: prometheus.query("up") == [1, 1], "both scrapes", poll_seconds=0.5)
    wait_until(lambda: prometheus.query("quadriga_train_loss"), "the loss", poll_seconds=0.5)

    worker.popen.terminate()
    worker.finish()
    wait_until_gone(trainers)
    tiny.release()
    compose.up("worker")

    status = job.wait(timeout=120)
    stopped, resumed = status.attempts
    assert (status.state, status.step) == ("SUCCEEDED", STEPS)
    assert resumed.restored_step == stopped.last_step > CHECKPOINT_STEP
    assert resumed.workers.keys() == stopped.workers.keys()
    assert Path(status.checkpoint).is_relative_to(compose.mounts("worker")["/checkpoints"])


def settings_in(file):
    return dict(re.findall(r"(?m)^(\w+)=(.*)", file.read_text().replace("\\\n", "")))


@pytest.mark.slow
def test_a_host_with_the_unit_joins_and_trains(deploy, compose, tmp_path):
    unit = settings_in(UNIT)
    env = dict(word.split("=") for word in unit["Environment"].split())
    env |= settings_in(DEPLOY / "systemd" / Path(unit["EnvironmentFile"]).name)
    env |= {"JAX_PLATFORMS": "cpu", "WORKER_OPTIONS": "--label zone=east"}
    command = shlex.split(re.sub(r"\$(\w+)", lambda match: env[match[1]], unit["ExecStart"]))
    mounts = {
        "/opt/quadriga": Path(sys.prefix),
        "/etc/quadriga": deploy / "credentials",
        f"/var/lib/{unit['StateDirectory']}": compose.volume("state"),
    }
    compose.ports["head.example.com", 7460] = compose.ports["coordinator", 7460]
    worker = compose.start("gpu-host", command, env, mounts)

    client = compose.client(deploy / "credentials/user", "coordinator")
    job = client.submit(TinyJob(tmp_path).file, overrides=["resources.labels.zone=east"])
    assert job.wait(timeout=120).state == "SUCCEEDED"
    worker.popen.terminate()
    worker.finish()
    grace_seconds = int(command[command.index("--grace-seconds") + 1])
    assert (unit["KillMode"], int(unit["TimeoutStopSec"])) == ("mixed", grace_seconds + 30)
