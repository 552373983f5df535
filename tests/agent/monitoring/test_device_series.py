"""A real agent and NVIDIA's real binding, on a stand-in driver. None of this has run on a GPU."""

import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.infrastructure.nvidia_driver import stand_in_gpus
from tests.support.infrastructure.prometheus import fetch, require
from tests.support.waiting import wait_until

GIB = 2**30
SLOW_BOARD = {
    "gpu_memory_used_bytes": 1 * GIB,
    "gpu_memory_total_bytes": 8 * GIB,
    "gpu_utilization_ratio": 0.12,
    "gpu_temperature_celsius": 41,
}
FAST_BOARD = {
    "gpu_memory_used_bytes": 60 * GIB,
    "gpu_memory_total_bytes": 80 * GIB,
    "gpu_utilization_ratio": 0.97,
    "gpu_temperature_celsius": 68,
    "gpu_power_watts": 612.5,
    "gpu_power_limit_watts": 700,
}
MIG_INSTANCE = {
    "gpu_memory_used_bytes": 7 * GIB,
    "gpu_memory_total_bytes": 10 * GIB,
    "gpu_temperature_celsius": 55,
    "gpu_power_watts": 180.25,
    "gpu_power_limit_watts": 700,
}
REPORT_MEMORY = """
send(progress={"device_memory": [{"in_use_bytes": 0, "peak_bytes": 5, "limit_bytes": 9}]})
step(1)
hang()
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in_gpus(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def start_on_gpus(start_agent, driver):
    return lambda **env: start_agent(
        id="host", cpu_devices=None, keep_spare=False, http="127.0.0.1:0", env=driver | env
    )


def page(agent, **options):
    return fetch(f"http://{agent.summary['http']}/metrics", **options)


def samples(agent):
    families = text_string_to_metric_families(page(agent))
    return [s for family in families for s in family.samples if "device" in s.labels]


def readings(agent):
    """Each device's values, by their names."""
    devices = [{} for _ in range(agent.summary["devices"])]
    for sample in samples(agent):
        devices[int(sample.labels["device"])][sample.name.removeprefix("quadriga_")] = sample.value
    return devices


@pytest.mark.parametrize(
    ("visible", "expected", "boards"),
    [
        ("0,1", [FAST_BOARD, SLOW_BOARD], "ba"),
        ("1", [SLOW_BOARD], "a"),
        ("GPU-aaaa,GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb", [SLOW_BOARD, FAST_BOARD], "ab"),
        ("MIG-dddddddd-dddd-dddd-dddd-dddddddddddd", [MIG_INSTANCE], "c"),
    ],
)
def test_each_device_has_what_its_own_gpu_measures(start_on_gpus, visible, expected, boards):
    agent = start_on_gpus(CUDA_VISIBLE_DEVICES=visible)
    assert readings(agent) == expected
    uuids = {sample.labels["device"]: sample.labels["uuid"] for sample in samples(agent)}
    assert [uuid[:5] for uuid in uuids.values()] == [f"GPU-{board}" for board in boards]


def test_an_older_driver_still_gives_the_temperature(start_on_gpus, tmp_path):
    agent = start_on_gpus(**stand_in_gpus(tmp_path / "old", "-DOLD_DRIVER"))
    assert readings(agent) == [FAST_BOARD, SLOW_BOARD]


@pytest.mark.parametrize("library", ["libnvidia-ml.so.1", "libcuda.so.1"])
def test_a_worker_without_the_sensors_says_so_and_trains(
    coordinator, start_on_gpus, tmp_path, library
):
    env = stand_in_gpus(tmp_path / "partial")
    # Broken rather than missing, or a host with a real driver would load that.
    (tmp_path / "partial" / library).write_bytes(b"no library")
    agent = start_on_gpus(**env)
    assert coordinator.assign("step(1)").outcome() == "SUCCEEDED"
    assert readings(agent) == [{}, {}]
    assert "No GPU utilisation, temperature or power" in agent.stderr


def test_a_gpu_that_hangs_costs_one_scrape_and_never_the_health_check(start_on_gpus, tmp_path):
    fault = tmp_path / "fault"
    agent = start_on_gpus(HANG_WHILE_THERE_IS=str(fault))
    fault.touch()
    with pytest.raises(TimeoutError):
        page(agent, timeout=1)
    assert fetch(f"http://{agent.summary['http']}/healthz") == "ok\n"
    assert readings(agent) == [{}, {}]
    fault.unlink()
    assert readings(agent) == [FAST_BOARD, SLOW_BOARD]


def test_a_trainers_memory_shows_on_its_device_for_as_long_as_it_runs(coordinator, start_agent):
    agent = start_agent(id="host", http="127.0.0.1:0")
    trainer = coordinator.assign(REPORT_MEMORY, devices=[1])
    wait_until(lambda: trainer.steps, "a step")
    memory = {
        "device_memory_in_use_bytes": 0,
        "device_memory_peak_bytes": 5,
        "device_memory_limit_bytes": 9,
    }
    assert readings(agent) == [{}, memory]
    labels = {"worker": "host", "device": "1", "job_id": trainer.assignment.job_id}
    assert [sample.labels for sample in samples(agent)] == [labels] * 3
    assert not any(progress.device_memory for progress in trainer.of_kind("progress"))
    coordinator.withdraw(trainer)
    wait_until(lambda: not samples(agent), "the series to leave")


def test_the_manual_lists_the_device_series_and_promtool_accepts_them(coordinator, start_on_gpus):
    agent = start_on_gpus()
    trainer = coordinator.assign(REPORT_MEMORY)
    wait_until(lambda: trainer.steps, "a step")
    manual = (
        (Path(__file__).parents[3] / "docs/operator/workers.md")
        .read_text()
        .partition("## Metrics")[2]
    )
    assert set(readings(agent)[0]) == set(re.findall(r"`((?:gpu|device)_\w+_\w+)`", manual))
    lint = [require("promtool"), "check", "metrics"]
    linted = subprocess.run(lint, input=page(agent), text=True, capture_output=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, "")
