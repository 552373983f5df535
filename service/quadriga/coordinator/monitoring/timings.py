"""The coordinator's latency histograms, which persist when it loses or gains the lead."""

from functools import partial

from prometheus_client import CollectorRegistry, Histogram

_QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SLOW = (0.01, 0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)


class Timings:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        histogram = partial(Histogram, namespace="quadriga", registry=self.registry)
        self.rpc = histogram(
            "rpc_duration_seconds",
            "Time to answer a call, less any time for which it was held.",
            ["method", "code"],
            buckets=_QUICK,
        )
        self.queue_wait = histogram(
            "queue_wait_seconds", "Time that a job spent queued before an attempt.", buckets=_SLOW
        )
        self.scheduling_pass = histogram(
            "scheduling_pass_seconds", "Time of one scheduling pass.", buckets=_QUICK
        )
