"""Lets tasks sleep until something happens to a job or a worker."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakValueDictionary


class Wakeups:
    def __init__(self) -> None:
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def next(self, key: str) -> asyncio.Event:
        """Returns the event for the key's next change. Get it before reading the state."""
        return self._events.setdefault(key, asyncio.Event())

    def wake(self, keys: Iterable[str]) -> None:
        for key in keys:
            if event := self._events.pop(key, None):
                event.set()

    def wake_all(self) -> None:
        self.wake(list(self._events))


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
