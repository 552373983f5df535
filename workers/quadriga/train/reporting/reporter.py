"""Tells whoever started the trainer what it does, a few times a second at most."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from quadriga.train.checkpoints.store import StoredCheckpoint
from quadriga.train.reporting.history import StepRecord
from quadriga.v1 import job_pb2, trainer_pb2

REPORT_SECONDS = 0.25
MAX_STEPS_PER_REPORT = 200
SLOW_READ_SECONDS = 1.0


class Reporter:
    """Only the leader, rank 0, reports results. Every rank reports its progress."""

    def __init__(self, emit: Callable[[trainer_pb2.TrainerEvent], None], is_leader: bool) -> None:
        self._emit, self._is_leader = emit, is_leader
        self._lock = threading.RLock()  # The saver's thread reports too.
        self._records: list[StepRecord] = []
        self._step = 0
        self._phase = trainer_pb2.PHASE_PREPARING
        self._use: str | None = None
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._counted_until = self._reported_at = time.monotonic()
        self.probe_seconds: float | None = None
        self.slowed_seconds = 0.0
        """What passed for steps and went into writing checkpoints, and is yet to be rebooked."""
        self.newest_step: int | None = None
        """None until this attempt has completed one."""

    def started(
        self,
        setup: job_pb2.TrainingSetup,
        restored: StoredCheckpoint | None,
        best: StoredCheckpoint | None,
    ) -> None:
        self._step = restored.id.step if restored else 0
        self.switch_to("compile")
        if self._is_leader:
            self._send(
                started=trainer_pb2.Started(
                    restored_step=self._step,
                    setup=setup,
                    checkpoint=_checkpoint(restored),
                    best_checkpoint=_checkpoint(best),
                )
            )

    def add(self, records: Sequence[StepRecord]) -> None:
        with self._lock:
            self._records += records if self._is_leader else []

    def advance(self, step: int) -> None:
        """A step or a part of an evaluation is complete."""
        self._step = self.newest_step = step
        is_due = time.monotonic() - self._reported_at >= REPORT_SECONDS
        if is_due or self._phase != trainer_pb2.PHASE_TRAINING:
            self.enter(trainer_pb2.PHASE_TRAINING)

    def enter(self, phase: "trainer_pb2.Phase.ValueType") -> None:
        """The phase lasts until the next `advance`."""
        self._phase = phase
        self.flush()

    def switch_to(self, use: str) -> None:
        """The time from now on goes to `use`."""
        with self._lock:
            now = time.monotonic()
            if self._use:
                self._spent[self._use] += now - self._counted_until
            self._use, self._counted_until = use, now

    @contextlib.contextmanager
    def spending_on(self, use: str) -> Iterator[None]:
        before = self._use or use
        self.switch_to(use)
        try:
            yield
        finally:
            self.switch_to(before)

    def await_data(self, waited_seconds: float) -> None:
        """Sends only what is new, since silence is how a hang shows."""
        if waited_seconds >= SLOW_READ_SECONDS and self._phase == trainer_pb2.PHASE_TRAINING:
            self.enter(trainer_pb2.PHASE_READING)
        elif self._records:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._use:
                self.switch_to(self._use)
            self._rebook_slowing()
            records, self._records = self._records, []
            while len(records) > MAX_STEPS_PER_REPORT:
                self._send_progress(records[:MAX_STEPS_PER_REPORT])
                del records[:MAX_STEPS_PER_REPORT]
            self._send_progress(records)

    def event(self, kind: "job_pb2.JobEventKind.ValueType", step: int, message: str) -> None:
        if self._is_leader:
            event = job_pb2.JobEvent(kind=kind, step=step, message=message)
            event.time.GetCurrentTime()
            self._send(job_event=event)

    def saved(
        self, stored: StoredCheckpoint, best: StoredCheckpoint | None, duration_seconds: float
    ) -> None:
        self._send(
            saved=trainer_pb2.Saved(
                checkpoint=_checkpoint(stored),
                best_checkpoint=_checkpoint(best),
                duration_seconds=duration_seconds,
            )
        )

    def listed(self, entry: str) -> None:
        self._send(files_read=trainer_pb2.FilesRead(paths=[entry]))

    def profiled(self, result: trainer_pb2.Profiled) -> None:
        self._send(profiled=result)

    def _rebook_slowing(self) -> None:
        seconds = min(self.slowed_seconds, self._spent.get("steps", 0.0))
        if seconds > 0:
            self.slowed_seconds -= seconds
            self._spent["steps"] -= seconds
            self._spent["checkpoint"] += seconds

    def _send_progress(self, records: Sequence[StepRecord]) -> None:
        progress = trainer_pb2.Progress(
            step=self._step,
            phase=self._phase,
            steps=[job_pb2.StepMetrics(step=r.step, time=r.time, values=r.values) for r in records],
            seconds_spent=self._spent,
            probe_seconds=self.probe_seconds,
        )
        self._spent.clear()
        self.probe_seconds, self._reported_at = None, time.monotonic()
        self._send(progress=progress)

    def _send(self, **kind: Any) -> None:
        event = trainer_pb2.TrainerEvent(**kind)
        event.time.GetCurrentTime()
        with self._lock:
            self._emit(event)


def _checkpoint(stored: StoredCheckpoint | None) -> job_pb2.Checkpoint | None:
    if stored is None:
        return None
    checkpoint = job_pb2.Checkpoint(step=stored.id.step, path=stored.folder.url)
    checkpoint.create_time.FromMicroseconds(int(stored.manifest.time * 1e6))
    return checkpoint
