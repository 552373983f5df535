"""A job of a million steps beside one of a thousand, both fed by a simulated agent."""

import statistics
import time
from collections.abc import Callable, Iterator

from benchmarks.cluster.agents import progress
from benchmarks.cluster.bench import Bench
from benchmarks.marks import Result
from quadriga.client import Job
from tests.support.service.cluster import Cluster
from tests.support.service.scripted_worker import ScriptedWorker

LONG_STEPS, SHORT_STEPS = 1_000_000, 1_000
STEPS_PER_REPORT = 1_000
THINNED_POINTS = 500
READINGS = 200


def long_job(bench: Bench) -> Iterator[Result]:
    steps = bench.scaled(LONG_STEPS)
    with Cluster(bench.scratch / "long-job") as cluster:
        coordinator = cluster.coordinator.family()[0]
        short, _ = _feed(cluster, SHORT_STEPS, lambda: 0)
        long, memory = _feed(cluster, steps, lambda: coordinator.memory_info().rss / 2**20)
        early = memory[len(memory) // 10]
        title = f"memory at step {steps:,} against a tenth of that"
        yield Result(title, memory[-1] / early, "≤", 1.05, f"MiB: {memory[-1]:.1f}/{early:.1f}")
        for what, read in (
            ("status", Job.status),
            ("thinned history", lambda job: job.metrics(max_points=THINNED_POINTS)),
        ):
            pairs = [(_timed(read, long), _timed(read, short)) for _ in range(READINGS)]
            slow, quick = map(statistics.median, zip(*pairs, strict=True))
            title = f"{what} at {steps:,} steps against {SHORT_STEPS:,}"
            yield Result(title, slow / quick, "≤", 1.25, f"ms: {1e3 * slow:.2f}/{1e3 * quick:.2f}")


def _feed(cluster: Cluster, steps: int, measure: Callable[[], float]) -> tuple[Job, list[float]]:
    """The job when it has ended, and a measurement after each report."""
    worker = ScriptedWorker(cluster.address)
    keys = {"task": "lm", "steps": steps, "batch_size": 8, "resources": worker.resources}
    job = cluster.client.submit(keys)
    worker.start()
    measurements = []
    for first in range(1, steps + 1, STEPS_PER_REPORT):
        event = progress(range(first, min(first + STEPS_PER_REPORT, steps + 1)))
        worker.report(progress=event.progress)
        measurements.append(measure())
    worker.exit("SUCCEEDED")
    if (stored := job.wait().step) != steps:
        raise RuntimeError(f"The history has {stored} of {steps} steps.")
    return job, measurements


def _timed(read: Callable[[Job], object], job: Job) -> float:
    began = time.perf_counter()
    read(job)
    return time.perf_counter() - began
