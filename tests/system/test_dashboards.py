"""Every query of every dashboard, put to a real Prometheus that watches a secured cluster.

A real job trains on the CPU. What only accelerators report comes from a second job, whose real
agent runs a scripted trainer on the stand-in driver.
"""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.infrastructure import grafana
from tests.support.infrastructure.nvidia_driver import stand_in_gpus
from tests.support.infrastructure.prometheus import Prometheus, running_prometheus, shipped_config
from tests.support.service.agent_process import AgentProcess
from tests.support.service.cluster import Processes
from tests.support.service.secured import JOB, SecuredCoordinator, make_credentials
from tests.support.training.tiny_job import TinyJob, wait_until_held
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

AWKWARD_NAME = r'a "b"} (c|d).* \ $job_id {{e}} 123abc"'
GPU_TRAINER = Path(__file__).parents[1] / "support/service/gpu_trainer.py"
NEEDS_ACCELERATORS = re.compile("quadriga_(gpu_|device_|train_mfu|host_probe)")


class Watched(NamedTuple):
    prometheus: Prometheus
    real_job: str
    gpu_job: str


@contextlib.contextmanager
def watched_cluster(folder):
    credentials = make_credentials(folder / "credentials")
    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(SecuredCoordinator(credentials, folder / "coordinator"))
        config = shipped_config([coordinator.http_address], credentials / "viewer")
        prometheus = stack.enter_context(running_prometheus(folder, config))
        stack.enter_context(Processes(folder)).serve(
            *("worker", "--coordinator", coordinator.address, "--http", "127.0.0.1:0"),
            *("--id", "cpu-host", "--home", folder / "cpu", "--cpu-devices", 2, "--no-spare"),
            *("--credentials", credentials / "worker"),
        )
        gpu_agent = AgentProcess(
            folder / "gpu.log",
            env=stand_in_gpus(folder / "driver"),
            coordinator=coordinator.address,
            credentials=str(credentials / "worker"),
            id="gpu-host",
            home=str(folder / "gpu"),
            http="127.0.0.1:0",
            cpu_devices=None,
            keep_spare=False,
            trainer_command=[sys.executable, "-P", str(GPU_TRAINER)],
        )
        stack.callback(gpu_agent.close)
        # A rate needs a sample from before the jobs start.
        wait_until(lambda: prometheus.query("up") == [1, 1, 1], "three targets", poll_seconds=0.5)

        overrides = ["resources.platform=cpu", "steps=100000", "optimizer.clip_norm=1"]
        tiny = TinyJob(folder).hold()
        real_job = coordinator.admin.submit(tiny.file, overrides=[*overrides, "name=regression"])
        gpus = {"platform": "gpu", "devices": 2}
        gpu_job = coordinator.admin.submit(
            JOB | {"name": AWKWARD_NAME, "steps": 100_000, "resources": gpus}
        )
        coordinator.admin.submit(JOB | {"resources": {"platform": "tpu"}})
        wait_until_held(real_job)
        yield Watched(prometheus, real_job.id, gpu_job.id)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with watched_cluster(tmp_path_factory.mktemp("watched")) as watched:
        yield watched


def chosen_for(target, watched, dashboard):
    """All, where a variable allows it, and otherwise the job that can have the data."""
    job = watched.gpu_job if NEEDS_ACCELERATORS.search(target["expr"]) else watched.real_job
    return {name: v.get("allValue", job) for name, v in grafana.variables(dashboard).items()}


@pytest.mark.parametrize("name", grafana.DASHBOARDS)
def test_every_query_returns_data_that_its_legend_tells_apart(watched, name):
    dashboard = grafana.DASHBOARDS[name]
    for title, target in grafana.targets(dashboard):
        chosen = chosen_for(target, watched, dashboard)
        series = wait_until(
            lambda target=target, chosen=chosen: grafana.results(
                watched.prometheus, target, chosen
            ),
            f"data for {title}: {target['expr']}",
            poll_seconds=0.5,
        )
        if not target.get("instant"):
            named = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
            legends = {tuple(labels[label] for label in named) for labels, _ in series}
            assert len(legends) == len(series), title


def test_every_variable_offers_its_choices_and_a_jobs_name_stays_text(watched):
    jobs = {
        watched.real_job: f"regression {watched.real_job}",
        watched.gpu_job: f"{AWKWARD_NAME} {watched.gpu_job}",
    }
    workers = {"cpu-host": "cpu-host", "gpu-host": "gpu-host"}
    wait_until(lambda: len(watched.prometheus.query("quadriga_job_devices")) == 2, "both jobs")
    assert {
        name: grafana.options(watched.prometheus, variable)
        for dashboard in grafana.DASHBOARDS.values()
        for name, variable in grafana.variables(dashboard).items()
    } == {"job_id": jobs, "jobs": jobs, "workers": workers}


def test_a_non_finite_step_raises_its_alert_and_nothing_else_fires(watched):
    def firing():
        alerts = watched.prometheus.get("alerts")["alerts"]
        return [alert["annotations"]["summary"] for alert in alerts if alert["state"] == "firing"]

    summaries = wait_until(firing, "an alert")
    assert summaries == [f"{AWKWARD_NAME} had a NaN or infinite loss or gradient."]
