"""Shows the worker's Hugging Face cache in a user's own, to which their jobs can add."""

import os
from contextlib import suppress
from pathlib import Path


def mirror(source: Path, target: Path) -> None:
    """Adds what `target` lacks. After a failure, the library downloads the rest."""
    with suppress(OSError):
        for repository in source.glob("*--*"):
            with suppress(OSError):
                _mirror_repository(repository, target / repository.name)


def _mirror_repository(source: Path, target: Path) -> None:
    if _outline(source) <= _outline(target):
        return
    # The blobs come last, so that another job does not take a mirror in progress for a whole one.
    for file in sorted(filter(_is_whole, source.rglob("*")), reverse=True):
        if file.is_file():
            name = file.relative_to(source)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if name.parts[0] in ("blobs", "snapshots"):
                with suppress(FileExistsError):
                    (target / name).symlink_to(file.readlink() if file.is_symlink() else file)
            else:
                _copy(file, target / name)


def _outline(repository: Path) -> set[Path]:
    """Its blobs, revisions and branches, one of which is new after any download."""
    return {path.relative_to(repository) for path in repository.glob("*/*") if _is_whole(path)}


def _is_whole(path: Path) -> bool:
    return path.suffix != ".incomplete"


def _copy(file: Path, copy: Path) -> None:
    """The library rewrites such a file, as when a branch moves, so a link would not do."""
    partial = copy.with_name(f"{copy.name}.{os.getpid()}.incomplete")
    partial.write_bytes(file.read_bytes())
    partial.replace(copy)
