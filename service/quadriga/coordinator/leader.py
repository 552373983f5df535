"""One term as the leading coordinator, from taking the database's lock until losing it.

The cluster changes in memory first, and the changes are committed in groups. What makes that
safe is one rule for every call: read the answer from memory, await `durable()`, then send it.
If a commit fails the term ends, and the next one starts again from what the database holds.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Executor
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy.exc import SQLAlchemyError

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.coordinator.state import clocks, deadlines, scheduling
from quadriga.coordinator.state.cluster import Changes, Cluster, Notifications
from quadriga.coordinator.store.engine import describe_error
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.store.write_batch import WriteBatch, batch_of
from quadriga.coordinator.store.writer import StoreWriter
from quadriga.coordinator.utilization import Utilization
from quadriga.coordinator.wakeups import Wakeups, wait_at_most

TICK_SECONDS = 0.1
# A tick this late means that the coordinator stalled.
LAG_SECONDS = 0.25
# A smaller jump of the clock harms no deadline.
CLOCK_JUMP_SECONDS = 0.5
PING_SECONDS = 1.0
DATABASE_TIMEOUT_SECONDS = 15.0
# After a scheduling pass, the scheduler rests for this many times the pass's CPU time.
PASS_REST = 9.0
# It rests up to this much longer while the coordinator is busy.
BUSY_PASS_REST_SECONDS = 1.0
# With more workers and queued jobs than this, a pass is too long for a submit to wait for.
SMALL_CLUSTER_SIZE = 1_000

P = ParamSpec("P")
T = TypeVar("T")
# The event is set once the commit is done, or the term is over.
Commit = asyncio.Event


class UnavailableError(Exception):
    """This coordinator cannot answer now. The caller should try again, or try another."""


class ClusterView(Protocol):
    """The part of a Leader that only reads. `quadriga ui` offers it from a database alone."""

    cluster: Cluster

    async def read(
        self, query: Callable[Concatenate[StoreReader, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    async def find_jobs(self, job_ids: Sequence[str]) -> list[Job]: ...

    async def find_sweeps(self, sweep_ids: Sequence[str]) -> list[Sweep]: ...

    async def durable(self) -> None: ...


class Leader:
    def __init__(
        self,
        cluster: Cluster,
        writer: StoreWriter,
        writer_thread: Executor,
        reader: StoreReader,
        reader_threads: Executor,
        timings: Timings,
    ) -> None:
        self.cluster = cluster
        self.worker_wakeups, self.job_wakeups = Wakeups(), Wakeups()
        self.sweeps_due, self.trials_unjudged = asyncio.Event(), asyncio.Event()
        self._writer, self._writer_thread = writer, writer_thread
        self._reader, self._reader_threads = reader, reader_threads
        self._timings = timings
        self._bundle_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.purge_lock = asyncio.Lock()
        """Whoever deletes the rows of a job in `remains`, or makes those of a fork, holds this."""
        self._is_over = False
        self._end_reason = "The coordinator is shutting down."
        self._clock_origin = time.time() - time.monotonic()
        self._utilization = Utilization(time.monotonic(), time.process_time())
        self._pass_wanted, self._commit_wanted = asyncio.Event(), asyncio.Event()
        self._next_pass = asyncio.Event()
        self._last_commit, self._next_commit = Commit(), Commit()
        self._last_commit.set()

    async def run(
        self, call_self: Callable[[], Awaitable[None]], *cleaning: Coroutine[Any, Any, None]
    ) -> None:
        """Returns only by raising, in an ExceptionGroup, what ended the term.

        `call_self` makes a call to this coordinator, which waits in line as any agent's does.
        """
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._schedule_forever())
                tasks.create_task(self._commit_forever())
                tasks.create_task(self._tick_forever(call_self))
                for chore in cleaning:
                    tasks.create_task(chore)
        except* UnavailableError as group:
            self._end_reason = str(group.exceptions[0])
            raise
        finally:
            self._is_over = True
            for event in (self._next_pass, self._next_commit, self._last_commit):
                event.set()
            self.worker_wakeups.wake_all()
            self.job_wakeups.wake_all()

    def now(self) -> float:
        """Returns Unix time. If the clock has jumped, it first moves the deadlines to match."""
        now = time.time()
        jump = now - time.monotonic() - self._clock_origin
        if abs(jump) > CLOCK_JUMP_SECONDS:
            self._clock_origin += jump
            clocks.follow_clock(self.cluster, jump)
        return now

    def publish(self) -> None:
        """Wakes the waiting calls and the scheduler. Call it after every change to the cluster.

        It starts no commit: changes that nobody waits for share the next tick's.
        """
        cluster = self.cluster
        notifications, cluster.notifications = cluster.notifications, Notifications()
        self.worker_wakeups.wake(notifications.worker_ids)
        self.job_wakeups.wake(notifications.job_ids)
        for seconds in notifications.queue_wait_seconds:
            self._timings.queue_wait.observe(seconds)
        if cluster.needs_scheduling:
            self._pass_wanted.set()
        if cluster.due_sweeps:
            self.sweeps_due.set()
        if cluster.unjudged_trials:
            self.trials_unjudged.set()

    async def scheduled(self) -> None:
        """Publishes, and waits for the scheduler to have seen the present state."""
        self.publish()
        if self.cluster.needs_scheduling:
            await self._await(self._next_pass)

    async def scheduled_if_quick(self) -> None:
        """Waits as `scheduled` does in a small cluster, and only publishes in a large one."""
        if self.is_large:
            self.publish()
        else:
            await self.scheduled()

    @property
    def is_large(self) -> bool:
        return len(self.cluster.workers) + len(self.cluster.queue) > SMALL_CLUSTER_SIZE

    async def give_way(self, most_seconds: float) -> None:
        """Waits while a large cluster keeps this process busy."""
        deadline = time.monotonic() + most_seconds
        while self.is_large and self._utilization.is_busy and time.monotonic() < deadline:
            await asyncio.sleep(TICK_SECONDS)

    async def durable(self, *, confirm_lead: bool = False) -> None:
        """Waits until everything now in memory is stored. Raises UnavailableError.

        `confirm_lead` asks the database even if nothing has changed, since a coordinator that
        has been deposed does not know it until then.
        """
        await self.committed(self._next_commit if confirm_lead else self.covering_commit())

    def covering_commit(self) -> Commit:
        """Returns the commit after which everything now in memory is stored."""
        return self._next_commit if self.cluster.changes else self._last_commit

    async def committed(self, commit: Commit) -> None:
        """Starts the commit if need be, and waits for it. Raises UnavailableError."""
        if commit is self._next_commit:
            self._commit_wanted.set()
        await self._await(commit)

    async def read(
        self, query: Callable[Concatenate[StoreReader, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs one of StoreReader's methods off the event loop. Raises UnavailableError."""
        return await self._call(self._reader_threads, lambda: query(self._reader, *args, **kwargs))

    async def find_jobs(self, job_ids: Sequence[str]) -> list[Job]:
        """Looks in memory, then in the database, and skips unknown ids. Raises UnavailableError."""
        cluster = self.cluster
        found = {id_: cluster.jobs[id_] for id_ in job_ids if id_ in cluster.jobs}
        if missing := [id_ for id_ in job_ids if id_ not in found]:
            found |= {job.id: job for job in await self.read(StoreReader.jobs_with_ids, missing)}
        return [job for id_ in job_ids if id_ in found and (job := cluster.present(found[id_]))]

    async def find_sweeps(self, sweep_ids: Sequence[str]) -> list[Sweep]:
        """Does for sweeps what `find_jobs` does."""
        held = self.cluster.sweeps
        found = {id_: held[id_] for id_ in sweep_ids if id_ in held}
        if missing := [id_ for id_ in sweep_ids if id_ not in found]:
            found |= {
                each.id: each for each in await self.read(StoreReader.sweeps_with_ids, missing)
            }
        kept = (id_ for id_ in sweep_ids if id_ in found and id_ not in self.cluster.removals)
        return [held.get(id_, found[id_]) for id_ in kept]

    def bundle_lock(self, digest: str) -> asyncio.Lock:
        """Whoever stores a bundle, gives it to a job or deletes it holds this."""
        return self._bundle_locks.setdefault(digest, asyncio.Lock())

    async def write(self, batch: WriteBatch) -> None:
        """Commits rows that are not part of the cluster's own changes. Raises UnavailableError."""
        await self._call(self._writer_thread, lambda: self._writer.commit(batch))

    async def _call(self, threads: Executor, function: Callable[[], T]) -> T:
        self._check()
        try:
            async with asyncio.timeout(DATABASE_TIMEOUT_SECONDS):
                result = await asyncio.get_running_loop().run_in_executor(threads, function)
        except (SQLAlchemyError, TimeoutError) as error:
            raise UnavailableError(f"The database failed: {describe_error(error)}") from error
        self._check()
        return result

    async def _await(self, event: asyncio.Event) -> None:
        if not self._is_over:
            await event.wait()
        self._check()

    def _check(self) -> None:
        if self._is_over:
            raise UnavailableError(self._end_reason)

    async def _schedule_forever(self) -> None:
        while True:
            await self._pass_wanted.wait()
            self._pass_wanted.clear()
            processor_before = time.thread_time()
            with self._timings.scheduling_pass.time():
                scheduling.schedule(self.cluster, self.now())
            rest_seconds = PASS_REST * (time.thread_time() - processor_before)
            self._next_pass.set()
            self._next_pass = asyncio.Event()
            self.publish()
            await asyncio.sleep(rest_seconds)
            await self.give_way(BUSY_PASS_REST_SECONDS)

    async def _commit_forever(self) -> None:
        while True:
            await wait_at_most(self._commit_wanted, PING_SECONDS)
            self._commit_wanted.clear()
            changes, self.cluster.changes = self.cluster.changes, Changes()
            self._last_commit, self._next_commit = self._next_commit, Commit()
            await self.write(batch_of(changes))
            self._last_commit.set()

    async def _tick_forever(self, call_self: Callable[[], Awaitable[None]]) -> None:
        while True:
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self._utilization = self._utilization.at(time.monotonic(), time.process_time())
            # Whatever holds up the agents' calls, a slow commit or a backlog of calls, holds up
            # the tick as well, and then their silence is not counted against them.
            await self.durable()
            if deadlines.is_awaiting_workers(self.cluster, self.now()):
                await call_self()
            if (lag_seconds := time.monotonic() - due) > LAG_SECONDS:
                deadlines.extend(self.cluster, lag_seconds)
            deadlines.tick(self.cluster, self.now())
            self.publish()
