"""One coordinator under thousands of busy agents and a long queue of many users' jobs."""

import contextlib
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.cluster.agents import DEVICES
from benchmarks.cluster.bench import Bench
from benchmarks.marks import Result
from quadriga.client import Client
from quadriga.wire.transport.channels import split_address
from tests.support.service.cluster import Cluster
from tests.support.service.secured import https_get, make_credentials
from tests.support.waiting import wait_until

AGENTS = 2000
GROWTH = 10
QUEUED_PER_AGENT = 5
# With AGENTS agents. Fewer agents have fewer of both in proportion.
USERS = 100
SWEEPS = 50
HOSTS_PER_JOB = (1, 1, 1, 1, 4)
STEPS_PER_JOB = (1, 600)
MEASURED_SECONDS = 45
SUBMITS_PER_SECOND = 20
SCRAPE_SECONDS = 15
AGENTS_LIFE_SECONDS = 600
PASSES = "quadriga_scheduling_pass_seconds"
SWEEP = {
    "task": "lm",
    "steps": 160,
    "batch_size": 256,
    "eval_every": 10,
    "resources": {"devices": DEVICES},
    "sweep": {
        "trials": 1000,
        "method": "bayes",
        "parameters": {
            "optimizer.learning_rate": {"min": 1e-4, "max": 1e-1, "log": True},
            "args.width": [64, 128],
        },
    },
}


class Measured(NamedTuple):
    agents: int
    users: int
    sweeps: int
    ended_trials: int
    queued: float
    running: float
    given_up: float
    submit_seconds: list[float]
    scrape_seconds: float
    series: int
    passes: float
    mean_pass_seconds: float
    slowest_pass_seconds: float
    cores: float
    memory_bytes: int


def load(bench: Bench) -> Iterator[Result]:
    small, large = (_measure(bench, bench.scaled(count)) for count in (AGENTS // GROWTH, AGENTS))
    detail = (
        f"{large.agents} agents, {large.users} users, {large.running:.0f} jobs running, "
        f"{large.queued:.0f} queued, {large.sweeps} sweeps with {large.ended_trials} trials ended"
    )
    yield Result("workers wrongly declared dead", large.given_up, "≤", 0, detail)
    submits = large.submit_seconds
    detail = f"median {1000 * statistics.median(submits):.1f} ms of {len(submits)}"
    yield Result("submit, 99th percentile, seconds", _p99(submits), "≤", 0.1, detail)
    detail = f"its bucket's bound; mean {1000 * large.mean_pass_seconds:.1f} ms of {large.passes:g}"
    yield Result("slowest scheduling pass, seconds", large.slowest_pass_seconds, "≤", 0.1, detail)
    yield Result(
        "slowest /metrics, seconds", large.scrape_seconds, "≤", 1, f"{large.series} series"
    )
    for what, unit, value in (
        ("processor time", "cores", lambda m: m.cores),
        ("memory", "MiB", lambda m: m.memory_bytes / 2**20),
        ("mean scheduling pass", "ms", lambda m: 1000 * m.mean_pass_seconds),
        ("median submit", "ms", lambda m: 1000 * statistics.median(m.submit_seconds)),
        ("/metrics", "ms", lambda m: 1000 * m.scrape_seconds),
    ):
        title = f"{what}, {large.agents} agents against {small.agents}"
        detail = f"{unit}: {value(large):.3g}/{value(small):.3g}"
        yield Result(title, value(large) / value(small), "≤", GROWTH, detail)


def _measure(bench: Bench, agents: int) -> Measured:
    folder = bench.scratch / f"load-{agents}"
    credentials = make_credentials(folder / "credentials")
    cluster = Cluster(folder, "--credentials", credentials / "coordinator")
    ca, viewer = ((credentials / "viewer" / name).read_text() for name in ("ca.crt", "token"))

    def fetch() -> str:
        return https_get(cluster.http, "/metrics", ca, viewer)[1]

    with cluster, ThreadPoolExecutor(16) as pool:
        coordinator = cluster.coordinator.family()[0]
        users = _users(cluster, credentials, max(2, USERS * agents // AGENTS))
        # These have no other jobs at first, which their trials would have to wait for.
        sweepers = max(1, SWEEPS * agents // AGENTS)
        sweeps, others = [user.submit(SWEEP) for user in users[:sweepers]], users[sweepers:]
        # One more job for each agent, since that many will be running.
        first = range((QUEUED_PER_AGENT + 1) * agents)
        owners = random.Random(0).choices(others, k=len(first))
        list(pool.map(_submit, owners, map(_usual_job, first)))
        cluster.enter_context(_simulated_agents(cluster.address, credentials / "worker", agents))
        wait_until(
            lambda: _total(fetch(), 'quadriga_workers{state="ready"}') == agents,
            "every agent to join",
            poll_seconds=5,
        )
        time.sleep(SCRAPE_SECONDS * bench.scale)
        seconds = bench.scaled(MEASURED_SECONDS)
        before, processor_before, began = fetch(), _processor_seconds(coordinator), time.time()
        scraping = pool.submit(_scrape, fetch, seconds)
        submits = []
        # On a fixed schedule, so that a slow answer does not put off the submits after it.
        for count in range(seconds * SUBMITS_PER_SECOND):
            time.sleep(max(0.0, began + count / SUBMITS_PER_SECOND - time.time()))
            user = users[count % len(users)]
            submits.append(pool.submit(_submit, user, _job_of_new_shape(count)))
        submit_seconds, scrapes = [submit.result() for submit in submits], scraping.result()
        cores = (_processor_seconds(coordinator) - processor_before) / (time.time() - began)
        after, memory_bytes = fetch(), coordinator.memory_info().rss
        trials = [trial for sweep in sweeps for trial in sweep.status().trials]

    def growth(series: str) -> float:
        return _total(after, series) - _total(before, series)

    passes = growth(f"{PASSES}_count")
    bounds = re.findall(rf'{PASSES}_bucket{{le="(.*)"}}', after)
    return Measured(
        agents=agents,
        users=len(users),
        sweeps=len(sweeps),
        ended_trials=sum(trial.has_ended for trial in trials),
        queued=min(_total(page, 'quadriga_jobs{state="queued"}') for page in (before, after)),
        running=_total(after, 'quadriga_jobs{state="running"}'),
        # Every worker is busy, so giving one up restarts a job.
        given_up=_total(after, "quadriga_job_restarts_total", 'cause="worker_lost"')
        + _total(after, 'quadriga_workers{state="lost"}'),
        submit_seconds=submit_seconds,
        scrape_seconds=max(scrapes),
        series=sum(not line.startswith("#") for line in after.splitlines()),
        passes=passes,
        mean_pass_seconds=growth(f"{PASSES}_sum") / passes,
        slowest_pass_seconds=next(
            float(bound) for bound in bounds if growth(f'{PASSES}_bucket{{le="{bound}"}}') == passes
        ),
        cores=cores,
        memory_bytes=memory_bytes,
    )


def _users(cluster: Cluster, credentials: Path, count: int) -> list[Client]:
    with Client(cluster.address, credentials=credentials / "admin") as admin:
        tokens = [admin.create_token(f"user-{number}")[0] for number in range(count)]
    ca = credentials / "user/ca.crt"
    return [cluster.enter_context(Client(cluster.address, token=token, ca=ca)) for token in tokens]


@contextlib.contextmanager
def _simulated_agents(address: str, credentials: Path, count: int) -> Iterator[None]:
    port, life = split_address(address)[1], AGENTS_LIFE_SECONDS
    options = (port, "--credentials", credentials, "--count", count, "--seconds", life)
    command = [sys.executable, "-m", "benchmarks.cluster.agents", *map(str, options)]
    with subprocess.Popen(command) as agents:
        try:
            yield
        finally:
            agents.kill()


def _usual_job(number: int) -> dict[str, object]:
    devices = DEVICES * HOSTS_PER_JOB[number % len(HOSTS_PER_JOB)]
    steps = random.Random(number).randint(*STEPS_PER_JOB)
    return {"task": "lm", "steps": steps, "batch_size": 256, "resources": {"devices": devices}}


def _job_of_new_shape(number: int) -> dict[str, object]:
    """The hardest kind to submit: nothing that the scheduler has decided so far applies to it."""
    most = DEVICES + 1 + number
    resources = {"min_devices": DEVICES, "max_devices": most}
    return _usual_job(number) | {"batch_size": most, "resources": resources}


def _submit(client: Client, keys: dict[str, object]) -> float:
    """Returns how long it took."""
    began = time.perf_counter()
    client.submit(keys)
    return time.perf_counter() - began


def _scrape(fetch: Callable[[], str], seconds: float) -> list[float]:
    durations = []
    for _ in range(max(1, round(seconds / SCRAPE_SECONDS))):
        time.sleep(min(seconds, SCRAPE_SECONDS) - 1)
        began = time.perf_counter()
        fetch()
        durations.append(time.perf_counter() - began)
    return durations


def _total(page: str, prefix: str, label: str = "") -> float:
    """The sum of the series that begin so and have the label, of which there must be one."""
    lines = [line for line in page.splitlines() if line.startswith(prefix) and label in line]
    if not lines:
        raise LookupError(f"/metrics has no {prefix}")
    return sum(float(line.rpartition(" ")[2]) for line in lines)


def _processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]
