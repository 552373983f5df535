"""The process behind `quadriga tokenize`: one JSON line in, and one out for each event."""

import dataclasses
import json
import os
import sys
import threading
from pathlib import Path

from quadriga.corpus.readers.records import FieldNames
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.wire.errors import InputError


def main() -> None:
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_stdin, daemon=True).start()
    folder = Path(request.pop("folder"))
    try:
        summary = tokenize(
            folder=folder,
            fields=FieldNames(*request.pop("fields")),
            on_progress=lambda *counts: _tell(progress=counts),
            **request,
        )
        _tell(result=dataclasses.asdict(summary))
    except InputError as error:
        _tell(error=str(error))
    except OSError as error:
        _tell(
            error=f"{error.filename or folder} cannot be written ({error.strerror}). Mend that, "
            "and the same command goes on from here."
        )


def _tell(**event: object) -> None:
    print(json.dumps(event), flush=True)


def _exit_with_stdin() -> None:
    """The command may be killed. Ending at any moment is safe, and frees the folder."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
