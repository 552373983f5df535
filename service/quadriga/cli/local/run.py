"""Runs one job or sweep on a local coordinator and workers, up to its end or a Ctrl-C."""

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import typer

from quadriga.cli.children import ChildDiedError
from quadriga.cli.local.history_file import write_history, write_sweep_history
from quadriga.cli.local.home import Home, HomeLock
from quadriga.cli.local.service import ANY_PORT, LocalService, Service
from quadriga.cli.terminal.job_text import as_killed, count
from quadriga.cli.terminal.output import EXIT_JOB_UNFINISHED, note
from quadriga.cli.terminal.watch import note_page, watch_job
from quadriga.cli.terminal.watch_sweep import watch_sweep
from quadriga.client import (
    Client,
    CoordinatorError,
    Job,
    JobStatus,
    Sweep,
    SweepStatus,
    SweepSummary,
    WorkerStatus,
)
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, ResourceSpec, parse_spec

_POLL_SECONDS = 0.05
_HEALTH_SECONDS = 1.0

Status = TypeVar("Status", JobStatus, SweepStatus)


class _KilledError(Exception):
    """The user pressed Ctrl-C a second time, and will not wait for the job to save."""


class LocalRun(contextlib.ExitStack):
    """Starts a coordinator when it is created, and ends every process when its block exits."""

    def __init__(
        self, home: Home, lock: HomeLock, http: str = ANY_PORT, checkpoints: str | None = None
    ) -> None:
        super().__init__()
        self.home, self._lock = home, lock
        self._start_time = time.time()
        self._interrupts = 0
        self._seen_log_sequence = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, self._count_interrupt))
        self._service = self._open_service(http, checkpoints)
        self.callback(self._service.close)

    @property
    def is_interrupted(self) -> bool:
        return self._interrupts > 0

    def start_workers(self, count: int | None, cpu_devices: int | None, spec: JobSpec) -> None:
        self._service.start_workers(count, cpu_devices, spec.secrets)

    def connect(self) -> None:
        http_address = self._service.wait_for_coordinator(self._exit_if_interrupted)
        self.client = self.enter_context(
            Client(self._service.address, credentials=self._service.credentials, outage_seconds=2)
        )
        self.enter_context(self._lock.publishing(self._service.address))
        self._metrics = f" Metrics: http://{http_address}/metrics" if http_address else ""

    def wait_for_workers(self) -> None:
        self.devices = self._service.wait_for_workers(self._exit_if_interrupted)

    def prepare_for_job(self, continued: JobStatus | SweepSummary | None) -> None:
        """Cancels what earlier runs left unfinished, and returns once the workers take jobs."""
        devices = self.devices
        each = count(devices.per_worker, f"{devices.platform} device")
        up_to = "up to " * (devices.total < devices.workers * devices.per_worker)
        note(f"Started {count(devices.workers, 'worker')} with {up_to}{each}.{self._metrics}")

        def note_cancelled(kind: str, left: JobStatus | SweepSummary) -> None:
            if not continued or left.id != continued.id:
                note(
                    f"Cancelled the unfinished {kind} {left.id} ({left.name}). To continue it "
                    f"later: {self.home.command('resume', left.id)}"
                )

        # Sweeps first, or they would replace their cancelled trials.
        for sweep in self.client.sweeps(["QUEUED", "RUNNING"]):
            self.client.sweep(sweep.id).cancel()
            note_cancelled("sweep", sweep)
        for job in self.client.jobs(["QUEUED", "RUNNING"]):
            self.client.job(job.id).cancel()
            if not job.trial:
                note_cancelled("job", job)
            if job.state == "RUNNING" and len(job.attempts[-1].workers) > devices.workers:
                note("Waiting until the coordinator gives up on the earlier run's other workers.")
        self.wait_until(lambda: len(self._joined_workers()) >= devices.workers)
        self._check_worker_health()
        for worker in self._joined_workers():
            if worker.state != "READY":  # Quarantined or drained in an earlier run.
                self.client.drain(worker.id, undo=True)

    def resume(
        self,
        id: str,
        resources: ResourceSpec,
        steps: int | None = None,
        bundle: bytes = b"",
        **changes: Any,
    ) -> Job:
        """Resumes a job once it has ended. `changes` are further arguments of `Job.resume`."""
        job = self.client.job(id)
        self.wait_until(lambda: job.status().has_ended)
        status = job.status()
        if status.state == "SUCCEEDED" and steps is None and changes.get("epochs") is None:
            return job  # The earlier run finished the job but did not live to see it.
        self._seen_log_sequence = max((line.sequence for line in job.logs()), default=0)
        is_resized = resources != parse_spec(status.spec).resources
        resumed = job.resume(
            steps,
            resources=dataclasses.asdict(resources) if is_resized else None,
            bundle_digest=self.client.upload(bundle) if bundle else "",
            **changes,
        )
        if resumed.checkpoint_location != status.checkpoint_location:
            note(
                f"This home is a copy. The job's checkpoints in {status.checkpoint_location} are "
                f"left to the original, and it goes on in {resumed.checkpoint_location}."
            )
        note(f"Continuing job {id} ({status.name}) from step {status.checkpoint_step or 0}.")
        return job

    def run_to_end(self, job: Job, history: Path | None) -> JobStatus:
        """Follows the job to its end, and writes its history however it ends."""
        return self._run(job, lambda: self._follow(job), lambda: write_history(job, history))

    def run_sweep_to_end(
        self,
        sweep: Sweep,
        history: Path | None,
        cancel_if: Callable[[SweepSummary], bool] = lambda _: False,
    ) -> SweepStatus:
        write = functools.partial(write_sweep_history, self.client, sweep, history)
        return self._run(sweep, lambda: self._follow_sweep(sweep, cancel_if), write)

    def _run(
        self, followed: Job | Sweep, follow: Callable[[], Status], write: Callable[[], None]
    ) -> Status:
        note_page(followed)
        try:
            status = follow()
        except ChildDiedError:
            with contextlib.suppress(CoordinatorError):
                write()
            kind = "job" if isinstance(followed, Job) else "sweep"
            note(f"To continue the {kind}: {self.home.command('resume', followed.id)}")
            raise
        self._seen_log_sequence = 0
        write()
        if self._interrupts < 2 and self.client.jobs(["RUNNING"]):
            self._service.stop_workers(give_up=lambda: self._interrupts > 1)
        return status

    def _open_service(self, http: str, checkpoints: str | None) -> Service:
        return LocalService(self.home, http, checkpoints)

    def _follow(self, job: Job) -> JobStatus:
        known = job.status()

        def check(status: JobStatus) -> None:
            nonlocal known
            known = status
            if status.state == "QUEUED" and not self._interrupts:
                self._check_worker_health()

        tick = self._ticker(job, lambda: check(job.status()))
        try:
            return watch_job(job, logs_after=self._seen_log_sequence, tick=tick, check=check)
        except _KilledError:
            self._service.end_workers()
            return as_killed(job.status())
        except CoordinatorError:
            self._stop_without_coordinator()
            note(
                f"Steps from {(known.checkpoint_step or 0) + 1} on are lost, unless they could "
                f"still be saved in {known.checkpoint_location}.\n"
                f"To continue the job: {self.home.command('resume', known.id)}"
            )
            raise

    def _follow_sweep(self, sweep: Sweep, cancel_if: Callable[[SweepSummary], bool]) -> SweepStatus:
        def check() -> None:
            summary = sweep.summary()
            if cancel_if(summary) and not summary.has_ended:
                sweep.cancel()
            elif not summary.counts.get("running"):
                self._check_worker_health()

        try:
            return watch_sweep(sweep, tick=self._ticker(sweep, check))
        except _KilledError:
            self._service.end_workers()
            return sweep.status()
        except CoordinatorError:
            self._stop_without_coordinator()
            note(f"To continue the sweep: {self.home.command('resume', sweep.id)}")
            raise

    def _ticker(self, followed: Job | Sweep, check: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that acts on Ctrl-C or a dead process, and now and then checks."""
        is_stopping, checked_at = False, time.monotonic()

        def tick() -> None:
            nonlocal is_stopping, checked_at
            self._service.check()
            if not self._interrupts and time.monotonic() - checked_at >= _HEALTH_SECONDS:
                checked_at = time.monotonic()
                check()
            if self._interrupts and not is_stopping:
                followed.cancel()
                # Wrappers such as timeout(1) deliver one signal twice.
                is_stopping, self._interrupts = True, 1
                note("Saving and stopping. Ctrl-C again stops at once, without saving.")
            if self._interrupts > 1:
                raise _KilledError

        return tick

    def _stop_without_coordinator(self) -> None:
        """Lets the trainers save although the coordinator has failed, as on a full database."""
        self._service.check()  # A dead coordinator is the better explanation.
        note("The coordinator cannot go on. Saving and stopping.")
        self._service.stop_workers(give_up=lambda: self._interrupts > 1)

    def _check_worker_health(self) -> None:
        """Raises InputError for an unhealthy worker, since no other will come to replace it."""
        for worker in self._joined_workers():
            if worker.state == "UNHEALTHY":
                raise InputError(f"Worker {worker.id} cannot run the job. {worker.reason}")

    def _joined_workers(self) -> list[WorkerStatus]:
        """Returns the workers of this run, without those that the home recorded earlier."""
        workers = self.client.workers()
        return [worker for worker in workers if (worker.last_seen_time or 0) > self._start_time]

    def _count_interrupt(self, number: int, *_: object) -> None:
        self._interrupts += 1

    def _exit_if_interrupted(self) -> None:
        if self._interrupts:
            note("Stopped before training began.")
            raise typer.Exit(EXIT_JOB_UNFINISHED)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._exit_if_interrupted()
            self._service.check()
            time.sleep(_POLL_SECONDS)
