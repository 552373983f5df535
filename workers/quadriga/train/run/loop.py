"""The training loop: dispatch ahead, read late, evaluate, save, and stop together."""

import concurrent.futures
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from quadriga.train.checkpoints.saver import Saver
from quadriga.train.core.errors import TrainingError
from quadriga.train.core.gang import Gang, probe_seconds
from quadriga.train.data.sources import HostBatch
from quadriga.train.reporting.history import (
    StepRecord,
    events_of,
    history_values,
    what_is_non_finite,
)
from quadriga.train.reporting.reporter import Reporter
from quadriga.train.step.evaluation import Metrics, combine
from quadriga.train.step.multi_step import DispatchSizer
from quadriga.train.step.step_metrics import PackedMetrics, Signal
from quadriga.train.step.trainer import Trainer
from quadriga.v1 import trainer_pb2
from quadriga.wire import metric_names as names

STEPS_IN_FLIGHT = 2
"""Readings are read this many dispatches late, so the devices never wait for the host."""

PROBE_EVERY_SECONDS = 15.0
_STOP_POLL_SECONDS = 0.1


class StopRequest(Protocol):
    """A request from outside to save and leave."""

    def arm(self) -> None:
        """From now on there is work worth saving."""

    def is_set(self) -> bool: ...


class _InFlight(NamedTuple):
    steps: range
    readings: PackedMetrics
    dispatched_at: float
    data_wait_seconds: float


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        gang: Gang,
        reporter: Reporter,
        saver: Saver | None,
        stop: StopRequest,
        on_record: Callable[[StepRecord], None],
    ) -> None:
        self._trainer, self._gang, self._reporter = trainer, gang, reporter
        self._saver, self._stop, self._on_record = saver, stop, on_record
        self._spec = trainer.plan.spec
        self._in_flight: deque[_InFlight] = deque()
        stops = [every for every in (self._spec.eval_every, self._spec.checkpoint.every) if every]
        self._pace = DispatchSizer(trainer.most_steps, stops)
        self._step = 0
        self._evaluation: dict[str, float] = {}
        self._has_evaluated = False
        # A gang's requests travel with a step, so all hosts act on them at the same later step.
        self._agreed: dict[Signal, int] = {}
        self._save_requested = False
        self._probed_at = time.monotonic()

    def run(self, restored_step: int, unevaluated: StepRecord | None) -> bool:
        """Returns whether every step ran. Either way, the last one is saved.

        `unevaluated` is the restored step's record, if a stop cut its evaluation short.
        """
        self._step = restored_step
        try:
            finished = (not unevaluated or self._evaluate_restored(unevaluated)) and self._train()
            self._collect()
        finally:
            self._reporter.flush()
        self._reporter.switch_to("checkpoint")
        self._reporter.enter(trainer_pb2.PHASE_SAVING)
        if self._saver:
            self._saver.finish(self._trainer.arrays(), self._step, self._evaluation)
        self._gang.gather(0)  # No rank leaves before the leader has saved.
        self._reporter.flush()
        return finished

    def _train(self) -> bool:
        steps = range(self._step + 1, self._spec.steps + 1)
        dispatches, to_read = itertools.tee(self._pace.cut(steps))
        with contextlib.closing(self._trainer.batches_for(to_read)) as batches:
            for dispatch in dispatches:
                with self._saving_on_error():
                    batch, waited_seconds = self._next_batch(batches)
                if batch is None:
                    return False
                readings = self._trainer.step(batch, self._requests(), len(dispatch))
                self._in_flight.append(_InFlight(dispatch, readings, time.time(), waited_seconds))
                step = dispatch[-1]
                self._step, self._evaluation = step, {}
                if is_evaluation_due(self._trainer, step):
                    self._collect(leave=1)
                    if not self._evaluate(self._fetch()):
                        return False
                # The first step is reported at once.
                self._collect(leave=0 if step == steps.start else STEPS_IN_FLIGHT)
                if step == steps.start:
                    self._reporter.switch_to("steps")
                if step < self._spec.steps and self._should_stop():
                    return False
                if step < self._spec.steps and self._should_save():
                    self._save()
        return True

    def _next_batch(
        self, batches: "Iterator[concurrent.futures.Future[HostBatch]]"
    ) -> tuple[HostBatch | None, float]:
        """The batch and how long the devices waited for it. None if asked to stop meanwhile."""
        batch = None if self._trainer.plan.train_loader.needs_model else next(batches)
        if batch and batch.done() and not batch.exception():
            return batch.result(), 0.0
        self._collect()
        began = time.monotonic()
        with self._reporter.spending_on("data"):
            batch = batch or next(batches)
            while not concurrent.futures.wait([batch], _STOP_POLL_SECONDS).done:
                if self._gang.size == 1 and self._stop.is_set():
                    return None, 0.0
                self._reporter.await_data(time.monotonic() - began)
            return batch.result(), time.monotonic() - began

    def _collect(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            self._publish(self._fetch())

    def _fetch(self) -> StepRecord:
        """Waits for the oldest dispatch in flight. Publishes all of its steps but the last."""
        steps, pending, dispatched_at, waited_seconds = self._in_flight.popleft()
        rows = pending.fetch_steps(len(steps))
        times = self._pace.finish(len(steps), dispatched_at)
        self._stop.arm()
        waited_each = waited_seconds / len(steps)
        for step, readings, ended_at in zip(steps[:-1], rows, times, strict=False):
            self._publish(self._record(step, readings, ended_at, waited_each))
        return self._record(steps[-1], rows[-1], times[-1], waited_each)

    def _record(
        self, step: int, readings: dict[str, float], ended_at: float, waited_seconds: float
    ) -> StepRecord:
        every = self._spec.diagnostics_every
        values = history_values(readings, has_diagnostics=bool(every) and step % every == 0)
        record = StepRecord(step, ended_at, values | {names.DATA_WAIT_SECONDS: waited_seconds})
        for event in events_of(step, readings):
            self._reporter.event(event.kind, step, event.message)
        for signal in (Signal.STOP, Signal.SAVE):
            if readings.get(signal):
                self._agreed.setdefault(signal, step + STEPS_IN_FLIGHT)
        in_a_row = int(readings[Signal.NON_FINITE_IN_A_ROW])
        if in_a_row >= min(self._spec.bad_steps.max_in_a_row, self._spec.steps):
            self._publish(record)
            first = step - in_a_row + 1
            raise TrainingError(
                f"Steps {first} to {step} were all non-finite, and none was applied. At step "
                f"{step}, {what_is_non_finite(readings)}. `quadriga explain ID --step {first}` "
                "names the examples and the layer."
            )
        return record

    def _publish(self, record: StepRecord) -> None:
        if self._saver:
            self._saver.note(record)
        self._on_record(record)
        self._reporter.add([record])
        self._reporter.advance(record.step)

    def _evaluate(self, record: StepRecord) -> bool:
        """Publishes the step with its evaluation, unless a stop cuts that short."""
        results: list[Metrics] = []
        with self._saving_on_error(record), self._reporter.spending_on("evaluation"):
            for metrics, should_stop in self._evaluation_parts(record.step):
                if should_stop:
                    if self._saver:
                        self._saver.note(record)
                    return False
                results += metrics
        self._has_evaluated, self._evaluation = True, combine(results)
        self._publish(record._replace(values=record.values | self._evaluation))
        return True

    @contextlib.contextmanager
    def _saving_on_error(self, unevaluated: StepRecord | None = None) -> Iterator[None]:
        """Keeps the steps before an error in the data or the evaluation.

        Not in a gang, whose other hosts may be waiting in a collective.
        """
        try:
            yield
        except TrainingError:  # The steps have diverged, and are not worth a checkpoint's place.
            raise
        except Exception:
            if self._saver and self._gang.size == 1:
                if unevaluated:
                    self._saver.note(unevaluated)
                self._reporter.enter(trainer_pb2.PHASE_SAVING)
                with contextlib.suppress(Exception):  # The first error is the one to tell.
                    self._saver.finish(self._trainer.arrays(), self._step, self._evaluation)
            raise

    def _evaluate_restored(self, record: StepRecord) -> bool:
        is_evaluated = self._evaluate(record)
        if is_evaluated and self._spec.checkpoint.best:
            self._save()  # The restored checkpoint has no score to be kept for.
        self._reporter.enter(trainer_pb2.PHASE_PREPARING)  # The step is still to be compiled.
        return is_evaluated

    def _evaluation_parts(self, step: int) -> Iterator[tuple[list[Metrics], bool]]:
        if not self._has_evaluated:  # It compiles, at its start and for its remainder.
            self._reporter.enter(trainer_pb2.PHASE_PREPARING)
        for part in self._trainer.evaluate(step, self._stop.is_set):
            yield part
            if self._has_evaluated:
                self._reporter.advance(step - 1)

    def _requests(self) -> tuple[bool, bool] | None:
        if self._gang.size == 1:
            return None
        wants_save = not self._save_requested and self._is_time_to_save()
        self._save_requested |= wants_save
        return self._stop.is_set(), wants_save

    def _should_stop(self) -> bool:
        if self._gang.size == 1:
            return self._stop.is_set()
        return self._agreed.get(Signal.STOP) == self._step

    def _should_save(self) -> bool:
        every = self._spec.checkpoint.every
        if self._agreed.get(Signal.SAVE) == self._step:
            del self._agreed[Signal.SAVE]
            self._save_requested = False
            return True
        may_be_best = bool(self._evaluation and self._spec.checkpoint.best)
        is_scheduled = every is not None and self._step % every == 0
        return may_be_best or is_scheduled or (self._gang.size == 1 and self._is_time_to_save())

    def _is_time_to_save(self) -> bool:
        saver = None if self._spec.checkpoint.every else self._saver
        return saver is not None and saver.is_time(self._step)

    def _save(self) -> None:
        self._collect()
        with self._reporter.spending_on("checkpoint"):
            self._probe()
            self._reporter.enter(trainer_pb2.PHASE_SAVING)
            if self._saver:
                self._saver.start(self._trainer.arrays(), self._step, self._evaluation)
            # Or a hang in the next step would pass for slow storage. The others may wait there.
            if self._gang.is_leader:
                self._reporter.enter(trainer_pb2.PHASE_TRAINING)

    def _probe(self) -> None:
        if self._gang.size > 1 and time.monotonic() - self._probed_at >= PROBE_EVERY_SECONDS:
            self._reporter.probe_seconds = probe_seconds()
            self._probed_at = time.monotonic()


def is_evaluation_due(trainer: Trainer, step: int) -> bool:
    spec = trainer.plan.spec
    is_scheduled = spec.eval_every is not None and step % spec.eval_every == 0
    return trainer.plan.eval_source is not None and (is_scheduled or step == spec.steps)
