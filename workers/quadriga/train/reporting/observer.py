"""The one interface through which everything that watches a run learns about it."""

import contextlib
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Literal, cast

from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.step_blocks import StepBlock, StepRecord

Activity = Literal["compile", "steps", "data", "evaluation", "checkpoint"]


class Observer:
    """Overrides the hooks that it needs. Training waits for each, so they must be quick.

    The training loop's thread calls them, but the saver's thread calls `before_save` and
    `on_save`, and `on_event` too if a save fails.
    """

    def on_start(self, started: trainer_pb2.Started) -> None:
        """The state is on the devices, fresh or restored from a checkpoint."""

    def on_steps(self, block: StepBlock) -> None:
        """The next steps of the history. A step includes its evaluation, if it has one."""

    def on_evaluation(self, step: int, values: dict[str, float]) -> None:
        """An evaluation has ended, and `on_steps` has been given its step."""

    def on_media(self, media: Sequence[job_pb2.Media]) -> None:
        """The images and texts of one evaluation. `on_steps` is given their step next."""

    def on_evaluation_stopped(self, record: StepRecord) -> None:
        """A stop or an error cut this step's evaluation short. The next attempt completes it."""

    def on_event(self, event: job_pb2.JobEvent) -> None:
        """Something that the user should know of, such as a warning or a spike of the loss."""

    def on_note(self, text: str) -> None:
        """A line for the log, about long work that is no step."""

    def before_save(self, step: int) -> None:
        """A checkpoint is about to be written. Raising OSError makes that save fail."""

    def on_save(self, saved: trainer_pb2.Saved) -> None:
        """A checkpoint is complete."""

    def on_end(self, outcome: "job_pb2.Outcome.ValueType") -> None:
        """No more steps follow. An attempt that a newer one has replaced goes without this."""

    def close(self) -> None:
        """The attempt has ended, whether it succeeded or not."""

    # The hooks below tell what the trainer is busy with, for detecting hangs and for goodput.

    def on_progress(self, step: int) -> None:
        """A step, or a part of the evaluation after it, is complete."""

    def on_phase(self, phase: "trainer_pb2.Phase.ValueType") -> None:
        """Work with a time limit of its own begins. It lasts until the next `on_progress`."""

    def on_activity(self, activity: Activity) -> None:
        """The time from now on is spent on this."""

    def on_data_wait(self, seconds: float) -> None:
        """The devices have been waiting this long for their next batch."""

    def on_step_flops(self, flops: float) -> None:
        """A step has taken this many FLOPs, in a job whose steps differ in length."""

    def on_save_overhead(self, seconds: float) -> None:
        """This much of the time spent on steps went into writing a checkpoint beside them."""


def all_of(*observers: Observer) -> Observer:
    """An observer that passes every call on to each of these, in order."""

    def call_each(hook: str, *arguments: Any) -> None:
        for observer in observers:
            getattr(observer, hook)(*arguments)

    def close() -> None:
        with contextlib.ExitStack() as closing:  # An error in one must not leave the others open.
            for observer in reversed(observers):
                closing.callback(observer.close)

    hooks = {hook: functools.partial(call_each, hook) for hook in vars(Observer) if hook[0] != "_"}
    return cast(Observer, SimpleNamespace(**hooks | {"close": close}))
