"""Reads batches before they are needed.

A user's data code need not be thread-safe, so one thread runs it. If that is too slow, processes
take over. A batch is the same wherever it is read, so this process reads whatever they cannot.
"""

import contextlib
import itertools
import re
import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from quadriga.train.core.errors import TrainingError
from quadriga.train.data.fields import HostBatch
from quadriga.train.data.loader_process import (
    Read,
    ReaderDiedError,
    ReaderError,
    ReaderProcess,
    forked,
    spawned,
    use_one_torch_thread,
)
from quadriga.train.data.read_lock import TURNS

Item = TypeVar("Item")
Result = TypeVar("Result")

PATIENCE_SECONDS = 30.0
"""A reader is stuck if it takes this much longer than `_PATIENCE_FACTOR` ordinary reads."""
_PATIENCE_FACTOR = 20
_START_SECONDS = 120.0
_TRIAL_SECONDS = 2.0
"""Training waits this long, and two ordinary reads, for all new readers to prove right."""
CLOSE_SECONDS = 5.0
_BUSY_FRACTION = 0.75
_MOST_TIMINGS = 2000
_TRIES = 3
_READS_OF_A_SOUND_READER = 8
_ABOUT_THREADS = re.compile(r"(same|main|another|different) thread")


class Way(NamedTuple):
    """A way to start readers, and how slow a source must be for it to pay."""

    start: Callable[[Read, int], Iterator[ReaderProcess]]
    after_seconds: float
    read_seconds: float


FORK = Way(forked, after_seconds=0.25, read_seconds=0.002)
SPAWN = Way(spawned, after_seconds=2.0, read_seconds=0.02)
WAYS = (FORK, SPAWN) if sys.platform == "linux" else (SPAWN,)


def read_ahead(
    read: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Future[Result]]:
    """One future per item, in order. With no threads, an item is read when it is asked for."""
    if not threads:
        for item in items:
            done: Future[Result] = Future()
            done.set_result(read(item))
            yield done
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="read")
    try:
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(pool.submit(read, item))
            if len(ahead) > max(threads, 2):
                yield ahead.popleft()
        yield from ahead
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_users_code_ahead(
    read: Callable[[Item], HostBatch],
    items: Iterable[Item],
    processes: int,
    failures: Counter[object],
) -> Generator[Future[HostBatch]]:
    """One future per item, in order. Take each one's result before asking for the next.

    `failures` counts, for each `Way`, how often its readers have failed with this source.
    """
    remaining, ahead = iter(items), deque[_Job]()
    with contextlib.closing(_Readers(read, processes, failures)) as readers:
        # Nothing is read behind the first batch: the loss is traced then, and is user's code too.
        yield from map(readers.submit, itertools.islice(remaining, 1))
        readers.time_anew()
        while True:
            if readers.should_grow() and not ahead:
                if not (following := list(itertools.islice(remaining, 1))):
                    return
                remaining = itertools.chain(following, remaining)
                readers.grow()
            # Growing waits until no read is under way, since one that hangs would block it.
            room = 0 if readers.should_grow() else readers.depth - len(ahead)
            ahead.extend(map(readers.submit, itertools.islice(remaining, max(room, not ahead))))
            if not ahead:
                return
            yield ahead.popleft()


def is_slow(durations: Sequence[float], elapsed: float, way: Way) -> bool | None:
    """Whether reading holds training up. None while the reads are too few to tell."""
    # The longest is left out: it may have filled a cache or compiled a function.
    if sum(durations) - max(durations, default=0) < way.after_seconds or len(durations) < 2:
        return None if len(durations) < _MOST_TIMINGS else False
    is_busy = sum(durations) >= _BUSY_FRACTION * elapsed
    return is_busy and statistics.median(durations) >= way.read_seconds


class _WrongThreadError(Exception):
    """The data code works only on the thread that made it, as an SQLite connection does."""


class _Job(Future[HostBatch]):
    def __init__(self, item: Any, read: Callable[[Any], HostBatch]) -> None:
        super().__init__()
        self.item, self._read = item, read
        self.has_killed_a_reader = False

    def result(self, timeout: float | None = None) -> HostBatch:
        if isinstance(self.exception(timeout), _WrongThreadError):
            return self._read(self.item)
        return super().result()


@dataclass
class _Pool:
    way: Way
    started: list[ReaderProcess] = field(default_factory=list)
    ready: int = 0
    lost: int = 0
    reads: int = 0
    trial_ends: float = 0.0

    def seconds_on_trial(self) -> float:
        """Nothing else is read meanwhile: readers that disturb each other would spoil it too."""
        have_passed = self.ready + self.lost == len(self.started)
        return 0 if have_passed else max(self.trial_ends - time.monotonic(), 0)


class _Readers:
    """A queue of reads, served by a pool of processes while one works, and else by a thread."""

    def __init__(
        self, read: Callable[[Any], HostBatch], processes: int, failures: Counter[object]
    ) -> None:
        self._read, self._processes, self._failures = read, processes, failures
        self._changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._pool: _Pool | None = None
        self._latest = deque[tuple[Any, HostBatch]](maxlen=2)
        self._is_closed = self._needs_callers_thread = False
        self.time_anew()
        torch = sys.modules.get("torch")
        self._torch_threads = torch.get_num_threads() if torch and processes > 1 else None
        self._thread = threading.Thread(target=self._serve_here, name="read", daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return 3 + (self._processes if self._pool else 0)

    @property
    def _way(self) -> Way | None:
        left = (way for way in WAYS if self._failures[way] < _TRIES)
        return next(left, None) if self._processes > 1 else None

    def submit(self, item: Any) -> _Job:
        job = _Job(item, self._read_here)
        with self._changed:
            self._queue.append(job)
            self._changed.notify_all()
        return job

    def time_anew(self) -> None:
        self._durations: list[float] = []
        self._timed_since, self._is_slow = time.monotonic(), False

    def should_grow(self) -> bool:
        with self._changed:
            return self._is_slow and not self._pool and bool(self._way)

    def grow(self) -> None:
        """On the caller's thread, so that a forked copy may use what only that thread may."""
        assert self._way
        # Readers are tried on different batches at once, which shows if they disturb each other.
        known = itertools.cycle(list(self._latest))
        longest = max(self._durations)
        patience = PATIENCE_SECONDS + _PATIENCE_FACTOR * longest
        pool = self._pool = _Pool(self._way)
        try:
            for process in pool.way.start(self._read, self._processes):
                pool.started.append(process)
        except Exception as error:  # Pickling runs the user's code, and may raise anything.
            self._give_up(pool, f"{type(error).__name__}: {error}")
        pool.trial_ends = time.monotonic() + _TRIAL_SECONDS + 2 * longest
        for process in pool.started:
            arguments = pool, process, next(known), patience
            threading.Thread(target=self._tend, args=arguments, name="read", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            pool, self._pool, self._is_closed = self._pool, None, True
            self._changed.notify_all()
        for process in pool.started if pool else ():
            process.kill()
        try:
            self._thread.join(CLOSE_SECONDS)  # Its read has the caller's generators on loan.
        finally:
            TURNS.take_from(self._thread)
            if self._torch_threads:
                sys.modules["torch"].set_num_threads(self._torch_threads)

    def _read_here(self, item: Any) -> HostBatch:
        began = time.monotonic()
        batch = self._read(item)
        now = time.monotonic()
        with self._changed:
            self._latest.append((item, batch))
            if (way := self._way) and not self._is_slow:
                self._durations.append(now - began)
                verdict = is_slow(self._durations, now - self._timed_since, way)
                if verdict is False:
                    self.time_anew()
                self._is_slow = bool(verdict)
        return batch

    def _serve_here(self) -> None:
        if self._torch_threads:
            use_one_torch_thread()
        while job := self._take(None):
            try:
                if self._needs_callers_thread:
                    raise _WrongThreadError
                job.set_result(self._read_here(job.item))
            except BaseException as error:
                self._needs_callers_thread |= bool(_ABOUT_THREADS.search(str(error)))
                job.set_exception(_WrongThreadError() if self._needs_callers_thread else error)

    def _take(self, pool: _Pool | None) -> _Job | None:
        """The next job for a reader of `pool`, or for the thread. None when it should end."""
        with self._changed:
            while not self._is_closed and (pool is None or pool is self._pool):
                has_readers = self._pool and (self._pool.ready or self._pool.lost)
                trial = self._pool.seconds_on_trial() if self._pool else 0
                if self._queue and not trial and (pool or not has_readers):
                    return self._queue.popleft()
                self._changed.wait(trial or None)
        return None

    def _tend(
        self, pool: _Pool, process: ReaderProcess, known: tuple[Any, HostBatch], patience: float
    ) -> None:
        with contextlib.closing(process):
            try:
                batch = process.read(known[0], _START_SECONDS + patience)
            except ReaderError as error:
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
                    job.set_result(process.read(job.item, patience))
                    pool.reads += 1
                except ReaderError as error:
                    self._recover(pool, job, error)
                    return

    def _recover(self, pool: _Pool, job: _Job, error: ReaderError) -> None:
        """Another reader takes a dead one's job. This process takes one that failed, so that a
        user's exception is raised here, with its own traceback."""
        with self._changed:
            has_died = isinstance(error, ReaderDiedError) and pool is self._pool
            pool.ready, pool.lost = pool.ready - 1, pool.lost + 1
            if has_died and job.has_killed_a_reader:
                job.set_exception(
                    TrainingError(
                        f"A second process has tried to read the same batch, and {error} too. "
                        "Look for a crash in the data code. If memory ran out, give the Task "
                        f"fewer read_threads than {self._processes}."
                    )
                )
            else:
                job.has_killed_a_reader |= has_died
                self._queue.appendleft(job)
            if not has_died or 2 * pool.lost > self._processes:
                self._give_up(pool, str(error))
            self._changed.notify_all()

    def _give_up(self, pool: _Pool, reason: str, *, for_good: bool = False) -> None:
        with self._changed:
            if pool is not self._pool:
                return
            if for_good:
                self._failures.update(dict.fromkeys(WAYS, _TRIES))
            elif pool.reads < _READS_OF_A_SOUND_READER * self._processes:
                self._failures[pool.way] += 1 if pool.ready + pool.lost else _TRIES
            self._pool = None
            self.time_anew()
            self._changed.notify_all()
            for process in pool.started:
                process.kill()
        if not self._way:
            print(
                "The data is slow to read, but is read one batch at a time, because another "
                f"process could not read it: {reason}",
                file=sys.stderr,
            )


def _are_equal(batch: HostBatch, other: HostBatch) -> bool:
    return batch.keys() == other.keys() and all(
        column.tobytes() == other[name].tobytes() for name, column in batch.items()
    )
