"""The observer that reports to the agent, with progress a few times a second at most."""

import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from quadriga.train.core.gang import probe_seconds
from quadriga.train.reporting.device_memory import MemoryGauge
from quadriga.train.reporting.observer import Activity, Observer
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.step_blocks import StepBlock, merged

REPORT_SECONDS = 0.25
SLOW_READ_SECONDS = 1.0
PROBE_EVERY_SECONDS = 15.0
STEPS_IN_MEAN_FLOPS = 100

_ALERTS = (
    job_pb2.JOB_EVENT_KIND_LOSS_SPIKE,
    job_pb2.JOB_EVENT_KIND_GRADIENT_SPIKE,
    job_pb2.JOB_EVENT_KIND_NON_FINITE,
)


class Reporter(Observer):
    """Only the leader, rank 0, reports results. Every rank reports its progress."""

    def __init__(
        self, emit: Callable[[trainer_pb2.TrainerEvent], None], rank: int = 0, gang_size: int = 1
    ) -> None:
        self._emit, self._is_leader, self._has_peers = emit, rank == 0, gang_size > 1
        self._lock = threading.RLock()  # The saver's and the profiler's threads send too.
        self._blocks: list[StepBlock] = []
        self._alerts: list[job_pb2.JobEvent] = []
        self._step = 0
        self._phase = self._phase_before_read = trainer_pb2.PHASE_PREPARING
        self._activity: Activity | None = None
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._counted_until = self._reported_at = self._probed_at = time.monotonic()
        self._evaluated_at = self._reported_at
        self._probe_seconds: float | None = None
        self._save_overhead, self._memory = 0.0, MemoryGauge()
        self._step_flops = deque[float](maxlen=STEPS_IN_MEAN_FLOPS)
        self.newest_step = 0
        """It stays 0 until this attempt has completed a step."""

    def on_start(self, started: trainer_pb2.Started) -> None:
        self._step, self._probed_at = started.restored_step, time.monotonic()
        if self._is_leader:
            self.send(started=started)

    def on_steps(self, block: StepBlock) -> None:
        if self._is_leader:
            self._blocks.append(block)

    def on_evaluation(self, step: int, values: dict[str, float]) -> None:
        """Reports it at once, unless they are frequent, since a sweep may stop the job by it."""
        last, self._evaluated_at = self._evaluated_at, time.monotonic()
        if self._blocks and self._evaluated_at - last >= REPORT_SECONDS:
            self._flush()

    def on_media(self, media: Sequence[job_pb2.Media]) -> None:
        for item in media:  # One at a time, since an evaluation's would not fit in one call.
            self.send(media=item)

    def on_event(self, event: job_pb2.JobEvent) -> None:
        """Alerts wait to go with their steps, or each would cost the coordinator a commit."""
        if self._is_leader and event.kind in _ALERTS:
            self._alerts.append(event)
        elif self._is_leader:
            self._send_alerts()
            self.send(job_event=event)

    def on_note(self, text: str) -> None:
        print(text, flush=True)

    def on_save(self, saved: trainer_pb2.Saved) -> None:
        self.send(saved=saved)

    def close(self) -> None:
        self._flush()

    def on_progress(self, step: int) -> None:
        self._step = self.newest_step = step
        is_due = time.monotonic() - self._reported_at >= REPORT_SECONDS
        if is_due or self._phase != trainer_pb2.PHASE_TRAINING:
            self.on_phase(trainer_pb2.PHASE_TRAINING)

    def on_phase(self, phase: "trainer_pb2.Phase.ValueType") -> None:
        self._phase = phase
        self._flush()

    def on_activity(self, activity: Activity) -> None:
        self._count_time()
        self._activity = activity
        if self._phase == trainer_pb2.PHASE_READING:
            # The read is over. After a save, the next step may wait long for the leader's storage.
            self.on_phase(self._phase_before_read)
        # The devices are idle before a save, so a fixed computation shows which host is slow. The
        # last save enters its phase first and is spared: a stop may be urgent, and leave them busy.
        is_save = activity == "checkpoint" and self._phase != trainer_pb2.PHASE_SAVING
        is_due = time.monotonic() - self._probed_at >= PROBE_EVERY_SECONDS
        if is_save and self._has_peers and is_due:
            self._probe_seconds, self._probed_at = probe_seconds(), time.monotonic()

    def on_data_wait(self, seconds: float) -> None:
        """Sends only what is new, since the agent tells a hang by the trainer's silence."""
        is_past_start = self._phase in (trainer_pb2.PHASE_TRAINING, trainer_pb2.PHASE_SAVING)
        if seconds >= SLOW_READ_SECONDS and is_past_start:
            self._phase_before_read = self._phase
            self.on_phase(trainer_pb2.PHASE_READING)
        elif self._blocks:
            self._flush()

    def on_step_flops(self, flops: float) -> None:
        self._step_flops.append(flops)

    def on_save_overhead(self, seconds: float) -> None:
        self._save_overhead += seconds

    def send(self, **kind: Any) -> None:
        event = trainer_pb2.TrainerEvent(**kind)
        event.time.GetCurrentTime()
        with self._lock:
            self._emit(event)

    def _count_time(self) -> None:
        now = time.monotonic()
        if self._activity:
            self._spent[self._activity] += now - self._counted_until
        self._counted_until = now

    def _flush(self) -> None:
        self._count_time()
        # Time that was already reported as steps cannot be taken back, so later steps give it up.
        if (moved := min(self._save_overhead, self._spent.get("steps", 0.0))) > 0:
            self._save_overhead -= moved
            self._spent["steps"] -= moved
            self._spent["checkpoint"] += moved
        blocks, self._blocks = merged(self._blocks), []
        self._send_alerts()
        # One block at a time, so that each event fits in a call of the agent's.
        for first in range(max(len(blocks), 1)):
            self._send_progress(blocks[first : first + 1])

    def _send_alerts(self) -> None:
        alerts, self._alerts = self._alerts, []
        for alert in alerts:
            self.send(job_event=alert)

    def _send_progress(self, blocks: Sequence[StepBlock]) -> None:
        progress = trainer_pb2.Progress(
            step=self._step,
            phase=self._phase,
            blocks=[block.to_message() for block in blocks],
            seconds_spent=self._spent,
            probe_seconds=self._probe_seconds,
            flops_per_step=statistics.fmean(self._step_flops) if self._step_flops else None,
            device_memory=self._memory.read_if_due(),
        )
        self._spent.clear()
        self._probe_seconds, self._reported_at = None, time.monotonic()
        self.send(progress=progress)
