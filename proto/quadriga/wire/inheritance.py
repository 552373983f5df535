"""Copies from a parent's checkpoint folder what its fork starts from.

The copies count as attempt 0, so they sort before all that the fork writes itself.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from quadriga.wire.storage import Folder, copy_file

INDEX = "index.txt"
PARENT = "parent"
"""In a fork that inherits no checkpoint, this folder has a later one's manifest, for its shapes."""
PRECOMPUTED = "precomputed"
"""This folder has values for each example, in files whose names say what they hold."""
_MANIFEST, _DAMAGE_NOTE = "quadriga.json", "DAMAGED.txt"
_CHECKPOINT = re.compile(r"step-(\d+)-attempt-(\d+)")
_SEGMENT = re.compile(r"attempt-(\d+)-steps-(\d+)-(\d+)\D.*")
_JOURNALS = ("history", "media")
_TRIES = 5


class Inheritance(NamedTuple):
    location: str
    """The parent's checkpoint folder."""
    step: int
    """The step at which the fork branches."""
    last_attempt: int
    """Later attempts, as in the original of a copied home, are not the parent's."""
    best_step: int = 0
    """The step of the parent's best checkpoint, if it has one."""


class Copied(NamedTuple):
    step: int
    path: str


class _Saved(NamedTuple):
    attempt: int
    step: int
    name: str


def inherit(source: Inheritance, target: str) -> list[Copied]:
    """Copies the best and the newest checkpoint up to the step, and the history before them.

    Returns them oldest first. The index is written last, so a folder that has one is complete.
    """
    for _ in range(_TRIES - 1):
        try:
            return _inherit(source, target)
        except FileNotFoundError:  # A parent that still runs has pruned it. Take what is left.
            continue
    return _inherit(source, target)


def standing_segments(names: Iterable[str], attempt: int, step: int) -> list[str]:
    """Picks the files of a journal that lead to a checkpoint, in the order of their steps.

    An attempt that goes back voids what earlier ones wrote from there on.
    """
    kept: list[tuple[int, int, str]] = []
    for name in sorted(names):
        if match := _SEGMENT.fullmatch(name):
            writer, first, _ = map(int, match.groups())
            if writer <= attempt and first <= step:
                while kept and kept[-1][0] < writer and kept[-1][1] >= first:
                    kept.pop()
                kept.append((writer, first, name))
    return [name for *_, name in kept]


def _inherit(source: Inheritance, target: str) -> list[Copied]:
    parent, fork = Folder.at(source.location), Folder.at(target)
    for name in fork.names():  # What a copy that was cut short has left.
        if name.endswith("-attempt-0000") or name in _JOURNALS:
            fork.remove(name)
    of_any_step = _sound_checkpoints(source)
    sound = [saved for saved in of_any_step if saved.step <= source.step]
    best = [saved for saved in sound if saved.step == source.best_step]
    chosen = sorted({*best[-1:], *sound[-1:]})
    copies = [Copied(c.step, f"{target}/step-{c.step:08d}-attempt-0000") for c in chosen]
    for saved, copy in zip(chosen, copies, strict=True):
        files = (parent / saved.name).files()
        # Pruning removes the manifest first, so if that is still there at the end, all was.
        for name in [*(name for name in files if name != _MANIFEST), _MANIFEST]:
            copy_file(source.location, f"{saved.name}/{name}", f"{copy.path}/{name}")
    for name in (parent / PRECOMPUTED).names():
        if not name.startswith("."):  # Else it is still being written.
            copy_file(source.location, f"{PRECOMPUTED}/{name}", f"{target}/{PRECOMPUTED}/{name}")
    if chosen:
        for journal in _JOURNALS:
            names = (parent / journal).names()
            for name in standing_segments(names, chosen[-1].attempt, chosen[-1].step):
                own = re.sub(r"^attempt-\d+", "attempt-000000", name)
                copy_file(source.location, f"{journal}/{name}", f"{target}/{journal}/{own}")
        index = "".join(f"{copy.path.rpartition('/')[2]}\n" for copy in copies)
        fork.write(INDEX, index.encode())
    elif of_any_step or PARENT in parent.names():
        folder = of_any_step[-1].name if of_any_step else PARENT
        copy_file(source.location, f"{folder}/{_MANIFEST}", f"{target}/{PARENT}/{_MANIFEST}")
    return copies


def _sound_checkpoints(source: Inheritance) -> list[_Saved]:
    parent, found = Folder.at(source.location), []
    for name in parent.names():
        if match := _CHECKPOINT.fullmatch(name):
            saved = _Saved(int(match[2]), int(match[1]), name)
            if saved.attempt <= source.last_attempt:
                files = (parent / name).names()
                found += [saved] if _MANIFEST in files and _DAMAGE_NOTE not in files else []
    return sorted(found)
