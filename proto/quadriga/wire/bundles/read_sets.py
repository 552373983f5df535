"""Sets of a bundle's paths that stay small however many files a task reads.

An entry is a file's name, an opened folder as "data/", one that the task itself has listed as
"data/.", or a pattern that stands in for many: "data/*.png", "data/*/", "data/**" and "**".
"""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

EVERYTHING = "**"
"""What a job has read if nobody could watch it."""

MAX_ENTRIES = 200
# A pattern replaces a group only if it is larger than this, since it also matches unread files.
_SMALL_GROUP = 10


def entry_for(name: str) -> str:
    """A file's name need not be UTF-8, which protobuf's text must be."""
    return os.fsencode(name).decode(errors="replace")


def covers(entries: Collection[str], name: str) -> bool:
    return any(pattern in entries for pattern in _patterns(entry_for(name)))


def with_names(entries: Iterable[str], names: Iterable[str]) -> list[str]:
    """At most MAX_ENTRIES, which cover all of both."""
    merged = set(entries)
    merged |= {entry_for(name) for name in names if not covers(merged, name)}
    for breadth in (1, 2):
        if len(merged) > MAX_ENTRIES:
            wider = {entry: _patterns(entry)[breadth] for entry in merged}
            sizes = Counter(wider.values())
            merged = {wide if sizes[wide] > _SMALL_GROUP else own for own, wide in wider.items()}
    return [EVERYTHING] if EVERYTHING in merged or len(merged) > MAX_ENTRIES else sorted(merged)


def _patterns(entry: str) -> tuple[str, str, str, str]:
    """Those that match it, from the narrowest to the widest."""
    path = PurePosixPath(entry)
    siblings = str(path.parent / "*") + ("/" if entry.endswith("/") else path.suffix)
    top_folder, is_nested, _ = entry.partition("/")
    return entry, siblings, f"{top_folder}/**" if is_nested else siblings, EVERYTHING
