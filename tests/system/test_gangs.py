"""Jobs that span two workers, as two processes with real collectives between them."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from jax.profiler import ProfileData
from prometheus_client.parser import text_string_to_metric_families

from tests.support.infrastructure.prometheus import fetch
from tests.support.service.cluster import Cluster
from tests.support.training import gang_task, noisy_task
from tests.support.training.reading import batch_at, loader_of
from tests.support.training.tiny_job import assert_close
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

KEYS = {
    "task": "task.py:build",
    "steps": 20,
    "batch_size": 8,
    "microbatch_size": 2,
    "optimizer": {"name": "sgd", "learning_rate": 0.02},
    "resources": {"devices": 4},
    "retries": {"failures": 0},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory, compile_cache):
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        for host in "ab":
            cluster.start_worker(host, "--compile-cache", compile_cache, env={"HOST": host})
        wait_until(lambda: len(cluster.client.workers()) == 2, "both workers")
        yield cluster


@pytest.fixture
def submit(pair, tmp_path):
    shutil.copy(gang_task.__file__, tmp_path / "task.py")
    jobs = []

    def submit(**keys):
        jobs.append(pair.client.submit(KEYS | keys, folder=tmp_path))
        return jobs[-1]

    yield submit
    for job in jobs:
        job.cancel()


@pytest.fixture(scope="module")
def history_on_one_device(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    shutil.copy(gang_task.__file__, folder / "task.py")
    job = pair.client.submit(KEYS | {"resources": {"devices": 1}}, folder=folder)
    status = job.wait(timeout=120)
    assert status.state == "SUCCEEDED", status.error
    return job.metrics()


def test_each_host_reads_only_its_own_rows(submit):
    job = submit()
    assert job.wait(timeout=120).state == "SUCCEEDED"
    wait_until(lambda: sum(line.text.startswith("read 20") for line in job.logs()) == 4, "the log")
    rows = {0: set(), 1: set()}
    for line in job.logs():
        if line.text.startswith("read "):
            rows[line.rank].update(json.loads(line.text.split(" ", 2)[2]))
    assert rows == {rank: {row for row in range(160) if row % 8 // 4 == rank} for rank in rows}


def test_reader_processes_on_two_hosts_draw_what_one_thread_would(submit, tmp_path):
    shutil.copy(noisy_task.__file__, tmp_path / "task.py")
    job = submit(args={"seconds": 0.05}, steps=30)
    status = job.wait(timeout=240)
    assert status.state == "SUCCEEDED", status.error
    alone = loader_of(noisy_task.Noisy(0), size=8)
    expected = [batch_at(alone, step)["x"].mean() for step in range(1, 31)]
    assert [line["x"] for line in job.metrics()] == pytest.approx(expected)
    wait_until(
        lambda: {line.rank for line in job.logs() if line.text == "in a reader"} == {0, 1},
        "readers on both hosts",
    )


@pytest.mark.parametrize("strategy", ["shard_map", "pmap"])
def test_two_hosts_train_and_evaluate_a_remainder_as_one_device_does(
    submit, history_on_one_device, strategy
):
    gang = submit(parallelism={"strategy": strategy})
    status = gang.wait(timeout=120)
    assert status.state == "SUCCEEDED", status.error
    assert len(status.attempts[-1].workers) == 2
    assert_close(gang.metrics(), history_on_one_device)
    assert status.metrics["eval/y"] == pytest.approx((gang_task.EVAL_EXAMPLES - 1) / 2)


NOTES_LOWERING = """
import jax

lower = jax.stages.Traced.lower

def noting(*arguments, **options):
    print("lowered")
    return lower(*arguments, **options)

jax.stages.Traced.lower = noting
"""


def test_a_gang_loads_its_programs_if_all_hosts_compiled_them_together(
    history_on_one_device, tmp_path
):
    folder = tmp_path / "job"
    folder.mkdir()
    task = Path(gang_task.__file__).read_text()
    (folder / "task.py").write_text(task + NOTES_LOWERING)
    with Cluster(tmp_path / "cluster") as cluster:
        for host in "ab":  # Each has a compile cache of its own.
            cluster.start_worker(host, env={"HOST": host})

        def ranks_that_lower():
            job = cluster.client.submit(KEYS, folder=folder)
            status = job.wait(timeout=120)
            assert status.state == "SUCCEEDED", status.error
            assert_close(job.metrics(), history_on_one_device)
            return {line.rank for line in job.logs() if line.text == "lowered"}

        assert ranks_that_lower() == {0, 1}
        entries = (cluster.folder / "b/compile-cache").glob("quadriga-*")
        first = {entry: entry.read_bytes() for entry in entries}
        assert ranks_that_lower() == set()

        for entry in first:
            entry.unlink()
        assert ranks_that_lower() == {0, 1}

        for entry, content in first.items():
            entry.write_bytes(content)
        assert ranks_that_lower() == {0, 1}


# As on a TPU slice, where the hardware numbers the processes.
RANKS_REVERSED = """
import jax

initialize = jax.distributed.initialize

def reversed_ranks(process_id, coordinator_address, coordinator_bind_address, **options):
    options["coordinator_bind_address"] = coordinator_address
    initialize(coordinator_address, process_id=1 - process_id, **options)
    print("reversed")

jax.distributed.initialize = reversed_ranks
"""


def test_a_gang_goes_by_the_coordinators_ranks_where_jax_has_others(
    submit, history_on_one_device, tmp_path_factory
):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(RANKS_REVERSED)
    env = {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    gang = submit(parallelism={"strategy": "fsdp"}, env=env)
    status = gang.wait(timeout=120)
    assert status.state == "SUCCEEDED", status.error
    assert_close(gang.metrics(), history_on_one_device)
    assert status.checkpoint_step == KEYS["steps"]
    assert {line.rank for line in gang.logs() if line.text == "reversed"} == {0, 1}
    first_reads = {line.rank for line in gang.logs() if line.text.startswith("read 1 [0")}
    assert first_reads == {0}


@pytest.mark.parametrize("host", "ab")
def test_an_exception_on_one_host_is_named_and_not_its_echo(submit, host):
    status = submit(args={"trouble": "fail", "host": host}).wait(timeout=120)
    assert [(one.outcome, one.cause_worker_id) for one in status.attempts] == [("FAILED", host)]
    assert status.error.endswith("ValueError: this host's disk is bad")


@pytest.mark.parametrize(
    ("host", "save_every"), [("a", 100), ("b", 100), ("b", gang_task.TROUBLED_STEP - 1)]
)
def test_a_hang_names_the_stuck_host_and_saves_every_process_stack(submit, host, save_every):
    keys = {"hang_timeout_seconds": 3, "checkpoint": {"every": save_every}}
    job = submit(args={"trouble": "hang", "host": host}, **keys)
    (attempt,) = job.wait(timeout=120).attempts
    assert (attempt.outcome, attempt.cause_worker_id) == ("HUNG", host)
    hosts, log = list(attempt.workers), list(job.logs())
    assert {hosts[line.rank] for line in log if "in run_attempt" in line.text} == {"a", "b"}
    assert {hosts[line.rank] for line in log if "in wait_for_ever" in line.text} == {host}


def test_a_slow_host_shows_in_the_metrics(pair, submit):
    job = submit(args={"trouble": "crawl", "host": "b"}, steps=100_000)

    def by_worker(name):
        families = text_string_to_metric_families(fetch(f"http://{pair.http}/metrics"))
        samples = (sample for family in families for sample in family.samples)
        own = (s for s in samples if s.name == name and s.labels["job_id"] == job.id)
        return {sample.labels["worker"]: sample.value for sample in own}

    wait_until(
        lambda: by_worker("quadriga_host_probe_seconds").keys() == {"a", "b"},
        "each host to time its devices",
        timeout=120,
        poll_seconds=0.5,
    )
    waited = by_worker("quadriga_host_data_wait_seconds_total")
    assert waited["b"] > 5 * waited["a"]


def test_workers_that_do_not_share_the_checkpoint_location_are_told_before_training(pair, submit):
    own_folder = Path("/proc/self/cwd")
    if not own_folder.exists():
        pytest.skip("needs /proc, to give each trainer another folder under one path")
    pair.client.drain("a")
    job = submit()
    location = Path(job.status().checkpoint_location)
    location.parent.mkdir(exist_ok=True)
    location.symlink_to(own_folder)
    pair.client.drain("a", undo=True)
    status = job.wait(timeout=120)
    assert (status.state, status.step) == ("FAILED", 0)
    assert "All workers must see the same checkpoint location" in status.error


def test_a_running_gang_is_traced_on_both_hosts_and_trains_on(pair, submit, tmp_path):
    job = submit(steps=10**6, args={"trouble": "crawl", "host": "a"})
    wait_until(lambda: job.status().state == "RUNNING", "the job's start")
    copy = tmp_path / "my trace"
    command = pair.command("profile", job.id, "--steps", 3, "--output", copy).finish()
    assert command.stdout == f"{copy}\n" and "ui.perfetto.dev" in command.stderr
    for rank in ("rank-00000", "rank-00001"):
        events = json.loads(gzip.decompress((copy / f"{rank}.perfetto.json.gz").read_bytes()))
        assert sum("all-reduce" in str(e) or "psum" in str(e) for e in events["traceEvents"]) >= 3
        planes = ProfileData.from_file(str(copy / f"plugins/profile/trace/{rank}.xplane.pb")).planes
        assert "/host:CPU" in [plane.name for plane in planes]

    assert Path(job.profile(steps=1)).parts[-3:] == (job.id, "profiles", "2")
    step = job.status().step
    wait_until(lambda: job.status().step > step, "another step")
    assert len(job.cancel().attempts) == 1
    job.wait(timeout=120)
    assert "Only a running job can be profiled" in pair.command("profile", job.id).finish(2).stderr
