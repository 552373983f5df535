"""The commands that list workers and drain them."""

from typing import Annotated

import typer

from quadriga.cli.connection import connect
from quadriga.cli.options import AsJson, Coordinator
from quadriga.cli.terminal.output import show_result, table
from quadriga.client import WorkerStatus

_HEADER = ("ID", "STATE", "DEVICES", "FREE", "JOBS", "LABELS", "NOTE")


def workers(coordinator: Coordinator = None, as_json: AsJson = False) -> None:
    """List workers, their devices and the jobs on them."""
    with connect(coordinator) as service:
        show_result(service.client.workers(), as_json, _table)


def drain(
    id: Annotated[str, typer.Argument(metavar="WORKER", help="The id that `workers` shows.")],
    undo: Annotated[
        bool, typer.Option("--undo", help="End a drain or a quarantine instead.")
    ] = False,
    coordinator: Coordinator = None,
    as_json: AsJson = False,
) -> None:
    """Make a worker's jobs save and move away, and give it no more."""
    with connect(coordinator) as service:
        worker = service.client.drain(id, undo=undo)
    show_result(worker, as_json, lambda worker: _table([worker]))


def _table(workers: list[WorkerStatus]) -> str:
    return table([_HEADER, *map(_row, workers)])


def _row(worker: WorkerStatus) -> tuple[object, ...]:
    devices = f"{worker.devices} x {worker.device_kind or worker.platform}"
    labels = ",".join(f"{name}={value}" for name, value in worker.labels.items())
    jobs = ",".join(worker.jobs)
    reason = worker.reason or ""
    return worker.id, worker.state, devices, worker.free_devices, jobs or "-", labels or "-", reason
