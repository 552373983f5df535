"""The frame of a program that the CLI starts: `python -m MODULE EXCHANGE_FILE`."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from quadriga.train.core.errors import user_traceback


def run_command(work: Callable[..., dict[str, Any]]) -> NoReturn:
    """Calls `work` with the JSON object in the file, and puts the result or the error there.

    A file, so that the terminal stays free for the task's own prints and breakpoints.
    """
    exchange = Path(sys.argv[1])
    try:
        answer: dict[str, Any] = {"result": work(**json.loads(exchange.read_text()))}
    except Exception as error:
        answer = {"error": user_traceback(error)}
    exchange.write_text(json.dumps(answer))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Without waiting for threads that still read ahead.
