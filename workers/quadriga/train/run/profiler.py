"""Traces a running trainer on request, from a thread beside the loop."""

import contextlib
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

from quadriga.train.reporting.reporter import Reporter
from quadriga.train.run.loop import STEPS_IN_FLIGHT
from quadriga.v1.trainer_pb2 import Profiled, ProfileRequest
from quadriga.wire.storage import Folder, files_in

LONGEST_TRACE_SECONDS = 300.0
LAST_UPLOAD_SECONDS = 30.0
_POLL_SECONDS = 0.002


class Profiler:
    def __init__(self, rank: int, reporter: Reporter) -> None:
        self._rank, self._reporter = rank, reporter
        self._is_ending = threading.Event()
        self._busy = threading.Lock()

    def serve(self, requests: Iterable[ProfileRequest]) -> None:
        threading.Thread(target=self._serve, args=[requests], name="profile", daemon=True).start()

    def finish(self) -> None:
        """Ends the trace under way early, and waits for it to be stored."""
        self._is_ending.set()
        self._busy.acquire(timeout=LAST_UPLOAD_SECONDS)

    def _serve(self, requests: Iterable[ProfileRequest]) -> None:
        for request in requests:
            # Wait for the first step: a trace would open the devices before they are set up.
            if not self._wait_until(lambda: self._reporter.newest_step > 0):
                return
            with self._busy:
                result = Profiled(number=request.number)
                try:
                    self._capture(request.steps, _below_job_folder(request.path))
                except Exception as error:  # Whatever it is, training goes on.
                    result.error = str(error) or repr(error)
                with contextlib.suppress(OSError):
                    self._reporter.send(profiled=result)

    def _capture(self, steps: int, target: Folder) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It slows the loop, and follows only this thread.
        with tempfile.TemporaryDirectory() as scratch:
            with jax.profiler.trace(scratch, create_perfetto_trace=True, profiler_options=options):
                deadline = time.monotonic() + LONGEST_TRACE_SECONDS
                # The trace begins in the middle of a dispatch, and dispatches are counted late.
                for count in [1] * (1 + STEPS_IN_FLIGHT) + [steps]:
                    self._wait_for_steps(count, deadline - time.monotonic())
            self._store(Path(scratch), target)

    def _wait_for_steps(self, count: int, seconds: float) -> None:
        last = self._reporter.newest_step + count
        self._wait_until(lambda: self._reporter.newest_step >= last, seconds)

    def _store(self, scratch: Path, target: Folder) -> None:
        """Names the files by rank, since JAX's own names hold each host's time and name."""
        name = f"rank-{self._rank:05d}"
        for file in files_in(scratch).values():
            if file.name.endswith(".xplane.pb"):  # XProf looks for it in this folder.
                (target / "plugins/profile/trace").write(f"{name}.xplane.pb", file.read_bytes())
            elif file.name == "perfetto_trace.json.gz":
                target.write(f"{name}.perfetto.json.gz", file.read_bytes())

    def _wait_until(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Returns False if training ends first."""
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            if self._is_ending.wait(_POLL_SECONDS):
                return False
        return True


def _below_job_folder(path: str) -> Folder:
    """`path` is JOB/profiles/N. Reached from JOB, a write fails if that folder's mount is away."""
    job_folder, profiles, number = path.rsplit("/", 2)
    return Folder.at(job_folder) / profiles / number
