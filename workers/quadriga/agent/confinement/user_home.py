"""Gives a user's jobs a HOME of their own, through which the worker's is still seen.

This runs in the confined trainer: an earlier job may have left links in that folder, which would
lead the agent astray.
"""

import site
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from quadriga.agent.confinement import hub_cache
from quadriga.agent.confinement.request import Request

# Libraries write to these, so each user has their own. All else is a link to the worker's.
_OWN_IN_HOME = (".cache", ".config", ".local", ".nv", ".triton", ".keras")
_OWN_IN_CONFIG = ("matplotlib", "wandb")
# These files in them still count: they name Keras's backend and a team's own W&B server.
_SETTINGS = (".keras/keras.json", ".config/wandb/settings", ".config/matplotlib/matplotlibrc")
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
    for name in _SETTINGS:
        with suppress(OSError):
            _link(own / name, (home / name).resolve(strict=True))
    hub_cache.mirror(_hub_cache(environ, home), own / ".cache/huggingface/hub")


def _hugging_face_home(environ: Mapping[str, str], home: Path) -> Path:
    cache = Path(environ.get("XDG_CACHE_HOME") or home / ".cache")
    return Path(environ.get("HF_HOME") or cache / "huggingface").expanduser()


def _hub_cache(environ: Mapping[str, str], home: Path) -> Path:
    named = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(named).expanduser() if named else _hugging_face_home(environ, home) / "hub"


def _link_entries(source: Path, target: Path, left_out: Collection[str]) -> None:
    with suppress(OSError):
        for entry in source.iterdir():
            if entry.name not in left_out:
                _link(target / entry.name, entry)


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(target)
