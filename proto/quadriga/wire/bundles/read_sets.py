"""Records which of a bundle's files a task has read, in a set of bounded size.

An entry is a file's name, a folder that was opened ("data/") or listed by the task ("data/."), or
a pattern that stands in for many: "data/*.png", "data/*/", "data/**" and "**".
"""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

EVERYTHING = "**"
"""The entry for a job whose reads could not be recorded."""

MAX_ENTRIES = 200
# A pattern replaces a group only if it is larger than this, since it also matches unread files.
_SMALL_GROUP = 10


def entry_for(name: str) -> str:
    """Makes a file's name valid UTF-8, which protobuf requires of text."""
    return os.fsencode(name).decode(errors="replace")


def covers(entries: Collection[str], name: str) -> bool:
    return any(pattern in entries for pattern in _patterns(entry_for(name)))


def with_names(entries: Iterable[str], names: Iterable[str]) -> list[str]:
    """Adds `names` to `entries`, widening to patterns as needed to stay within MAX_ENTRIES."""
    merged = set(entries)
    merged |= {entry_for(name) for name in names if not covers(merged, name)}
    for breadth in (1, 2):
        if len(merged) > MAX_ENTRIES:
            wider = {entry: _patterns(entry)[breadth] for entry in merged}
            sizes = Counter(wider.values())
            merged = {wide if sizes[wide] > _SMALL_GROUP else own for own, wide in wider.items()}
    return [EVERYTHING] if EVERYTHING in merged or len(merged) > MAX_ENTRIES else sorted(merged)


def noticed(
    read: Collection[str], old: Collection[str], new: Collection[str], changed: Iterable[str]
) -> set[str]:
    """Picks the changed files that would matter to a task that has `read` some of the `old`."""
    # Python lists every folder that it imports from. Such a folder counts as read only if the
    # task itself listed it, which the trainer reports as the folder's entry ".".
    imported_from = {"", *(_folder(n) for n in old if n.endswith(".py") and covers(read, n))}
    come_or_gone = _entries(old) ^ _entries(new)

    def is_noticed(entry: str) -> bool:
        folder = _folder(entry)
        return covers(read, entry) or covers(read, folder + "." * (folder in imported_from))

    return {
        name
        for name in changed
        if covers(read, name) or any(map(is_noticed, _entries([name]) & come_or_gone))
    }


def _entries(names: Iterable[str]) -> set[str]:
    """Returns the files and all the folders above them, each folder in the form "data/"."""
    entries = set()
    for name in names:
        while name:
            entries.add(name)
            name = _folder(name)
    return entries


def _folder(entry: str) -> str:
    """Returns the folder that holds the entry, such as "data/", or "" for the job's own."""
    return "".join(entry.rstrip("/").rpartition("/")[:2])


def _patterns(entry: str) -> tuple[str, str, str, str]:
    """Returns the entries that would cover this one, from the narrowest to the widest."""
    path = PurePosixPath(entry)
    siblings = str(path.parent / "*") + ("/" if entry.endswith("/") else path.suffix)
    top_folder, is_nested, _ = entry.partition("/")
    return entry, siblings, f"{top_folder}/**" if is_nested else siblings, EVERYTHING
