"""Compares two bundles as data. Nothing in them is run, or written to a disk."""

import difflib
from collections.abc import Collection, Mapping

from quadriga.client.diff.report import FileChange
from quadriga.wire.bundles.archive import File
from quadriga.wire.bundles.read_sets import noticed

# The time that difflib takes grows with the square of the lines.
MAX_TEXT_BYTES = 256 * 2**10
MAX_TEXT_LINES = 5_000
MAX_LINES_IN_ALL = 50_000

_ABSENT = File(b"", is_executable=False)


def compare_files(
    a: Mapping[str, File], b: Mapping[str, File], read: Collection[str]
) -> list[FileChange]:
    """Lists first the files that a task has `read`, which are entries of a read set."""
    changed = sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))
    seen = noticed(read, a, b, changed) | noticed(read, b, a, changed)
    changes, lines_left = [], MAX_LINES_IN_ALL
    for name in sorted(changed, key=lambda name: name not in seen):
        old, new = a.get(name, _ABSENT), b.get(name, _ABSENT)
        lines = max(file.contents.count(b"\n") for file in (old, new))
        note = _why_no_diff(old, new, lines) or ("too many files" if lines > lines_left else None)
        diff = None
        if not note:
            lines_left -= lines
            diff = list(difflib.unified_diff(_lines(old), _lines(new), lineterm=""))[2:] or None
            note = None if diff else "only in its line endings or byte order mark"
        changes.append(
            FileChange(
                path=name,
                change="added" if name not in a else "changed" if name in b else "removed",
                was_read=name in seen,
                diff=diff,
                note=note,
            )
        )
    return changes


def _why_no_diff(old: File, new: File, lines: int) -> str | None:
    if old.contents == new.contents:
        return "only in its executable bit" if old.contents else "empty"
    if b"\0" in old.contents or b"\0" in new.contents:
        return "binary"
    is_large = max(len(old.contents), len(new.contents)) > MAX_TEXT_BYTES or lines > MAX_TEXT_LINES
    return "too large to show" if is_large else None


def _lines(file: File) -> list[str]:
    """Splits as editors do: `str.splitlines` would also split at a form feed."""
    contents = file.contents.removeprefix(b"\xef\xbb\xbf")
    return [line.decode(errors="backslashreplace") for line in contents.splitlines()]
