"""The workers as targets for Prometheus's HTTP service discovery."""

import re
from collections.abc import Iterable
from typing import Any

from quadriga.coordinator.model.entities import Worker, worker_state_name


def target_groups(workers: Iterable[Worker]) -> list[dict[str, Any]]:
    """Lists every worker's address, also of a lost one, whose metrics may say what went wrong.

    Where a new worker has taken an old one's address, the address is listed once.
    """
    by_address = {
        worker.info.http_address: worker
        for worker in sorted(workers, key=lambda w: (not w.lost, w.info.incarnation))
        if worker.info.http_address
    }
    return [
        {"targets": [address], "labels": _labels(worker)}
        for address, worker in by_address.items()
        if not worker.is_retired
    ]


def _labels(worker: Worker) -> dict[str, str]:
    """Uses only __meta_ labels, so that an address is one target however many list it."""
    info = worker.info
    facts = {
        "worker_id": info.id,
        "state": worker_state_name(worker.state),
        "hostname": info.hostname,
        "platform": info.platform,
        "device_kind": info.device_kind,
        **{f"label_{key}": value for key, value in sorted(info.labels.items())},
    }
    # One invalid name would make Prometheus refuse the whole list.
    return {f"__meta_quadriga_{re.sub('[^A-Za-z0-9]', '_', key)}": facts[key] for key in facts}
