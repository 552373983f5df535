"""Contenders that run at once, and take turns of a few seconds while the others are stopped.

A machine's speed drifts by more than the marks allow, so only neighbouring turns are compared.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.bench import Bench, History, python, read_lines, service, start_python
from benchmarks.marks import Result

OURS = "Quadriga"
ROUNDS = 12
WARM_UP_STEPS = 2
SPARE_SECONDS = 8.0
SETTLING_SHARE = 0.15

Rates = dict[str, list[float]]
Turn = tuple[float, float]


class Contender(NamedTuple):
    process: psutil.Process
    history: Callable[[], History]
    """Each line has the `time`, and the work done by then as `done`, or else as `step`."""


Start = contextlib.AbstractContextManager[Contender]


def take_turns(
    starts: Mapping[str, Start],
    turn_seconds: float,
    rounds: int = ROUNDS,
    own_seconds: Mapping[str, float] | None = None,
) -> Rates:
    """A turn must be longer than a step, so some contenders have `own_seconds` for theirs."""
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(start) for name, start in starts.items()}
        turns: dict[str, list[Turn]] = {name: [] for name in contenders}
        # Steps straddle the turns, so the first and the last round only begin and end steps.
        for _ in range(rounds + 2):
            for name, contender in contenders.items():
                began = time.time()
                contender.process.resume()
                time.sleep((own_seconds or {}).get(name, turn_seconds))
                contender.process.suspend()
                turns[name].append((began, time.time()))
        histories = {name: contender.history() for name, contender in contenders.items()}
    return {name: rates_in(turns[name], histories[name])[1:-1] for name in turns}


def own_clock(turns: Sequence[Turn], times: Sequence[float]) -> np.ndarray:
    """What a clock that stops between the turns shows at these times."""
    lengths = np.diff(turns).ravel()
    ends = lengths.cumsum()
    return np.interp(times, np.ravel(turns), np.column_stack([ends - lengths, ends]).ravel())


def rates_in(turns: Sequence[Turn], history: History) -> list[float]:
    """The work done per second in each turn."""
    edges, lengths = np.ravel(turns), np.diff(turns).ravel()
    ends = lengths.cumsum()
    lines = [line for line in history if edges.searchsorted(line["time"]) % 2]  # Within a turn.
    times = own_clock(turns, [line["time"] for line in lines])
    assert times[0] < ends[0] and times[-1] > ends[-2], "The turns are too short for these steps."
    done = [line.get("done", line["step"]) for line in lines]
    settled = (1 - SETTLING_SHARE) * lengths
    rates = (np.interp(ends, times, done) - np.interp(ends - settled, times, done)) / settled
    return list(map(float, rates))


def compare(
    what: str,
    rates: Rates,
    baselines: Sequence[str],
    mark: float | None,
    *,
    ours: str = OURS,
    unit: str = "steps/s",
) -> Result:
    """The median over the rounds, against the baseline that does best."""
    ratios = min(
        ([a / b for a, b in zip(rates[ours], rates[name], strict=True)] for name in baselines),
        key=statistics.median,
    )
    low, ratio, high = statistics.quantiles(ratios)
    speeds = ", ".join(f"{n} {statistics.median(rates[n]):.5g}" for n in (ours, *baselines))
    return Result(what, ratio, "≥", mark, f"quartiles {low:.2f} to {high:.2f}; {unit}: {speeds}")


def scaled(rates: Rates, name: str, factor: float) -> Rates:
    return rates | {name: [rate * factor for rate in rates[name]]}


@contextlib.contextmanager
def through_service(bench: Bench, job_file: Path, settings: Sequence[str]) -> Iterator[Contender]:
    """Only the trainer is stopped, or the coordinator would give the worker up."""
    endless = ["steps=2000000000", "optimizer.schedule_steps=2000", "hang_timeout_seconds=3600"]
    options = [word for text in (*settings, *endless) for word in ("--set", text)]
    with service(bench) as (client, worker):
        job = client.job(python("quadriga.cli", "submit", job_file, *options, "--json")[0]["id"])
        status = next(s for s in job.watch() if s.step >= WARM_UP_STEPS or s.has_ended)
        assert not status.has_ended, status.error
        time.sleep(SPARE_SECONDS)  # The next spare trainer does its imports.
        processes = psutil.Process(worker).children(recursive=True)
        trainer = max(processes, key=lambda process: process.cpu_times().user)
        trainer.suspend()

        def history() -> History:
            trainer.resume()
            job.cancel()
            job.wait()
            return job.metrics()

        yield Contender(trainer, history)


@contextlib.contextmanager
def baseline(log: Path, command: Sequence[object], **options: Any) -> Iterator[Contender]:
    with log.open("w") as output, start_python(*command, stdout=output, **options) as child:
        try:
            while log.read_text().count("\n") < WARM_UP_STEPS:
                assert child.poll() is None, f"{command[0]} failed."
                time.sleep(0.1)
            process = psutil.Process(child.pid)
            process.suspend()
            yield Contender(process, lambda: read_lines(log.read_text()))
        finally:
            child.kill()
