"""Runs Python's garbage collector on a timer, so that its pauses stay short.

By default it runs when the number of objects has grown. Under a steady load that is rare, and by
then every waiting call is in the young generation: a pause of 100 ms with 2,000 agents.
"""

import asyncio
import gc
import time

YOUNG_SECONDS = 0.25
# A full collection takes 0.2 s with 2,000 agents and 10,000 jobs, and finds little.
FULL_SECONDS = 600.0


def start_periodic_gc() -> None:
    """Replaces automatic collection for as long as the running event loop lasts."""
    gc.freeze()
    gc.disable()
    _collect(full_due=time.monotonic() + FULL_SECONDS)


def _collect(full_due: float) -> None:
    if time.monotonic() < full_due:
        gc.collect(generation=1)
    else:
        gc.collect()
        full_due = time.monotonic() + FULL_SECONDS
    asyncio.get_running_loop().call_later(YOUNG_SECONDS, _collect, full_due)
