"""The child process that does the work of `quadriga tokenize`."""

import sys
from pathlib import Path

from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.wire.errors import InputError
from quadriga.wire.parent import Parent


def main() -> None:
    # `transformers` would import PyTorch, which takes seconds and which no tokenizer needs.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    parent = Parent()
    request = parent.request()
    parent.watch()  # Exiting at any moment is safe, and frees the folder.
    folder = Path(request.pop("folder"))
    try:
        summary = tokenize(
            folder=folder,
            fields=FieldNames(*request.pop("fields")),
            on_progress=lambda *counts: parent.send(progress=counts),
            **request,
        )
        parent.send(result=summary)
    except InputError as error:
        parent.send(error=str(error))
    except OSError as error:
        parent.send(
            error=f"{error.filename or folder} cannot be written ({error.strerror}). Mend that, "
            "and the same command goes on from here."
        )


if __name__ == "__main__":
    main()
