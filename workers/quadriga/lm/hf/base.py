"""Identifies the frozen model under LoRA's adapters, which checkpoints name and do not hold."""

import contextlib
import hashlib
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from quadriga.lm.hf import settings
from quadriga.lm.hf.files import find_file, read_json, weight_files
from quadriga.wire.errors import InputError

_SHA256 = re.compile(r"[0-9a-f]{64}")
_WORTH_REMEMBERING_BYTES = 2**26
_SETTLED_SECONDS = 60
"""A file that changed more lately could change again, and keep its coarse timestamps."""


@dataclass(frozen=True)
class Base:
    name: str
    """A folder, or a name on the Hub."""
    fingerprint: str
    """A digest of its config.json and its weights' files, wherever they lie."""
    revision: str | None
    """Its commit on the Hub."""

    def check_is(self, recorded: "Base", setting: str) -> None:
        """Refuses to stand in for another base. `setting` is where the user names it."""
        if self.fingerprint == recorded.fingerprint:
            return
        advice = f"Put back the files that {recorded.name} had, or name a copy with {setting}."
        if recorded.revision:
            advice = (
                f"Run `hf download {recorded.name} --revision {recorded.revision} --local-dir "
                f"FOLDER`, and name that folder with {setting}."
            )
        raise InputError(
            "The checkpoint's adapters were trained on another base model: the weights or the "
            f"{settings.FILE} of {self.name} differ from those that it recorded. {advice}"
        )


def identify(model: str) -> Base:
    described = read_json(model, settings.FILE)
    digests = [_digest(path) for path in weight_files(model)]
    text = json.dumps([described, digests], sort_keys=True)
    return Base(model, hashlib.sha256(text.encode()).hexdigest(), revision_of(model))


def revision_of(model: str) -> str | None:
    if Path(model).expanduser().is_dir() or not (path := find_file(model, settings.FILE)):
        return None
    return path.parent.name  # The Hub's cache has a folder for each commit.


def _digest(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and _SHA256.fullmatch(target.name):
        return target.name  # The Hub's cache names a large file by this very digest.
    try:
        return _remembered_digest(target)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error}). Fetch it again.") from None


def _remembered_digest(path: Path) -> str:
    """Reads a file only if it is new or has changed, which its ctime tells whatever wrote it."""
    stat = path.stat()
    version = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    note = Path(cache, "quadriga", "digests", hashlib.sha256(os.fsencode(version)).hexdigest())
    with contextlib.suppress(OSError, UnicodeError):
        if _SHA256.fullmatch(known := note.read_text()):
            return known
    is_settled = time.time() - stat.st_ctime >= _SETTLED_SECONDS
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if is_settled and stat.st_size >= _WORTH_REMEMBERING_BYTES:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
