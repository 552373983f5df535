"""Becomes the leader whenever the database allows it, and stands by when it does not."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor, wait

from sqlalchemy.exc import SQLAlchemyError

from quadriga.coordinator import (
    media_thinning,
    relocation,
    request_ids,
    retention,
    step_merging,
    sweeping,
)
from quadriga.coordinator.access.authorizer import Authorizer
from quadriga.coordinator.leader import PING_SECONDS, Leader, UnavailableError
from quadriga.coordinator.model.accounts import Accounts
from quadriga.coordinator.model.entities import Worker
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state import clocks
from quadriga.coordinator.state.cluster import LINGER_SECONDS, Cluster
from quadriga.coordinator.store.engine import READER_COUNT, create_engine, describe_error, is_sqlite
from quadriga.coordinator.store.reader import Snapshot, StoreReader
from quadriga.coordinator.store.write_batch import WriteBatch, token_batch
from quadriga.coordinator.store.writer import StoreWriter
from quadriga.wire.errors import InputError

RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Election:
    def __init__(
        self, settings: Settings, timings: Timings, announce: Callable[[bool], Awaitable[None]]
    ) -> None:
        """`announce` is told whether this coordinator leads, whenever that may have changed."""
        self.leader: Leader | None = None
        self.authorizer = Authorizer(
            is_open=not settings.security, is_personal=settings.is_personal
        )
        # The sentence that callers get while this coordinator does not lead.
        self.standby_reason = "The coordinator is shutting down."
        self._settings, self._timings, self._announce = settings, timings, announce
        self._engine = create_engine(settings.database)
        self._reader = StoreReader(self._engine)
        self._writer: StoreWriter | None = None
        self._writer_thread = ThreadPoolExecutor(1, "writer")
        self._reader_threads = ThreadPoolExecutor(READER_COUNT, "reader")
        self._has_led = False

    def require_leader(self) -> Leader:
        if not self.leader:
            raise UnavailableError(self.standby_reason)
        self.leader.now()  # Handle a jump of the clock before the call sets any new deadline.
        return self.leader

    def stored_workers(self) -> list[Worker]:
        """Reads the workers from the database, even on a standby. Raises UnavailableError."""
        try:
            return self._reader.workers()
        except SQLAlchemyError as error:
            raise UnavailableError(f"The database failed: {describe_error(error)}") from None

    async def try_to_lead(self) -> None:
        """Takes the lead if it is free. Raises InputError for a fault that waiting cannot cure."""
        url = self._settings.database
        try:
            taken = await asyncio.wrap_future(self._writer_thread.submit(self._take_over))
            if self._settings.is_personal and self._settings.security:
                self.authorizer.load(self._settings.security.first_tokens)
            elif not self.authorizer.is_open:  # A standby needs the tokens too, to guard /metrics.
                reading = self._writer_thread.submit(self._reader.tokens)
                self.authorizer.load(await asyncio.wrap_future(reading))
        except SQLAlchemyError as error:
            if is_sqlite(url) and not self._has_led:
                raise InputError(
                    f"Cannot use {url.database}: {describe_error(error)}. Give another --home."
                ) from None
            await self._stand_by(f"The database failed: {describe_error(error)}")
            return
        if not taken:
            await self._stand_by("This coordinator is a standby: another one leads.")
            return
        writer, snapshot = taken
        policy = self._settings.policy
        accounts = Accounts(policy.half_life_seconds)
        accounts.admins = self.authorizer.admins()
        cluster = Cluster(self._settings.worker_timeout_seconds, policy.quotas, accounts)
        cluster.restore(*snapshot, now=time.time())
        clocks.bound_pauses(cluster, time.time())
        self.leader = Leader(
            cluster, writer, self._writer_thread, self._reader, self._reader_threads, self._timings
        )
        self._has_led = True
        await self._announce(True)
        log.info(
            "Leading, with %d running and %d queued jobs", len(cluster.running), len(cluster.queue)
        )

    async def run(self, call_self: Callable[[], Awaitable[None]]) -> None:
        while True:
            if self.leader:
                chores = (
                    retention.run(self.leader, self._settings.policy.retention_seconds),
                    media_thinning.run(self.leader),
                    step_merging.run(self.leader),
                    request_ids.load(self.leader),
                    sweeping.make_trials(self.leader, self._settings),
                    sweeping.judge_trials(self.leader),
                )
                try:
                    await self.leader.run(call_self, *chores)
                except* UnavailableError as group:
                    await self._stand_by(str(group.exceptions[0]))
                finally:
                    self.leader = None
                    self._writer_thread.submit(self._release_lock)
            await asyncio.sleep(RETRY_SECONDS)
            await self.try_to_lead()

    async def _stand_by(self, standby_reason: str) -> None:
        if standby_reason != self.standby_reason or self.leader:
            log.warning("Standing by. %s", standby_reason)
        self.standby_reason = standby_reason
        await self._announce(False)

    def _take_over(self) -> tuple[StoreWriter, Snapshot] | None:
        self._release_lock()
        self._writer = StoreWriter.acquire(self._engine, must_exist=self._has_led)
        if not self._writer:
            return None
        self._writer.migrate(must_exist=self._has_led)
        relocation.adopt_home(self._settings, self._reader, self._writer)
        if (security := self._settings.security) and not self._settings.is_personal:
            known = {token.sha256 for token in self._reader.tokens()}
            self._writer.commit(
                token_batch(t for t in security.first_tokens if t.sha256 not in known)
            )
        # Loading a large cluster may take longer than the lock's session may be idle.
        loading = self._reader_threads.submit(self._reader.snapshot, time.time() - LINGER_SECONDS)
        while wait([loading], PING_SECONDS).not_done:
            self._writer.commit(WriteBatch())
        return self._writer, loading.result()

    def _release_lock(self) -> None:
        if self._writer:
            writer, self._writer = self._writer, None
            writer.close()
            # Pooled connections may have died with the server.
            self._engine.dispose()
