"""Shows a sweep until it ends: a live ranking on a terminal, or else a line for each change."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

from quadriga.cli.terminal import sweep_text
from quadriga.cli.terminal.continuing import command
from quadriga.cli.terminal.output import note
from quadriga.cli.terminal.progress import PLAIN_INTERVAL_SECONDS, live_area
from quadriga.cli.terminal.watch import merged
from quadriga.client import Sweep, SweepStatus, SweepSummary

# The lines of the live ranking that are not trials, and room for the prompt.
_OTHER_LINES = 5


def watch_sweep(
    sweep: Sweep, *, timeout: float | None = None, tick: Callable[[], None] = lambda: None
) -> SweepStatus:
    """Returns the final status. Calls `tick` several times a second, which may raise to give up."""
    with _display() as display:
        for summary in merged([sweep.watch_summary(timeout)], tick):
            display(summary)
    return sweep.status()


def note_how_to_go_on(sweep: SweepStatus, options: Sequence[str]) -> None:
    """Tells what can be done with the trials. `options` say where they are."""
    states = {job.trial.state: job for job in reversed(sweep.trials) if job.trial}
    if failed := states.get("FAILED"):
        note(f"To see the log of a failed trial: {command('logs', failed.id, *options)}")
    if (stopped := states.get("STOPPED")) and sweep.has_ended:
        note(f"To finish a stopped trial: {command('resume', stopped.id, *options)}")
    if sweep.best and sweep.has_ended and not sweep.best.stopped_early:
        # A fork stretches the schedule, where a resume would go on at its final rate.
        longer = command("fork", sweep.best.id, "--set", f"steps={2 * sweep.best.step}", *options)
        note(f"To train the best one further: {longer}")


class PlainLines:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._latest: SweepSummary | None = None
        self._shown_line, self._shown_time = "", -math.inf

    def __call__(self, sweep: SweepSummary) -> None:
        for line in sweep_text.change_lines(self._latest, sweep):
            note(line)
        self._latest, line = sweep, sweep_text.progress_line(sweep)
        if self._clock() - self._shown_time >= PLAIN_INTERVAL_SECONDS and line != self._shown_line:
            self._shown_line, self._shown_time = line, self._clock()
            note(line)


@contextlib.contextmanager
def _display() -> Iterator[Callable[[SweepSummary], None]]:
    with live_area() as live:
        if not live:
            yield PlainLines()
            return
        from rich.text import Text

        latest = None

        def draw(sweep: SweepSummary) -> None:
            nonlocal latest
            for line in sweep_text.change_lines(latest, sweep, only_failures=True):
                note(line)
            latest, rows = sweep, max(live.console.height - _OTHER_LINES, 2)
            text = Text(no_wrap=True, overflow="ellipsis")
            text.append(f"{sweep_text.progress_text(sweep)}\n", "bold")
            text.append(sweep_text.ranking(sweep.metric, sweep.trials, rows))
            live.update(text, refresh=True)

        yield draw
