"""What a page may look at. Pages run on their connection's thread, never on the event loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from quadriga.coordinator.election import Election
from quadriga.coordinator.leader import UnavailableError
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.web.history import Summaries
from quadriga.wire.transport.channels import is_loopback

LOOP_TIMEOUT_SECONDS = 10.0

T = TypeVar("T")


class Site:
    def __init__(self, election: Election, timings: Timings, settings: Settings) -> None:
        self.election, self.timings = election, timings
        self.is_private = settings.is_private
        # With no token to check, it would serve any web site that its owner's browser visits.
        self.trusts_loopback = is_loopback(settings.http[0]) and not settings.security
        self.summaries = Summaries()
        self._loop = asyncio.get_running_loop()

    def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """The only safe way to read the cluster. Raises UnavailableError."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(LOOP_TIMEOUT_SECONDS)
        except TimeoutError:
            future.cancel()
            raise UnavailableError("The coordinator does not respond.") from None
