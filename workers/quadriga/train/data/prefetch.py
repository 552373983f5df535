"""Reads batches before they are needed.

A user's data code need not be thread-safe, so one thread runs it. If that is too slow, loader
processes take over. A batch is the same wherever it is read, so the trainer reads what they cannot.
"""

import contextlib
import functools
import itertools
import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from quadriga.train.core.errors import TaskError, TrainingError
from quadriga.train.data import loader_process
from quadriga.train.data.fields import HostBatch
from quadriga.train.data.loader_process import LoaderDiedError, LoaderError, LoaderProcess, Read
from quadriga.train.data.read_lock import READ_LOCK

Item = TypeVar("Item")

TIMEOUT_SECONDS = 30.0
"""A loader process is stuck if a read takes this much longer than `_TIMEOUT_READS` usual ones."""
_TIMEOUT_READS = 20
_START_SECONDS = 120.0
_TRIAL_SECONDS = 2.0
"""Training waits this long, plus two usual reads, for new processes to repeat a known batch."""
CLOSE_SECONDS = 5.0
_BUSY_FRACTION = 0.75
_MOST_TIMINGS = 2000
_TRIES = 3
_READS_OF_A_HEALTHY_PROCESS = 8


class StartMethod(NamedTuple):
    """A way to start loader processes, and how slow a source must be for that to pay."""

    start: Callable[[Read, int], Iterator[LoaderProcess]]
    after_seconds: float
    read_seconds: float


FORK = StartMethod(loader_process.forked, after_seconds=0.25, read_seconds=0.002)
SPAWN = StartMethod(loader_process.spawned, after_seconds=2.0, read_seconds=0.02)
START_METHODS = (FORK, SPAWN) if sys.platform == "linux" else (SPAWN,)


def prefetch(
    read: Callable[[Item], HostBatch], items: Iterable[Item], threads: int
) -> Generator[Future[HostBatch]]:
    """Yields a future for each item, in order. With no threads, an item is read on demand."""
    if not threads:
        for item in items:
            done: Future[HostBatch] = Future()
            done.set_result(read(item))
            yield done
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="read")
    try:
        ahead: deque[Future[HostBatch]] = deque()
        for item in items:
            ahead.append(pool.submit(read, item))
            if len(ahead) > max(threads, 2):
                yield ahead.popleft()
        yield from ahead
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch_user_code(
    read: Callable[[Item], HostBatch],
    items: Iterable[Item],
    processes: int,
    failures: Counter[object],
) -> Generator[Future[HostBatch]]:
    """Yields a future for each item, in order. Take its result before asking for the next.

    `failures` counts, for each `StartMethod`, how often its processes have failed with this source.
    """
    remaining, ahead = iter(items), deque[_Job]()
    with contextlib.closing(_Prefetcher(read, processes, failures)) as prefetcher:
        # Prefetching begins after the first batch, whose step traces the loss: more user code.
        yield from map(prefetcher.submit, itertools.islice(remaining, 1))
        prefetcher.reset_timings()
        while True:
            if prefetcher.needs_processes() and not ahead:
                if not (following := list(itertools.islice(remaining, 1))):
                    return
                remaining = itertools.chain(following, remaining)
                prefetcher.start_processes()
            # Processes start only when no read is under way, since one that hangs would block that.
            room = 0 if prefetcher.needs_processes() else prefetcher.depth - len(ahead)
            ahead.extend(map(prefetcher.submit, itertools.islice(remaining, max(room, not ahead))))
            if not ahead:
                return
            yield ahead.popleft()


def is_slow(durations: Sequence[float], elapsed: float, method: StartMethod) -> bool | None:
    """Returns whether training waits for its data, or None if there are too few reads to tell."""
    # The longest is left out: it may have filled a cache or compiled a function.
    if sum(durations) - max(durations, default=0) < method.after_seconds or len(durations) < 2:
        return None if len(durations) < _MOST_TIMINGS else False
    is_busy = sum(durations) >= _BUSY_FRACTION * elapsed
    return is_busy and statistics.median(durations) >= method.read_seconds


class _Job(Future[HostBatch]):
    """The read of one item. If the prefetch thread fails at it, the caller's thread has a try."""

    def __init__(self, item: Any) -> None:
        super().__init__()
        self.item, self.has_killed_a_process = item, False
        self.on_callers_thread: Callable[[], HostBatch] | None = None

    def result(self, timeout: float | None = None) -> HostBatch:
        self.exception(timeout)
        return self.on_callers_thread() if self.on_callers_thread else super().result()


@dataclass
class _Pool:
    """Loader processes that were started together. Each is on trial until it repeats a batch."""

    method: StartMethod
    started: list[LoaderProcess] = field(default_factory=list)
    ready: int = 0
    lost: int = 0
    reads: int = 0
    trial_ends: float = 0.0

    def seconds_on_trial(self) -> float:
        """How long real reads wait: processes that disturb each other would spoil those too."""
        have_passed = self.ready + self.lost == len(self.started)
        return 0 if have_passed else max(self.trial_ends - time.monotonic(), 0)


class _Prefetcher:
    """A queue of reads. A pool of loader processes serves it if there is one, and else a thread."""

    def __init__(
        self, read: Callable[[Any], HostBatch], processes: int, failures: Counter[object]
    ) -> None:
        self._read, self._processes, self._failures = read, processes, failures
        self._changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._pool: _Pool | None = None
        self._latest = deque[tuple[Any, HostBatch]](maxlen=2)
        self._is_closed = self._needs_callers_thread = False
        self.reset_timings()
        torch = sys.modules.get("torch")
        self._torch_threads = torch.get_num_threads() if torch and processes > 1 else None
        self._thread = threading.Thread(target=self._serve_on_thread, name="read", daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return 3 + (self._processes if self._pool else 0)

    @property
    def _method(self) -> StartMethod | None:
        left = (method for method in START_METHODS if self._failures[method] < _TRIES)
        return next(left, None) if self._processes > 1 else None

    def submit(self, item: Any) -> _Job:
        job = _Job(item)
        with self._changed:
            self._queue.append(job)
            self._changed.notify_all()
        return job

    def reset_timings(self) -> None:
        self._durations: list[float] = []
        self._timed_since, self._is_slow = time.monotonic(), False

    def needs_processes(self) -> bool:
        with self._changed:
            return self._is_slow and not self._pool and bool(self._method)

    def start_processes(self) -> None:
        """Call it on the caller's thread: a forked child may then use what is bound to that."""
        assert self._method
        # The processes repeat different batches at once, which shows if they disturb each other.
        known = itertools.cycle(list(self._latest))
        longest = max(self._durations)
        timeout = TIMEOUT_SECONDS + _TIMEOUT_READS * longest
        pool = self._pool = _Pool(self._method)
        try:
            for process in pool.method.start(self._read, self._processes):
                pool.started.append(process)
        except Exception as error:  # Pickling runs the user's code, and may raise anything.
            self._give_up(pool, f"{type(error).__name__}: {error}")
        pool.trial_ends = time.monotonic() + _TRIAL_SECONDS + 2 * longest
        for process in pool.started:
            arguments = pool, process, next(known), timeout
            threading.Thread(target=self._drive, args=arguments, name="read", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            pool, self._pool, self._is_closed = self._pool, None, True
            self._changed.notify_all()
        for process in pool.started if pool else ():
            process.kill()
        try:
            self._thread.join(CLOSE_SECONDS)  # Its read must restore the global generators.
        finally:
            READ_LOCK.revoke(self._thread)
            if self._torch_threads:
                sys.modules["torch"].set_num_threads(self._torch_threads)

    def _read_here(self, item: Any) -> HostBatch:
        began = time.monotonic()
        batch = self._read(item)
        now = time.monotonic()
        with self._changed:
            self._latest.append((item, batch))
            if (method := self._method) and not self._is_slow:
                self._durations.append(now - began)
                verdict = is_slow(self._durations, now - self._timed_since, method)
                if verdict is False:
                    self.reset_timings()
                self._is_slow = bool(verdict)
        return batch

    def _serve_on_thread(self) -> None:
        if self._torch_threads:
            loader_process.use_one_torch_thread()
        while job := self._take(None):
            try:
                if self._needs_callers_thread:
                    raise RuntimeError("The data code works only on the caller's thread.")
                job.set_result(self._read_here(job.item))
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, TaskError):
                    job.on_callers_thread = functools.partial(self._retry, job.item, error)
                job.set_exception(error)

    def _retry(self, item: Any, error: Exception) -> HostBatch:
        """Raises `error` unless the code is bound to this thread, as an SQLite connection is.

        It is bound if the read fails again on another thread, and then works here. In the other
        order, a cache that was filled here would let the other thread succeed.
        """
        if self._needs_callers_thread:
            return self._read_here(item)
        with contextlib.suppress(Exception), ThreadPoolExecutor(1) as other_thread:
            if other_thread.submit(self._read, item).exception():
                batch = self._read_here(item)
                self._needs_callers_thread = True
                return batch
        raise error

    def _take(self, pool: _Pool | None) -> _Job | None:
        """Waits for a job for a process of `pool`, or for the thread. None tells it to end."""
        with self._changed:
            while not self._is_closed and (pool is None or pool is self._pool):
                has_processes = self._pool and (self._pool.ready or self._pool.lost)
                trial = self._pool.seconds_on_trial() if self._pool else 0
                if self._queue and not trial and (pool or not has_processes):
                    return self._queue.popleft()
                self._changed.wait(trial or None)
        return None

    def _drive(
        self, pool: _Pool, process: LoaderProcess, known: tuple[Any, HostBatch], timeout: float
    ) -> None:
        with contextlib.closing(process):
            try:
                batch = process.read(known[0], _START_SECONDS + timeout)
            except LoaderError as error:
                self._give_up(pool, str(error))
                return
            if not _are_equal(batch, known[1]):
                self._give_up(pool, "it read other values than the trainer did", for_good=True)
                return
            with self._changed:
                pool.ready += 1
                self._changed.notify_all()
            while job := self._take(pool):
                try:
                    job.set_result(process.read(job.item, timeout))
                    pool.reads += 1
                except LoaderError as error:
                    self._recover(pool, job, error)
                    return

    def _recover(self, pool: _Pool, job: _Job, error: LoaderError) -> None:
        """Queues a failed job again. Another process takes it if this one died. Else the trainer
        does, so that a user's exception is raised with its own traceback."""
        with self._changed:
            has_died = isinstance(error, LoaderDiedError) and pool is self._pool
            pool.ready, pool.lost = pool.ready - 1, pool.lost + 1
            if has_died and job.has_killed_a_process:
                job.set_exception(
                    TrainingError(
                        f"A second process has tried to read the same batch, and {error} too. "
                        "Look for a crash in the data code. If memory ran out, give the Task "
                        f"fewer read_threads than {self._processes}."
                    )
                )
            else:
                job.has_killed_a_process |= has_died
                self._queue.appendleft(job)
            if not has_died or 2 * pool.lost > self._processes:
                self._give_up(pool, str(error))
            self._changed.notify_all()

    def _give_up(self, pool: _Pool, reason: str, *, for_good: bool = False) -> None:
        with self._changed:
            if pool is not self._pool:
                return
            if for_good:
                self._failures.update(dict.fromkeys(START_METHODS, _TRIES))
            elif pool.reads < _READS_OF_A_HEALTHY_PROCESS * self._processes:
                self._failures[pool.method] += 1 if pool.ready + pool.lost else _TRIES
            self._pool = None
            self.reset_timings()
            self._changed.notify_all()
            for process in pool.started:
                process.kill()
        if not self._method:
            print(
                "The data is slow to read, but is read one batch at a time, because another "
                f"process could not read it: {reason}",
                file=sys.stderr,
            )


def _are_equal(batch: HostBatch, other: HostBatch) -> bool:
    return batch.keys() == other.keys() and all(
        column.tobytes() == other[name].tobytes() for name, column in batch.items()
    )
