"""Writes the series afresh for each scrape, so that none outlives its job.

The lines are written here because prometheus_client takes three times as long over them, which
is seconds for a large cluster.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from quadriga.coordinator.monitoring import series
from quadriga.coordinator.monitoring.series import Sample, Series
from quadriga.coordinator.state.cluster import Cluster

# The scrape runs on the gRPC loop, so it lets calls run after this many jobs. A call takes a
# dozen turns of the loop, and waits for that many jobs in each.
_JOBS_PER_YIELD = 5
_NOT_FINITE = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


async def scrape(cluster: Cluster | None, now: float) -> bytes:
    """Returns Prometheus's text format. A standby has no cluster, so it exports no job."""
    lines: defaultdict[Series, list[str]] = defaultdict(list)

    def add(samples: Iterable[Sample], shared_labels: str = "") -> None:
        for metric, value, label_value in samples:
            if value is None:
                continue
            labels = shared_labels
            if metric.label:
                labels = f"{labels},{_label(metric.label, label_value)}".removeprefix(",")
            selector, number = f"{{{labels}}}" if labels else "", repr(float(value))
            line = f"quadriga_{metric.name}{selector} {_NOT_FINITE.get(number, number)}\n"
            lines[metric].append(line)

    add([(series.LEADER, cluster is not None, "")])
    if cluster:
        add(series.cluster_samples(cluster))
        add(series.user_samples(cluster, now))
        for sweep in series.exported_sweeps(cluster):
            labels = f"{_label('sweep_id', sweep.id)},{_label('sweep_name', sweep.spec.name)}"
            add(series.sweep_samples(sweep), labels)
            await asyncio.sleep(0)
        for count, job in enumerate([job for job in cluster.jobs.values() if job.attempts], 1):
            labels = f"{_label('job_id', job.id)},{_label('job_name', job.spec.name)}"
            if job.trial:
                labels += f",{_label('sweep_id', job.sweep_id)}"
            add(series.job_samples(job, now), labels)
            if count % _JOBS_PER_YIELD == 0:
                await asyncio.sleep(0)
    return "".join(_heading(metric) + "".join(own) for metric, own in lines.items()).encode()


def _heading(metric: Series) -> str:
    kind = "counter" if metric.name.endswith("_total") else "gauge"
    return f"# HELP quadriga_{metric.name} {metric.help}\n# TYPE quadriga_{metric.name} {kind}\n"


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'
