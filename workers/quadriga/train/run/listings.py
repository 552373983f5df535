"""Reports the folders of the bundle that the task lists.

The agent sees every folder that is opened, but Python opens each one that it imports from, the
job's own among them. Only this process can tell the task's listings from those.
"""

import glob
import os
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from quadriga.wire.bundles.read_sets import entry_for

_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset({*_LISTINGS, "glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"})
# These list on behalf of an import, or of a glob, whose own event says which names matter.
_IMPORT_MODULES = ("importlib", "_frozen_importlib_external", "importlib_metadata", "pkgutil")
_LISTS_FOR_OTHERS = frozenset({*_IMPORT_MODULES, "pkg_resources", "glob"})
_PATHLIB_GLOBBING = ("_scandir", "_select_from")


def report_listings(root: Path, report: Callable[[str], None]) -> None:
    """Reports each listing once, as "data/." or "data/*.csv", until this process ends."""
    pid, reported, root = os.getpid(), set[str](), root.resolve()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # A forked reader must not write to the trainer's socket.
        if event not in _EVENTS or os.getpid() != pid:
            return
        if event in _LISTINGS:
            caller = sys._getframe(1)
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            is_globbing = package == "pathlib" and caller.f_code.co_name in _PATHLIB_GLOBBING
            if is_globbing or package in _LISTS_FOR_OTHERS:
                return
        entry = _entry(root, _as_pattern(event, arguments))
        if entry and entry not in reported:
            reported.add(entry)
            report(entry)

    sys.addaudithook(hook)


def _as_pattern(event: str, arguments: tuple[Any, ...]) -> PurePath:
    if event in _LISTINGS:
        return _path(arguments[0]) / "*"
    if event == "glob.glob/2":
        return _path(arguments[2]) / _path(arguments[0])
    return _path(arguments[0]) / ("**" if event.endswith("rglob") else "") / _path(arguments[1])


def _path(argument: Any) -> PurePath:
    """A file descriptor could be any folder, and is taken for one outside the bundle."""
    if argument is None or isinstance(argument, str | bytes | os.PathLike):
        return PurePath(os.fsdecode(argument or "."))
    return PurePath("/")


def _entry(root: Path, pattern: PurePath) -> str | None:
    """The entry for the first folder that the pattern has to list, if that is under `root`."""
    literal = next((n for n, part in enumerate(pattern.parts) if glob.has_magic(part)), None)
    if literal is None:
        return None
    folder, rest = Path(os.path.realpath(Path(*pattern.parts[:literal]))), pattern.parts[literal:]
    if not folder.is_relative_to(root):
        return None
    is_by_suffix = rest[:-1] in ((), ("**",)) and not glob.has_magic(pattern.suffix or "*")
    prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
    return entry_for(prefix + (f"*{pattern.suffix}" if is_by_suffix else "."))
