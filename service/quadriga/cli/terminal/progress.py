"""Shows progress on standard error: a live bar on a terminal, or else a line now and then."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from quadriga.cli.terminal import job_text
from quadriga.cli.terminal.output import note
from quadriga.client import JobStatus

if TYPE_CHECKING:
    from rich.live import Live

PLAIN_INTERVAL_SECONDS = 5.0

Display = Callable[[JobStatus], None]


@contextlib.contextmanager
def live_area() -> Iterator["Live | None"]:
    """Yields the part of the terminal that is redrawn, or None if there is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    # Imported here because rich takes longer to load than most commands take to run.
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_interactive:
        yield None
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield live


@contextlib.contextmanager
def progress_display() -> Iterator[Display]:
    """Yields a function that shows a status. Other output scrolls by above the bar."""
    with live_area() as live:
        yield functools.partial(_draw, live) if live else PlainLines()


def _draw(live: "Live", job: JobStatus) -> None:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    bar = Table.grid(padding=(0, 2))
    steps = Text(job_text.steps_text(job), "bold")
    pace = job_text.speed_text(job) or ("queued" if job.state == "QUEUED" else "starting")
    bar.add_row(steps, ProgressBar(job.steps, job.step, width=20), Text(pace))
    live.update(Group(bar, Text(job_text.training_text(job))), refresh=True)


class PlainLines:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._shown_step = 0
        self._shown_time = -math.inf

    def __call__(self, job: JobStatus) -> None:
        is_due = job.has_ended or self._clock() - self._shown_time >= PLAIN_INTERVAL_SECONDS
        if is_due and job.step != self._shown_step:
            self._shown_step, self._shown_time = job.step, self._clock()
            note(job_text.progress_line(job))
