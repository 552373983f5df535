"""The leading coordinator is killed while a job trains."""

import itertools
import statistics
import time
from collections.abc import Iterator

from benchmarks.cluster.bench import CPU_DEVICES, Bench
from benchmarks.marks import Result
from quadriga.client import Client
from tests.support.infrastructure.postgres import running_postgres
from tests.support.service.cluster import Processes
from tests.support.service.standby import CoordinatorPair

KILLS = 3
WATCHED_SECONDS = 5.0


def takeover(bench: Bench) -> Iterator[Result]:
    folder = bench.scratch / "takeover"
    with running_postgres() as database, Processes(folder) as processes:
        pair = CoordinatorPair(processes, database.url, folder / "checkpoints")
        processes.serve(
            *("worker", "--coordinator", pair.addresses, "--cpu-devices", CPU_DEVICES),
            *("--home", folder / "worker", "--compile-cache", bench.scratch / "compile-cache"),
        )
        client = processes.enter_context(Client(pair.addresses))
        job = bench.train(client)
        kill_times, outages = [], []
        for _ in range(bench.scaled(KILLS)):
            time.sleep(2 * WATCHED_SECONDS)
            leader = pair.wait_for_leader()
            kill_times.append(time.time())
            leader.process.kill()
            pair.wait_for_leader()
            job.status()
            outages.append(time.time() - kill_times[-1])
            time.sleep(WATCHED_SECONDS + 1)
            leader.start()
        attempts, times = job.status().attempts, [row["time"] for row in job.metrics()]

    def longest_gap(start: float) -> float:
        spans = itertools.pairwise(times)
        return max(b - a for a, b in spans if b > start and a < start + WATCHED_SECONDS)

    detail = "seconds: " + "/".join(f"{seconds:.2f}" for seconds in outages)
    yield Result("leader killed to standby serving, seconds", max(outages), "≤", 10, detail)
    after = max(longest_gap(killed) for killed in kill_times)
    before = max(longest_gap(killed - WATCHED_SECONDS) for killed in kill_times)
    usual = statistics.median(b - a for a, b in itertools.pairwise(times))
    detail = (
        f"ms: {1000 * after:.0f}/{1000 * before:.0f}, median {1000 * usual:.0f}; "
        f"{len(attempts) - 1} restarts"
    )
    yield Result("longest step after that kill against before it", after / before, "≤", 2, detail)
