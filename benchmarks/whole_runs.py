"""Commands that each train to their end, and take turns while the others are stopped.

Each has a clock that runs only in its turns. Unlike the endless contenders of `turns.py`, they do
exactly the same work, and their memory is seen from the start to the last save.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench import History, read_lines, start_python
from benchmarks.resident import SAMPLE_SECONDS, resident_bytes
from benchmarks.turns import SPARE_SECONDS, Turn, own_clock
from quadriga.client import Client, CoordinatorError

TURN_SECONDS, POLL_SECONDS = 4.0, 1.0


class Run:
    """A baseline, which prints its history."""

    idle_seconds = 0.0
    """How long nobody trains after its first step."""

    def __init__(self, folder: Path, command: Sequence[object], steps: int) -> None:
        folder.mkdir()
        self.steps, self.peak_bytes = steps, 0
        self.output, self.log = folder / "output", folder / "log"
        self._command = command
        self._turns: list[Turn] = []

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Runs it alone until its first step has ended."""
        with self.output.open("w") as output, self.log.open("w") as log:
            self._child = start_python(*self._command, stdout=output, stderr=log, env=os.environ)
        self._root = psutil.Process(self._child.pid)
        try:
            began = time.time()
            while not self.has_ended and not self.steps_done():
                self._watch(POLL_SECONDS)
            self._trainer = self._busiest()
            self._end_turn(began)
            self._watch(self.idle_seconds)
            yield
        finally:
            if self._child.poll() is None:
                for process in (*self._root.children(recursive=True), self._root):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            self._child.wait()

    def take_turn(self) -> None:
        began = time.time()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._trainer.resume()
        self._watch(TURN_SECONDS)
        self._end_turn(began)

    @property
    def has_ended(self) -> bool:
        if code := self._child.poll():
            sys.exit(f"{self._command[0]} failed:\n{self.log.read_text()}")
        return code is not None

    def steps_done(self) -> int:
        return self.output.read_text().count("\n")

    def history(self) -> History:
        return read_lines(self.output.read_text())

    def step_seconds(self) -> np.ndarray:
        """Of each step but the first, which compiles and allocates."""
        return np.diff(own_clock(self._turns, [line["time"] for line in self.history()]))

    def _busiest(self) -> psutil.Process:
        """Only the trainer is stopped, or a coordinator would give its worker up."""
        family = [self._root, *self._root.children(recursive=True)]
        return max(family, key=lambda process: process.cpu_times().user)

    def _watch(self, seconds: float) -> None:
        end = time.time() + seconds
        while not self.has_ended and time.time() < end:
            self.peak_bytes = max(self.peak_bytes, resident_bytes(self._root))
            time.sleep(SAMPLE_SECONDS)

    def _end_turn(self, began: float) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._trainer.suspend()
        self._turns.append((began, time.time()))


class QuadrigaRun(Run):
    """`quadriga run`, which chooses its own devices."""

    idle_seconds = SPARE_SECONDS  # The next spare trainer does its imports.

    def __init__(self, folder: Path, job_file: Path, steps: int) -> None:
        self.home, self._history = folder / "home", folder / "history.jsonl"
        options = ("--home", self.home, "--history", self._history)
        super().__init__(folder, ("quadriga.cli", "run", job_file, *options), steps)
        self._steps_done = 0

    def steps_done(self) -> int:
        lock = self.home / "run.lock"  # It has the address of a live run's coordinator.
        if address := lock.exists() and lock.read_text():
            with contextlib.suppress(CoordinatorError), Client(address) as client:
                self._steps_done = max((job.step for job in client.jobs()), default=0)
        return self._steps_done

    def history(self) -> History:
        return read_lines(self._history.read_text())


def run_in_turns(*runs: Run) -> None:
    """The turn goes to whichever is behind, so that all see the same drift of the machine."""
    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.started())
        while left := [run for run in runs if not run.has_ended]:
            min(left, key=lambda run: run.steps_done() / run.steps).take_turn()
