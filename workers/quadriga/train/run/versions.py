"""Finds the versions of what this process has imported, for `quadriga diff`."""

import contextlib
import json
import platform
import sys
from collections.abc import Iterator
from pathlib import Path


def imported_versions() -> dict[str, str]:
    """Goes by the names of folders, since `importlib.metadata` would slow down every start."""
    modules = {
        name.lower().replace(".", "_"): module
        for name, module in sys.modules.copy().items()
        if module and name.count(".") < 2 and name.partition(".")[0] not in sys.stdlib_module_names
    }
    versions: dict[str, str] = {}
    for name, version, folder in _distributions():
        if name in modules and name not in versions:
            versions[name] = version + _commit(folder)
    # A module may be named otherwise than its distribution, as `yaml` is, or have none.
    for name, module in sys.modules.copy().items():
        if "." not in name and not name.startswith("_") and name.lower() in modules:
            # A lazy module's getattr would import the rest of it.
            with contextlib.suppress(AttributeError):
                own = object.__getattribute__(module, "__dict__").get("__version__")
                if isinstance(own, str):
                    versions.setdefault(name.lower(), own)
    return versions | {"python": platform.python_version()}


def _distributions() -> Iterator[tuple[str, str, Path]]:
    """Yields the name, version and metadata folder of each, in the order that imports search."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for path in Path(folder).glob("*.dist-info"):
                name, _, version = path.stem.rpartition("-")
                yield name.lower().replace(".", "_"), version, path


def _commit(folder: Path) -> str:
    """Installs from git share one version over many commits."""
    try:
        origin = json.loads((folder / "direct_url.json").read_bytes())
        return f" ({origin['vcs_info']['commit_id'][:7]})"
    except (OSError, ValueError, LookupError, TypeError):
        return ""
