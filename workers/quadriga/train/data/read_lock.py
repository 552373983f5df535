"""Lets one read at a time run the user's data code in this process.

Training and evaluation may share a file handle or a scratch array, and always share the global
random generators.
"""

import contextlib
import os
import threading
from collections.abc import Iterator


class Turn:
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.undo = contextlib.ExitStack()
        """What puts the process back as the read found it."""
        self.is_over = False


class _Turns:
    _current: Turn | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    @contextlib.contextmanager
    def take(self) -> Iterator[Turn]:
        turn = Turn()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._current is None)
                self._current = turn
            yield turn
        finally:
            self._end(turn)

    def take_from(self, thread: threading.Thread) -> None:
        """Ends the turn of a read that is stuck, so that a later `fit` need not wait for it."""
        if (turn := self._current) and turn.thread is thread:
            self._end(turn)

    def _end(self, turn: Turn) -> None:
        with self._changed:
            if self._current is turn:
                turn.is_over, self._current = True, None
                self._changed.notify_all()
                turn.undo.close()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._current = None


TURNS = _Turns()
