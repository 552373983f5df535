"""Sees one job through on a local service, up to its end or a Ctrl-C."""

import contextlib
import dataclasses
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import typer

from quadriga.cli.children import ChildDiedError
from quadriga.cli.local.home import Home, HomeLock
from quadriga.cli.local.service import ANY_PORT, LocalDevices, LocalService
from quadriga.cli.terminal.job_text import count, killed
from quadriga.cli.terminal.output import EXIT_JOB_UNFINISHED, note, to_json
from quadriga.cli.terminal.watch import note_page, watch_job
from quadriga.client import Client, CoordinatorError, Job, JobStatus, WorkerStatus
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, ResourceSpec, parse_spec
from quadriga.wire.security.credentials import NO_CREDENTIALS

_POLL_SECONDS = 0.05
_HEALTH_SECONDS = 1.0


class _KilledError(Exception):
    """The user would not wait for the job to save."""


class LocalRun(contextlib.ExitStack):
    """Starts a coordinator at once. Leaving its `with` block ends every process."""

    def __init__(
        self, home: Home, lock: HomeLock, http: str = ANY_PORT, checkpoints: str | None = None
    ) -> None:
        super().__init__()
        self._home, self._lock = home, lock
        self._start_time = time.time()
        self._interrupts = 0
        self._seen_log_sequence = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, self._count_interrupt))
        self._service = LocalService(home, http, checkpoints)
        self.callback(self._service.close)

    @property
    def is_interrupted(self) -> bool:
        return self._interrupts > 0

    def start_workers(self, count: int | None, cpu_devices: int | None, spec: JobSpec) -> None:
        self._service.start_workers(count or 1, cpu_devices, spec.secrets)

    def connect(self) -> Client:
        http_address = self._service.wait_for_coordinator(self._leave_if_interrupted)
        self._client = self.enter_context(
            Client(self._service.address, credentials=NO_CREDENTIALS, outage_seconds=2)
        )
        self.enter_context(self._lock.publishing(self._service.address))
        self._metrics_url = f"http://{http_address}/metrics"
        return self._client

    def wait_for_devices(self) -> LocalDevices:
        return self._service.wait_for_workers(self._leave_if_interrupted)

    def prepare_for_job(self, devices: LocalDevices, continued: JobStatus | None) -> None:
        """Cancels what earlier runs left unfinished, and returns once the workers take jobs."""
        each = count(devices.per_worker, f"{devices.platform} device")
        note(
            f"Started {count(devices.workers, 'worker')} with {each}. Metrics: {self._metrics_url}"
        )
        for job in self._client.jobs(["QUEUED", "RUNNING"]):
            self._client.job(job.id).cancel()
            if not continued or job.id != continued.id:
                note(
                    f"Cancelled the unfinished job {job.id} ({job.name}). To continue it later: "
                    f"{self._home.command('resume', job.id)}"
                )
            if job.state == "RUNNING" and len(job.attempts[-1].workers) > devices.workers:
                note("Waiting until the coordinator gives up on the earlier run's other workers.")
        self._wait_until(lambda: len(self._joined_workers()) >= devices.workers)
        self._refuse_unhealthy_workers()
        for worker in self._joined_workers():
            if worker.state != "READY":  # Quarantined or drained in an earlier run.
                self._client.drain(worker.id, undo=True)

    def resume(
        self,
        id: str,
        resources: ResourceSpec,
        steps: int | None = None,
        *,
        allow_changed_data: bool = False,
        overrides: Sequence[str] = (),
        bundle: bytes = b"",
        new_files: Sequence[str] = (),
    ) -> Job:
        job = self._client.job(id)
        self._wait_until(lambda: job.status().has_ended)
        status = job.status()
        if status.state == "SUCCEEDED" and steps is None:
            return job  # It had finished, and only its last report was missing.
        self._seen_log_sequence = max((line.sequence for line in job.logs()), default=0)
        is_resized = resources != parse_spec(status.spec).resources
        resumed = job.resume(
            steps,
            resources=dataclasses.asdict(resources) if is_resized else None,
            allow_changed_data=allow_changed_data,
            overrides=overrides,
            bundle_digest=self._client.upload(bundle) if bundle else "",
            new_files=new_files,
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
        note_page(job)
        try:
            status = self._follow(job)
        except ChildDiedError:
            with contextlib.suppress(CoordinatorError):
                _write_history(job, history)
            note(f"To continue the job: {self._home.command('resume', job.id)}")
            raise
        self._seen_log_sequence = 0
        _write_history(job, history)
        if self._interrupts < 2 and self._client.jobs(["RUNNING"]):
            self._service.stop_workers(give_up=lambda: self._interrupts > 1)
        return status

    def _follow(self, job: Job) -> JobStatus:
        is_stopping, checked_at, known = False, time.monotonic(), job.status()

        def check(status: JobStatus) -> None:
            if status.state == "QUEUED" and not self._interrupts:
                self._refuse_unhealthy_workers()

        def tick() -> None:
            nonlocal is_stopping, checked_at, known
            self._service.check()
            if not self._interrupts and time.monotonic() - checked_at >= _HEALTH_SECONDS:
                checked_at, known = time.monotonic(), job.status()
                check(known)
            if self._interrupts and not is_stopping:
                job.cancel()
                # Wrappers such as timeout(1) deliver one signal twice.
                is_stopping, self._interrupts = True, 1
                note("Saving and stopping. Ctrl-C again stops at once, without saving.")
            if self._interrupts > 1:
                raise _KilledError

        try:
            return watch_job(job, logs_after=self._seen_log_sequence, tick=tick, check=check)
        except _KilledError:
            self._service.end_workers()
            return killed(job.status())
        except CoordinatorError:
            self._service.check()  # A dead coordinator is the better explanation.
            self._stop_without_coordinator(known)
            raise

    def _stop_without_coordinator(self, known: JobStatus) -> None:
        """As when its database is full. The checkpoints may be on a disk that has room."""
        note("The coordinator cannot go on. Saving and stopping.")
        self._service.stop_workers(give_up=lambda: self._interrupts > 1)
        note(
            f"Steps from {(known.checkpoint_step or 0) + 1} on are lost, unless they could still "
            f"be saved in {known.checkpoint_location}.\n"
            f"To continue the job: {self._home.command('resume', known.id)}"
        )

    def _refuse_unhealthy_workers(self) -> None:
        """A cluster's job can wait for another worker. Here none will come."""
        for worker in self._joined_workers():
            if worker.state == "UNHEALTHY":
                raise InputError(f"Worker {worker.id} cannot run the job. {worker.reason}")

    def _joined_workers(self) -> list[WorkerStatus]:
        """Not those that the home only remembers."""
        workers = self._client.workers()
        return [worker for worker in workers if (worker.last_seen_time or 0) > self._start_time]

    def _count_interrupt(self, *_: object) -> None:
        self._interrupts += 1

    def _leave_if_interrupted(self) -> None:
        if self._interrupts:
            note("Stopped before training began.")
            raise typer.Exit(EXIT_JOB_UNFINISHED)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._leave_if_interrupted()
            self._service.check()
            time.sleep(_POLL_SECONDS)


def check_writable(history: Path | None) -> None:
    """Finds out now, and not after hours of training."""
    if history:
        with _explaining_write_errors(history):
            history.parent.mkdir(parents=True, exist_ok=True)
            history.open("a").close()


def _write_history(job: Job, history: Path | None) -> None:
    if history:
        with _explaining_write_errors(history):
            write_whole(history, (f"{to_json(row)}\n" for row in job.iter_metrics()))


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """What the file held stays, unless every line could be both fetched and written."""
    target = path.resolve()
    # A pipe or a device cannot be replaced, nor can a file in a folder that is not ours.
    is_replaced = target.is_file() and not path.absolute().is_relative_to("/dev")
    is_replaced &= os.access(target.parent, os.W_OK)
    beside = target.parent if is_replaced else None
    with tempfile.TemporaryDirectory(prefix=".history-", dir=beside) as folder:
        partial = Path(folder, "partial")
        with partial.open("w") as file:
            file.writelines(lines)
        if is_replaced:
            shutil.copymode(target, partial)
            shutil.move(partial, target)
        else:
            with partial.open() as whole, path.open("w") as file:
                shutil.copyfileobj(whole, file)


@contextlib.contextmanager
def _explaining_write_errors(history: Path) -> Iterator[None]:
    try:
        yield
    except CoordinatorError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write the history to {history}: {error.strerror}.") from None
