"""Runs a tool, such as `check` or `sample`, as a child process of the command line."""

import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from quadriga.train.core.errors import user_traceback
from quadriga.wire.parent import Parent


def run_command(work: Callable[..., dict[str, Any]]) -> NoReturn:
    """Calls `work` with the parent's request, and sends back its result or its error."""
    parent = Parent()
    request = parent.request()
    parent.watch()
    try:
        answer: dict[str, Any] = {"result": work(**request)}
    except Exception as error:
        answer = {"error": user_traceback(error)}
    # The parent may kill this process once it has the answer.
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(**answer)
    os._exit(0)  # A normal exit would wait for the threads that prefetch data.
