"""Shows pages a cluster as its database has it, with no coordinator in between."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.relocation import with_paths_in
from quadriga.coordinator.state.cluster import Cluster
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.web.downsampling import CurveCaches
from quadriga.wire.step_blocks import StepBlock

# The speed of a running job is measured over this many of its last steps.
SPEED_STEPS = 100

P = ParamSpec("P")
T = TypeVar("T")


class StoredView:
    """A ClusterView for one request, which it answers on that request's own thread."""

    def __init__(self, reader: StoreReader, home: Path, *, is_live: bool) -> None:
        self._reader, self._home, now = reader, home, time.time()
        self.cluster = Cluster(worker_timeout_seconds=0)
        self.cluster.restore(*reader.snapshot(ended_since=now), now=now)
        # Restore what a coordinator keeps only in memory.
        for worker in self.cluster.workers.values():
            worker.has_called = is_live
        for job in self.cluster.running.values():
            for row in reader.history_before(job.number, job.training.step, SPEED_STEPS):
                if is_live and row.step > job.attempt.restored_step:
                    recent = job.training.recent_steps
                    recent.add(job.attempt.number, StepBlock.of(row), now=row.time)

    async def read(
        self, query: Callable[Concatenate[StoreReader, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return query(self._reader, *args, **kwargs)

    async def find_jobs(self, job_ids: Sequence[str]) -> list[Job]:
        found = {job.id: job for job in self._reader.jobs_with_ids(job_ids)} | self.cluster.jobs
        return [with_paths_in(self._home, found[job_id]) for job_id in job_ids if job_id in found]

    async def find_sweeps(self, sweep_ids: Sequence[str]) -> list[Sweep]:
        held = self.cluster.sweeps
        stored = self._reader.sweeps_with_ids([id_ for id_ in sweep_ids if id_ not in held])
        found = {sweep.id: sweep for sweep in stored} | held
        return [found[sweep_id] for sweep_id in sweep_ids if sweep_id in found]

    async def durable(self) -> None:
        """Returns at once, since all that it shows is stored."""


@dataclass(frozen=True)
class StoredContext:
    """The PageContext of one request to `quadriga ui`."""

    reader: StoreReader
    home: Path
    curve_caches: CurveCaches
    is_live: bool
    open_pages = None

    def view(self) -> StoredView:
        return StoredView(self.reader, self.home, is_live=self.is_live)

    def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run(work)
