"""Keeps one trainer process waiting with its imports done, which saves a job seconds.

Once a job has taken it, the next is a fork server, so that later jobs need no imports at all.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Mapping
from typing import Any

from quadriga.agent.host.health import HostHealth
from quadriga.agent.processes.launcher import NATIVE_CRASHES, import_failure
from quadriga.agent.processes.spawner import Spawner, TrainerProcess, describe_exit

FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 60.0
# A spare that lived this long had started properly, so the next one needs no backoff.
HEALTHY_SECONDS = 30.0

log = logging.getLogger(__name__)


class SpareTrainer:
    def __init__(self, spawner: Spawner, health: HostHealth) -> None:
        self._spawner, self._health = spawner, health
        self._process: TrainerProcess | None = None
        self._taken: asyncio.Future[asyncio.Event] = asyncio.get_running_loop().create_future()

    @property
    def is_waiting(self) -> bool:
        return self._spawner.is_forking or (self._process is not None and self._process.is_alive)

    async def take(
        self, import_env: Mapping[str, str], job_started: asyncio.Event
    ) -> TrainerProcess:
        """Returns a fork or the spare, or else a new process, as when `import_env` must be set.

        The next spare's imports would take a core from the job, so they wait for `job_started`.
        """
        if not import_env and (forked := await self._spawner.fork()):
            return forked
        if import_env or not (self._process and self._process.is_alive):
            return self._spawner.spawn(import_env)
        process, self._process = self._process, None
        process.send_signal(signal.SIGCONT)  # A suspended spare would look like a slow start.
        self._taken.set_result(job_started)
        return process

    async def keep(self) -> None:
        """Replaces each spare that is taken or dies, until cancelled."""
        retry_seconds = 0.0
        while True:
            await self._health.can_import.wait()
            started = time.monotonic()
            problem = await self._offer_one()
            if not problem or time.monotonic() - started > HEALTHY_SECONDS:
                retry_seconds = 0.0
            if problem:
                log.warning("The spare trainer %s (another in %g s)", problem, retry_seconds)
                await asyncio.sleep(retry_seconds)
                retry_seconds = min(MAX_RETRY_SECONDS, 2 * retry_seconds or FIRST_RETRY_SECONDS)

    async def _offer_one(self) -> str | None:
        """Keeps one spare, and after it a fork server. Returns a problem that needs a backoff."""
        try:
            process = self._process = self._spawner.spawn({})
        except OSError as error:
            return f"could not start: {error}"
        self._taken = asyncio.get_running_loop().create_future()
        outcomes: list[asyncio.Future[Any]] = [self._taken, process.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self._taken.done():
            await self._taken.result().wait()
            # If its imports fail, the ordinary spare that follows it finds out why.
            await self._spawner.serve_forks()
            return None
        self._process = None
        status, lines = await process.dismiss()
        if failure := import_failure(status, lines):
            self._health.note_imports(failure)
            return None
        if status in NATIVE_CRASHES and await self._health.check_imports():
            return None
        last_line = next(filter(str.strip, reversed(lines)), "")
        return f"{describe_exit(status)}. {last_line}".strip()
