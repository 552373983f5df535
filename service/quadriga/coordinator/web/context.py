"""What a page may look at. Pages run on threads, never on the event loop that serves gRPC."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from quadriga.coordinator.election import Election
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.web.downsampling import CurveCaches
from quadriga.wire.transport.http_app import run_on_loop

LOOP_TIMEOUT_SECONDS = 10.0

T = TypeVar("T")


@dataclass(frozen=True)
class PageContext:
    election: Election
    timings: Timings
    settings: Settings
    grpc_loop: asyncio.AbstractEventLoop
    curve_caches: CurveCaches = field(default_factory=CurveCaches)

    def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` on the gRPC loop, which is the only safe place to read the cluster."""
        return run_on_loop(self.grpc_loop, work, LOOP_TIMEOUT_SECONDS, "coordinator")
