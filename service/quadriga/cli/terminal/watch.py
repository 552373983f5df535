"""Shows a job's progress, events and log until it ends."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from quadriga.cli.terminal import job_text
from quadriga.cli.terminal.output import note
from quadriga.cli.terminal.progress import progress_display
from quadriga.client import CoordinatorError, Job, JobStatus, LogLine, Sweep
from quadriga.wire.errors import IMPORT_FAILURE

_TICK_SECONDS = 0.1

T = TypeVar("T")


def watch_job(
    job: Job,
    *,
    logs_after: int | None = None,
    timeout: float | None = None,
    tick: Callable[[], None] = lambda: None,
    check: Callable[[JobStatus], None] = lambda _: None,
) -> JobStatus:
    """Shows the job until it ends, and returns its final status.

    Calls `tick` several times a second, and `check` before it shows a status. Either may raise to
    give up.
    """
    streams: list[Iterable[JobStatus | LogLine]] = [job.watch(timeout)]
    if logs_after is not None:
        streams.append(job.logs(follow=True, after=logs_after))
    latest = None
    with progress_display() as display:
        for update in merged(streams, tick):
            if isinstance(update, LogLine):
                # The launcher can only print this line, and the attempt's outcome repeats it.
                if not update.text.startswith(IMPORT_FAILURE):
                    note(job_text.log_text(update))
            else:
                check(update)
                for line in job_text.change_lines(latest, update):
                    note(line)
                display(latest := update)
    return latest or job.status()


def merged(streams: Sequence[Iterable[T]], tick: Callable[[], None]) -> Iterator[T]:
    """Yields from all the streams as their items come, and calls `tick` while it waits."""
    # None marks the end of one stream.
    updates: queue.Queue[T | Exception | None] = queue.Queue(maxsize=1000)
    for stream in streams:
        threading.Thread(target=_forward, args=(stream, updates), daemon=True).start()
    open_streams = len(streams)
    while open_streams:
        tick()
        try:
            update = updates.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            continue
        if update is None:
            open_streams -= 1
        elif isinstance(update, Exception):
            raise update
        else:
            yield update


def note_page(job: Job | Sweep) -> None:
    # A submit that has gone through must not look failed because the link is unavailable.
    with contextlib.suppress(CoordinatorError):
        if url := job.page_url():
            note(f"Web page: {url}")


def note_outages() -> None:
    """Lets the user know when the client is waiting for its coordinator to come back."""
    logger = logging.getLogger("quadriga.client")
    logger.setLevel(logging.INFO)
    logger.handlers = [_NoteHandler()]


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _forward(stream: Iterable[T], updates: queue.Queue[T | Exception | None]) -> None:
    try:
        for update in stream:
            updates.put(update)
    except Exception as error:
        updates.put(error)
    updates.put(None)
