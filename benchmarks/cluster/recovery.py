"""What a killed trainer costs: the time until the next step, and goodput."""

import contextlib
import itertools
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator

from benchmarks.cluster.bench import CPU_DEVICES, Bench, wait_for_a_step
from benchmarks.marks import Result
from quadriga.client import Job
from tests.support.service.cluster import Cluster

KILLS = 3
SECONDS_BETWEEN_KILLS = 12
GOODPUT_MINUTES = 3
STEPS_PER_STRETCH = 10


def recovery(bench: Bench) -> Iterator[Result]:
    ours = []
    with _training(bench, "recovery") as (job, kill):
        for attempt in range(2, bench.scaled(KILLS) + 2):
            time.sleep(SECONDS_BETWEEN_KILLS)
            killed = kill()
            ours.append(wait_for_a_step(job, attempt) - killed)
    theirs = _ray_recoveries(bench)
    ratio = statistics.median(ours) / statistics.median(theirs)
    detail = f"seconds: {_listed(ours)} against {_listed(theirs)}"
    yield Result("kill to next step against Ray Train", ratio, "≤", 0.25, detail)


def goodput(bench: Bench) -> Iterator[Result]:
    minutes = bench.scaled(GOODPUT_MINUTES)
    with _training(bench, "goodput") as (job, kill):
        time.sleep(SECONDS_BETWEEN_KILLS)
        began, before = time.time(), job.status().seconds_spent
        for minute in range(minutes):
            _sleep_until(began + 60 * minute + 30)
            kill()
        _sleep_until(began + 60 * minutes)
        ended, after = time.time(), job.status().seconds_spent
        time.sleep(1)  # For the last steps' reports.
        times = [row["time"] for row in job.metrics() if began <= row["time"] <= ended]
    # The median leaves out the stretches with a save, a restart or a spare trainer's imports.
    starts = times[::STEPS_PER_STRETCH]
    stretches = [end - start for start, end in itertools.pairwise(starts)]
    step_seconds = statistics.median(stretches) / STEPS_PER_STRETCH
    share = len(times) * step_seconds / (ended - began)
    detail = f"{len(times)} steps of {1000 * step_seconds:.1f} ms kept in {ended - began:.0f} s"
    yield Result("goodput with a kill a minute, by the wall clock", share, "≥", 0.92, detail)
    spent = {use: seconds - before.get(use, 0.0) for use, seconds in after.items()}
    detail = "seconds: " + ", ".join(f"{use} {s:.1f}" for use, s in spent.items() if s >= 0.05)
    yield Result("the same, as exported", spent["steps"] / sum(spent.values()), "≥", 0.92, detail)


@contextlib.contextmanager
def _training(bench: Bench, name: str) -> Iterator[tuple[Job, Callable[[], float]]]:
    """A job that trains, and a function that kills its trainer and says when."""
    with Cluster(bench.scratch / name) as cluster:
        cache = ("--compile-cache", bench.scratch / "compile-cache")
        worker = cluster.start_worker("host", *cache, devices=CPU_DEVICES)

        def kill() -> float:
            pid, now = worker.launched()[-1].pid, time.time()
            os.kill(pid, signal.SIGKILL)
            return now

        yield bench.train(cluster.client), kill


def _ray_recoveries(bench: Bench) -> list[float]:
    options = {
        "--kills": bench.scaled(KILLS),
        "--seconds-between": SECONDS_BETWEEN_KILLS,
        "--cpu-devices": CPU_DEVICES,
        "--folder": bench.scratch / "ray",
    }
    return list(bench.run_ray("ray_train", options))


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.time()))


def _listed(seconds: list[float]) -> str:
    return "/".join(f"{one:.2f}" for one in seconds)
