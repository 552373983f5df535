"""The history that leads up to each checkpoint, kept beside it.

Reports can die with an agent while the checkpoint after them survives. The next attempt then
sends those steps again from here, so the history has no gap.
"""

import gzip
import json
import re
import zlib
from collections.abc import Sequence

from quadriga.train.core.storage import Folder
from quadriga.train.reporting.history import StepRecord

KEPT_SEGMENTS = 256
_FOLDER = "history"


def append(root: Folder, attempt: int, records: Sequence[StepRecord]) -> None:
    if not records:
        return
    name = f"attempt-{attempt:06d}-steps-{records[0].step:010d}-{records[-1].step:010d}.json.gz"
    (root / _FOLDER).write(name, gzip.compress(json.dumps(records).encode(), compresslevel=1))


def trim(root: Folder) -> None:
    """For a job whose history has another home, the coordinator's database."""
    folder = root / _FOLDER
    for old in sorted(folder.names())[:-KEPT_SEGMENTS]:
        folder.remove(old)


def read(root: Folder, steps: range, up_to_attempt: int) -> list[StepRecord]:
    """What is kept of `steps`. Where attempts overlap, the later one counts."""
    folder = root / _FOLDER
    records: dict[int, StepRecord] = {}
    for name in sorted(folder.names(missing_ok=_FOLDER not in root.names(missing_ok=False))):
        match = re.fullmatch(r"attempt-(\d+)-steps-(\d+)-(\d+)\.json\.gz", name)
        if not match:
            continue
        attempt, first, last = map(int, match.groups())
        if attempt <= up_to_attempt and first < steps.stop and last >= steps.start:
            try:
                rows = json.loads(gzip.decompress(folder.read(name)))
            except (gzip.BadGzipFile, EOFError, zlib.error, json.JSONDecodeError):
                continue  # A gap in the history is no reason not to train.
            records |= {row[0]: StepRecord(*row) for row in rows if row[0] in steps}
    return [records[step] for step in sorted(records)]
