"""Gives a user's jobs a HOME of their own, through which the worker's is still seen.

This runs in the confined trainer: an earlier job may have left links in that folder, which would
lead the agent astray.
"""

import os
import shutil
import site
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from quadriga.agent.confinement.request import Request

# Libraries write to these, so each user has their own. All else is a link to the worker's.
_OWN_IN_HOME = (".cache", ".config", ".local", ".nv", ".triton", ".keras")
_OWN_IN_CONFIG = ("matplotlib", "wandb")
# Without these variables, libraries use a place in HOME or TMPDIR.
_PLACES = (
    *("XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMP", "TEMP"),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("TRANSFORMERS_CACHE", "TORCH_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "MPLCONFIGDIR"),
    *("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"),
)


def environment(request: Request, environ: Mapping[str, str], home: Path) -> dict[str, str]:
    """Returns the worker's `environ` without the places that the job cannot write to."""
    env = {
        "PYTHONUSERBASE": site.getuserbase(),
        "HF_TOKEN_PATH": str(_hugging_face_home(environ, home) / "token"),
        # libtpu would write its logs and its lock to /tmp. The agent gives out each chip once.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_LOG_DIR": request.temporary,
    }
    for name, value in environ.items():
        if name not in _PLACES or any(map(Path(value).resolve().is_relative_to, request.writable)):
            env[name] = value
    return env | {"HOME": request.home, "TMPDIR": request.temporary}


def furnish(own: Path, environ: Mapping[str, str], home: Path) -> None:
    """Lets `own` show the data, the logins and the downloaded models of the worker's account."""
    _link_entries(home, own, _OWN_IN_HOME)
    _link_entries(home / ".config", own / ".config", _OWN_IN_CONFIG)
    hub = Path(environ.get("HF_HUB_CACHE") or _hugging_face_home(environ, home) / "hub")
    with suppress(OSError):
        for repository in hub.glob("*--*"):
            _mirror(repository, own / ".cache/huggingface/hub" / repository.name)


def _hugging_face_home(environ: Mapping[str, str], home: Path) -> Path:
    cache = Path(environ.get("XDG_CACHE_HOME") or home / ".cache")
    return Path(environ.get("HF_HOME") or cache / "huggingface")


def _link_entries(source: Path, target: Path, left_out: Collection[str]) -> None:
    with suppress(OSError):
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            if entry.name not in left_out:
                with suppress(FileExistsError):
                    (target / entry.name).symlink_to(entry)


def _mirror(repository: Path, target: Path) -> None:
    """Links to the files' contents and copies the rest, so that the user can add revisions."""

    def take(source: str, copy: str) -> None:
        is_content = Path(source).parent.name == "blobs"
        (os.symlink if is_content else shutil.copyfile)(source, copy)

    if target.exists():
        return
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        shutil.copytree(repository, partial, symlinks=True, copy_function=take)
        partial.rename(target)
    except OSError:  # Another job was first, or the library downloads it.
        shutil.rmtree(partial, ignore_errors=True)
