"""Runs one attempt on this worker, from fetching its bundle to removing its folder."""

import asyncio
import errno
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quadriga.agent.attempts.actions import AttemptKey, AttemptState, Stage
from quadriga.agent.attempts.bundles import BundleCache
from quadriga.agent.attempts.environment import job_environment
from quadriga.agent.attempts.gang_tls import write_gang_tls
from quadriga.agent.attempts.reads import ReadWatcher
from quadriga.agent.attempts.separation import compile_cache_of, confinement_request
from quadriga.agent.attempts.spare import SpareTrainer
from quadriga.agent.attempts.supervisor import Supervisor
from quadriga.agent.confinement.gate import ENV_TOO_LARGE
from quadriga.agent.confinement.support import Support
from quadriga.agent.events.recorder import EventRecorder
from quadriga.agent.host.addresses import choose_rendezvous
from quadriga.agent.host.devices import Devices
from quadriga.agent.host.disk import mentions_no_room
from quadriga.agent.host.eviction import trim_compile_cache
from quadriga.agent.host.health import HostHealth
from quadriga.agent.processes.spawner import TrainerProcess
from quadriga.agent.settings import Settings
from quadriga.v1 import trainer_pb2 as pb
from quadriga.v1.job_pb2 import (
    OUTCOME_CRASHED,
    OUTCOME_FAILED,
    OUTCOME_HOST_FAULT,
    OUTCOME_STOPPED,
    Outcome,
)
from quadriga.wire.bundles import archive
from quadriga.wire.device_faults import device_fault
from quadriga.wire.errors import InputError
from quadriga.wire.security.homes import PRIVATE_FOLDER

CONFINED_ADVICE = (
    "Jobs on this cluster are confined: they write only to their own folder, $TMPDIR and ~. The "
    "operator can open other paths with `quadriga worker --writable` or `--readable`."
)

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class WorkerContext:
    """Holds what all the attempts on a worker share."""

    settings: Settings
    devices: Devices
    environ: Mapping[str, str]
    scratch: Path
    bundles: BundleCache
    spare: SpareTrainer
    health: HostHealth
    confinement: Support
    coordinator: Callable[[], str]


class _StoppedEarlyError(Exception):
    """The attempt was stopped before it had a process."""


class Attempt:
    def __init__(
        self,
        assignment: pb.Assignment,
        worker: WorkerContext,
        recorder: EventRecorder,
        on_gone: Callable[[], None],
    ) -> None:
        self.recorder = recorder
        self.stage = Stage.WAITING
        self._assignment = assignment
        self._worker = worker
        self._on_gone = on_gone
        self._may_start = asyncio.Event()
        self._stopped = asyncio.Event()
        self._job_started = asyncio.Event()
        self._profiles = asyncio.Queue[pb.ProfileRequest]()
        self._newest_profile = 0
        self._folders: list[tempfile.TemporaryDirectory[str]] = []
        self._temporary = ""
        self._reads: ReadWatcher | None = None
        self._supervisor: Supervisor | None = None

    @property
    def key(self) -> AttemptKey:
        return AttemptKey(self._assignment.job_id, self._assignment.attempt)

    @property
    def state(self) -> AttemptState:
        return AttemptState(self.stage, frozenset(self._assignment.devices))

    @property
    def device_memory(self) -> dict[int, pb.DeviceMemory]:
        return self._supervisor.device_memory if self._supervisor else {}

    def start(self, assignment: pb.Assignment) -> None:
        self.stage = Stage.RUNNING
        self._assignment = assignment
        self._may_start.set()

    def profile(self, request: pb.ProfileRequest) -> None:
        """Passes each request on once, as soon as there is a trainer."""
        if request.number > self._newest_profile:
            self._newest_profile = request.number
            self._profiles.put_nowait(request)

    def stop(self) -> None:
        self.stage = Stage.STOPPING
        self._stopped.set()
        if self._supervisor:
            self._supervisor.stop()

    def kill(self, reason: str) -> None:
        self.stage = Stage.DYING
        self._stopped.set()
        if self._supervisor:
            self._supervisor.kill(reason)

    async def run(self) -> None:
        last_event = await self._train()
        if self._reads:
            self._reads.close()
        self._diagnose_devices(last_event.exited)
        if self._worker.confinement.abi and os.strerror(errno.EACCES) in last_event.exited.detail:
            last_event.exited.detail = f"{last_event.exited.detail.rstrip()}\n{CONFINED_ADVICE}"
        await self._diagnose_full_disk(last_event.exited)
        outcome = Outcome.Name(last_event.exited.outcome).removeprefix("OUTCOME_")
        log.info("Ended %s: %s", self.key, outcome)
        self.recorder.record(last_event)
        self.stage = Stage.GONE
        self._job_started.set()
        self._on_gone()
        await self._remove_working_directory()
        await asyncio.to_thread(trim_compile_cache, self._worker.settings.compile_cache)

    async def _train(self) -> pb.TrainerEvent:
        try:
            self._supervisor = await self._launch(await self._prepare())
        except _StoppedEarlyError:
            return _exited(OUTCOME_STOPPED, "Stopped before it started.")
        except InputError as error:
            return _exited(OUTCOME_FAILED, str(error))
        except Exception as error:  # No error may end the other jobs on this host.
            is_bug = not isinstance(error, OSError)
            log.warning("Cannot start %s: %s", self.key, error, exc_info=is_bug)
            return _exited(OUTCOME_HOST_FAULT, f"The worker could not start the trainer: {error}")
        last_event = await self._supervisor.run(self._profiles)
        if self._supervisor.import_failure or self._supervisor.crashed_at_start:
            await self._diagnose_imports(last_event.exited, self._supervisor.import_failure)
        return last_event

    async def _diagnose_imports(self, exited: pb.Exited, failure: str) -> None:
        """Blames the host or the job for a failed import, by trying a trainer without the job."""
        health = self._worker.health
        if health.can_import.is_set():
            with suppress(_StoppedEarlyError):
                await self._unless_stopped(health.check_imports())
        if not health.can_import.is_set():
            exited.outcome, exited.detail = OUTCOME_HOST_FAULT, failure or health.unhealthy_reason
        elif failure and self._assignment.spec.env:
            exited.outcome = OUTCOME_FAILED
            exited.detail = f"{failure} They do import without the job's env, so check that first."
        elif failure:
            exited.outcome, exited.detail = OUTCOME_HOST_FAULT, failure

    def _diagnose_devices(self, exited: pb.Exited) -> None:
        """Keeps the next job off a broken GPU. XLA may raise for one, or abort the process."""
        fault = device_fault(exited.detail) if self._supervisor else ""
        if fault and exited.outcome in (OUTCOME_CRASHED, OUTCOME_HOST_FAULT):
            exited.outcome = OUTCOME_HOST_FAULT
            self._worker.health.note_device_fault(fault, self._assignment.devices)

    async def _diagnose_full_disk(self, exited: pb.Exited) -> None:
        """Blames the host for a full disk, unless removing the job's own files makes room."""
        may_be_the_disk = exited.outcome in (OUTCOME_CRASHED, OUTCOME_HOST_FAULT) or (
            exited.outcome == OUTCOME_FAILED and mentions_no_room(exited.detail)
        )
        if not may_be_the_disk or not await self._worker.health.check_disk():
            return
        await self._remove_working_directory()
        if (full_disk := await self._worker.health.check_disk()) and full_disk not in exited.detail:
            exited.outcome, exited.detail = OUTCOME_HOST_FAULT, f"{full_disk}\n{exited.detail}"

    async def _remove_working_directory(self) -> None:
        for folder in self._folders:
            await asyncio.to_thread(folder.cleanup)

    async def _prepare(self) -> pb.Launch:
        """Does all that can be done while the devices are still busy, then waits for them."""
        worker = self._worker
        if await worker.health.check_disk() or worker.health.unhealthy_reason:
            raise OSError(worker.health.unhealthy_reason)
        if missing := set(self._assignment.spec.secrets) - set(worker.settings.secrets):
            raise OSError(f"it offers no secret {', '.join(sorted(missing))}")
        if worker.settings.security:
            if not self._assignment.gang_secret:
                raise OSError("its coordinator is too old to name the job's user. Upgrade that")
            self._temporary = self._new_folder()
        own_address = await self._unless_stopped(self._announce_rendezvous())
        folder = await self._make_working_directory()
        await self._unless_stopped(self._may_start.wait())
        launch = pb.Launch(
            assignment=self._assignment,
            platform=worker.devices.platform,
            working_directory=folder,
            compile_cache=str(compile_cache_of(self._assignment, worker.settings)),
            rendezvous_bind_address=own_address,
        )
        if own_address:
            launch.assignment.rendezvous_address = own_address
        if worker.settings.security and self._assignment.gang_size > 1:
            secret = self._assignment.gang_secret
            launch.gang_tls.CopyFrom(write_gang_tls(secret, Path(self._temporary)))
        secrets, environ = worker.settings.secrets, worker.environ
        launch.env.update(job_environment(launch.assignment, worker.devices, secrets, environ))
        return launch

    async def _announce_rendezvous(self) -> str:
        if self._assignment.gang_size <= 1 or self._assignment.rank != 0:
            return ""
        host, coordinator = self._worker.settings.host, self._worker.coordinator()
        address = await asyncio.to_thread(choose_rendezvous, host, coordinator)
        self.recorder.record(pb.TrainerEvent(rendezvous=pb.Rendezvous(address=address)))
        return address

    def _new_folder(self) -> str:
        folder = tempfile.TemporaryDirectory(
            prefix="attempt-", dir=self._worker.scratch, ignore_cleanup_errors=True
        )
        self._folders.append(folder)
        return folder.name

    async def _make_working_directory(self) -> str:
        folder, settings = self._new_folder(), self._worker.settings
        with suppress(OSError):  # JAX would create the cache readable by all. It is optional.
            for cache in (settings.compile_cache, compile_cache_of(self._assignment, settings)):
                cache.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if digest := self._assignment.bundle_digest:
            data = await self._unless_stopped(self._worker.bundles.fetch(digest))
            await asyncio.to_thread(archive.unpack, data, Path(folder))
            self._reads = ReadWatcher(Path(folder), self.recorder.record)
        return folder

    async def _launch(self, launch: pb.Launch) -> Supervisor:
        settings, support, request = self._worker.settings, self._worker.confinement, None
        import_env = launch.env if launch.assignment.spec.env else {}
        if support.abi:
            request = confinement_request(launch, import_env, self._temporary, settings, support)
        try:
            process = await self._take_trainer(import_env)
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise InputError(ENV_TOO_LARGE) from None
            raise
        process.confinement = request
        if launch.assignment.HasField("checkpoint") and launch.assignment.gang_size <= 1:
            # A restart compiles nothing, so it leaves cores idle for the next spare's imports.
            # A gang waits longer, since one host that is short of cores holds up all the others.
            self._job_started.set()
        devices = list(launch.assignment.devices)
        log.info("Started %s on devices %s as process %d", self.key, devices, process.pid)
        return Supervisor(process, launch, self.recorder, self._job_started)

    async def _take_trainer(self, import_env: Mapping[str, str]) -> TrainerProcess:
        """A stop does not wait for the fork server, whose imports may be slow or hang."""
        taking = asyncio.create_task(self._worker.spare.take(import_env, self._job_started))
        try:
            return await self._unless_stopped(taking)
        except _StoppedEarlyError:
            if taking.done():
                taking.result().kill()
                await taking.result().dismiss()
            raise

    async def _unless_stopped(self, work: Awaitable[T]) -> T:
        working = asyncio.ensure_future(work)
        stopped = asyncio.create_task(self._stopped.wait())
        await asyncio.wait([working, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        if self._stopped.is_set():
            working.cancel()
            raise _StoppedEarlyError
        return working.result()


def _exited(outcome: Outcome.ValueType, detail: str) -> pb.TrainerEvent:
    return pb.TrainerEvent(exited=pb.Exited(outcome=outcome, detail=detail))
