"""What `fit` returns, and the observer that fills it and prints the progress."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from quadriga.train.core.media import Image, Text
from quadriga.train.reporting.observer import Observer
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire import metric_names as names
from quadriga.wire.step_blocks import StepBlock, merged, records_of

PRINT_EVERY_SECONDS = 2.0


@dataclass
class FitResult:
    model: Any = field(default=None, repr=False)
    """The trained model, as the kind of object that `init` returns; an NNX one in eval mode.

    With `early_stopping` it has the weights of the best evaluation, averaged if `ema` is set.
    """
    events: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    """The newest checkpoint's path."""
    best_checkpoint: str | None = None
    """The path of the one that `checkpoint.best` or `early_stopping` keeps."""
    stopped_early: str | None = None
    """Why `early_stopping` ended the training, if it did."""
    media: dict[str, dict[int, Image | Text]] = field(default_factory=dict, repr=False)
    """What `on_eval` returned, by name and then by step, as in `media["eval/samples"][100]`."""
    _blocks: list[StepBlock] = field(default_factory=list, repr=False, compare=False)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """One dict per step, as `quadriga metrics --json` writes them."""
        return [
            {names.STEP: step, names.TIME: ended_at, **dict(sorted(values.items()))}
            for step, ended_at, values in records_of(self._blocks)
        ]

    @property
    def metrics(self) -> dict[str, float]:
        """The newest value of each metric."""
        newest: dict[str, float] = {}
        for block in self._blocks:
            newest |= {names.STEP: block.last_step, names.TIME: float(block.times[-1])}
            newest |= sorted(block.latest().items())
        return newest

    @property
    def skipped_steps(self) -> int:
        """The steps whose update was not applied."""
        return sum(block.count(names.SKIPPED) for block in self._blocks)


class Recorder(Observer):
    def __init__(self, quiet: bool) -> None:
        self.result = FitResult()
        self._steps, self._quiet = 0, quiet
        self._blocks, self._printed_at, self._printed_step = self.result._blocks, 0.0, 0

    def on_start(self, started: trainer_pb2.Started) -> None:
        self._steps = started.setup.steps
        self.result.checkpoint = started.checkpoint.path or None
        self.result.best_checkpoint = started.best_checkpoint.path or None

    def on_steps(self, block: StepBlock) -> None:
        self._blocks.append(block)
        if time.monotonic() - self._printed_at >= PRINT_EVERY_SECONDS:
            self.print_progress()

    def on_media(self, media: Sequence[job_pb2.Media]) -> None:
        for item in media:
            shown = Image(item.png) if item.png else Text(item.text)
            self.result.media.setdefault(item.name, {})[item.step] = shown

    def on_event(self, event: job_pb2.JobEvent) -> None:
        self.result.events.append(event.message)
        if event.kind == job_pb2.JOB_EVENT_KIND_ON_EVAL_FAILED:  # An error is never kept quiet.
            print(event.message, file=sys.stderr, flush=True)
        elif event.kind == job_pb2.JOB_EVENT_KIND_STOPPED_EARLY:
            self.result.stopped_early = event.message
        else:
            self._print(event.message)

    def on_note(self, text: str) -> None:
        self._print(text)

    def on_save(self, saved: trainer_pb2.Saved) -> None:
        self.result.checkpoint = saved.checkpoint.path
        self.result.best_checkpoint = saved.best_checkpoint.path or None

    def close(self) -> None:
        self._blocks[:] = merged(self._blocks)

    def print_progress(self) -> None:
        if self._blocks and (step := self._blocks[-1].last_step) != self._printed_step:
            self._printed_at, self._printed_step = time.monotonic(), step
            line = self._blocks[-1].record(step).values
            shown = (names.LOSS, names.PERPLEXITY, names.REWARD, names.GRAD_NORM, names.EVAL_LOSS)
            values = "  ".join(f"{name} {line[name]:.4g}" for name in shown if name in line)
            self._print(f"step {step}/{self._steps}  {values}")

    def print_summary(self) -> None:
        self.print_progress()
        if self.result.stopped_early:
            self._print(f"Stopped early: {self.result.stopped_early}")
        if skipped := self.result.skipped_steps:
            self._print(f"{skipped:,} of {sum(map(len, self._blocks)):,} steps were skipped.")

    def _print(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)
