"""Stores the values of `Precomputed` data beside a job's checkpoints.

A file is named by all that its values depend on, so it is right for any attempt or fork that
looks for that name. One that is missing or damaged is computed again.
"""

import hashlib
import io
import json
import zipfile
from typing import Any

import numpy as np

from quadriga.train.data.sources.precomputed import Table
from quadriga.wire.inheritance import PRECOMPUTED
from quadriga.wire.storage import Folder


def table_name(*made_of: Any) -> str:
    return f"{hashlib.sha256(json.dumps(made_of).encode()).hexdigest()[:32]}.npz"


def read_table(root: Folder, name: str, empty: Table) -> Table:
    try:
        stored = (root / PRECOMPUTED).read(name)
    except FileNotFoundError:
        return empty
    try:
        with np.load(io.BytesIO(stored)) as arrays:  # It verifies the archive's checksums.
            values = arrays["values"].view(empty.values.dtype).reshape(empty.values.shape)
            return Table(values, arrays["is_known"].reshape(empty.is_known.shape))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
        return empty


def write_table(root: Folder, name: str, table: Table) -> None:
    archive = io.BytesIO()
    # As bytes, since NumPy's format has no bfloat16.
    np.savez(archive, values=table.values.ravel().view(np.uint8), is_known=table.is_known)
    (root / PRECOMPUTED).write(name, archive.getvalue())
