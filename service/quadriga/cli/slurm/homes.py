"""Gives each experiment of a folder a default home, since Slurm may run several at once."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

from quadriga.cli.local.home import Home
from quadriga.wire.errors import InputError
from quadriga.wire.security.homes import PRIVATE_FOLDER

_OWNER = Path("slurm", "experiment")


def experiment_home(job_file: Path, overrides: Sequence[str], *, continues: bool) -> Home:
    """The first experiment keeps the folder's usual home, with its jobs. Raises InputError."""
    usual = Home.default_for(job_file.parent)
    experiment = digest([job_file.name, *overrides])
    own = Home(usual.path.with_name(f"{usual.path.name}-slurm-{experiment}"))
    if own.path.exists():
        return own
    if not job_file.exists() and not (usual.path / _OWNER).is_symlink():
        return usual  # A mistyped name must not claim it.
    if _claim(usual, experiment) == experiment:
        return usual
    if not continues:
        return own
    if any(usual.path.parent.glob(f"{usual.path.name}-slurm-*")):
        raise InputError(
            "Under Slurm, this folder's experiments have several homes. Give the --home of the "
            "job to continue."
        )
    return usual


def digest(words: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="replace")).hexdigest()[:8]


def _claim(home: Home, experiment: str) -> str:
    """Returns the experiment that has the home. A link is made in one step, even on NFS."""
    home.create()
    link = home.path / _OWNER
    try:
        link.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(experiment)
        return link.readlink().name
    except OSError as error:
        raise InputError(f"Cannot write {link}: {error.strerror}. Give a --home.") from None
