"""Learns the stored jobs' request ids, so that a submit with a new one needs no query."""

import asyncio
import contextlib

from quadriga.coordinator.leader import Leader, UnavailableError
from quadriga.coordinator.store.reader import StoreReader

IDS_PER_READ = 1_000
REST_SECONDS = 0.05


async def load(leader: Leader) -> None:
    """The cluster itself adds the ids of the jobs that come meanwhile."""
    seen, after = leader.cluster.seen_requests, ""
    with contextlib.suppress(UnavailableError):  # Submits then go on asking the database.
        while ids := await leader.read(StoreReader.request_ids, after, IDS_PER_READ):
            for request_id in ids:
                seen.add(request_id)
            after = ids[-1]
            await asyncio.sleep(REST_SECONDS)
        seen.is_complete = True
