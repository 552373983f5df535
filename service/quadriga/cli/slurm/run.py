"""A run that spans a Slurm allocation, saves before that ends, and has it requeued."""

import atexit
import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from quadriga.cli.local.home import Home, HomeLock
from quadriga.cli.local.run import LocalRun, Status
from quadriga.cli.slurm import controller, requeue
from quadriga.cli.slurm.allocation import Allocation
from quadriga.cli.slurm.file_systems import is_node_local
from quadriga.cli.slurm.requeue import Next, Record
from quadriga.cli.slurm.service import SlurmService
from quadriga.cli.slurm.signals import WARNINGS
from quadriga.cli.terminal.output import note
from quadriga.client import CoordinatorError, Job, Sweep
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec

# The limit can be changed at any time, and sites ask programs not to call the controller often.
_POLL_SECONDS = 60.0


class SlurmRun(LocalRun):
    def __init__(
        self,
        home: Home,
        lock: HomeLock,
        http: str,
        checkpoints: str | None,
        allocation: Allocation,
        record_file: Path,
    ) -> None:
        self._allocation, self._record_file = allocation, record_file
        self._save_seconds = requeue.save_seconds(os.environ)
        earlier = Record.read(record_file) if allocation.restarts else Record()
        self._is_home_lost = (
            not earlier
            and is_node_local(home.path)
            and not requeue.has_run_beside(home, allocation)
        )
        self._record = dataclasses.replace(earlier or Record(), restarts=allocation.restarts)
        self._record.write(record_file)
        self._saved_at_start: int | None = None
        self._is_stopped_by_slurm = self._is_stopped_by_user = self._has_job_ended = False
        self._is_warned = False
        self._deciding, self._closed = threading.Lock(), threading.Event()
        self._is_late = threading.Event()
        # These stay after the block, or a signal that Slurm repeats would cut the report short.
        for number in (signal.SIGTERM, *WARNINGS):
            signal.signal(number, self._count_interrupt)
        super().__init__(home, lock, http, checkpoints)
        threading.Thread(target=self._watch_time_limit, daemon=True).start()

    def __exit__(self, *error: object) -> bool:
        self._closed.set()
        if self._is_stopped_by_slurm and not (self._has_job_ended or self._is_stopped_by_user):
            # Last of all, since Slurm then ends every process of the job.
            has_saved = self._has_saved()
            atexit.register(lambda: note(self._requeue(has_saved=has_saved)))
        return bool(super().__exit__(*error))  # type: ignore[arg-type]

    def connect(self) -> None:
        super().connect()
        self._saved_at_start = self._saved_steps()

    def _run(
        self, followed: Job | Sweep, follow: Callable[[], Status], write: Callable[[], None]
    ) -> Status:
        self._record = dataclasses.replace(self._record, job_id=followed.id)
        self._record.write(self._record_file)
        if isinstance(followed, Job):
            self._note_idle_devices(followed)
        status = super()._run(followed, follow, write)
        self._has_job_ended = status.state in ("SUCCEEDED", "FAILED")
        return status

    def _note_idle_devices(self, job: Job) -> None:
        if (taken := parse_spec(job.status().spec).resources.most) < self.devices.total:
            note(
                f"The job takes {taken} of the allocation's {self.devices.total} devices. Check "
                "its resources and batch_size, and that the nodes are alike."
            )

    def _open_service(self, http: str, checkpoints: str | None) -> SlurmService:
        return SlurmService(self.home, self._allocation, http, checkpoints, self._count_interrupt)

    def _count_interrupt(self, number: int, *_: object) -> None:
        """Only Ctrl-C can cut a save short, since Slurm repeats its signals."""
        if number == signal.SIGINT:
            self._is_stopped_by_user = True
            super()._count_interrupt(number)
            return
        self._is_stopped_by_slurm = True
        self._interrupts = max(self._interrupts, 1)
        if number == signal.SIGTERM:
            self._is_late.set()
        else:
            self._is_warned = True

    def _watch_time_limit(self) -> None:
        stop_time = float("inf")
        while not self._is_stopped_by_slurm:
            with contextlib.suppress(controller.SlurmError):  # The last answer still holds.
                job = controller.show_job(self._allocation)
                stop_time = time.monotonic() + requeue.seconds_until_stop(job, self._save_seconds)
            if (wait := stop_time - time.monotonic()) <= 0:
                note(f"Slurm job {self._allocation.id} is near its time limit.")
                self._count_interrupt(signal.SIGALRM)
            else:
                self._is_late.wait(min(wait, _POLL_SECONDS))
        # If the limit comes first, SIGKILL may follow before the save is done, so ask at once.
        self._is_late.wait()
        with contextlib.suppress(controller.SlurmError):
            has_timed_out = controller.show_job(self._allocation).has_timed_out
            if has_timed_out and not (self._closed.is_set() or self._is_stopped_by_user):
                self._requeue(has_saved=self._has_saved())

    def _requeue(self, *, has_saved: bool) -> str:
        """Returns what the user is told."""
        with self._deciding:
            stalls = 0 if has_saved else self._record.stalls + 1
            try:
                job = controller.show_job(self._allocation)
                # A requeue would end the notebook or the shell that such a run was typed in.
                is_wanted = not os.isatty(0) and (self._is_warned or not requeue.is_plain_kill(job))
                outcome = requeue.decide(
                    self._allocation,
                    job,
                    stalls,
                    is_home_lost=self._is_home_lost,
                    is_wanted=is_wanted,
                )
                # Being requeued or preempted by others says nothing of whether the time suffices.
                if has_saved or (outcome is Next.REQUEUE and not job.is_preempted):
                    dataclasses.replace(self._record, stalls=stalls).write(self._record_file)
                if outcome is Next.REQUEUE:
                    controller.requeue(self._allocation)
            except InputError as error:
                return f"Slurm job {self._allocation.id} is not requeued. {error}"
            return outcome.value.format(id=self._allocation.id)

    def _has_saved(self) -> bool:
        with contextlib.suppress(CoordinatorError):
            return self._saved_at_start is not None and self._saved_steps() > self._saved_at_start
        return False

    def _saved_steps(self) -> int:
        """Sums over the home's jobs, so that it also measures a sweep."""
        return sum(job.checkpoint_step or 0 for job in self.client.iter_jobs())
