"""Collects garbage by the clock, in short pauses.

Python collects when the number of objects has grown. Under a steady load that is rare, and by
then every held call is young and has to be looked at: 100 ms with 2,000 agents.
"""

import asyncio
import gc
import time

YOUNG_SECONDS = 0.25
# A full collection takes 0.2 s with 2,000 agents and 10,000 jobs, and finds little.
FULL_SECONDS = 600.0


def start_periodic_gc() -> None:
    """For as long as the running event loop lasts."""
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
