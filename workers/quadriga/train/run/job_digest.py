"""Digests what is known of a job's programs before its task runs: code, settings and machine."""

import contextlib
import hashlib
import json
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import optax
import psutil

from quadriga import train, wire
from quadriga.train.core.cpu_features import cpu_features
from quadriga.train.planning.hyperparameters import compiled_settings
from quadriga.wire.jobs.spec import JobSpec


def software_digest() -> str | None:
    """Returns None if the installed code may no longer be the code that this process runs."""
    # The step runs these libraries' code outside the loss, where no trace of the task shows it.
    folders = [Path(package.__path__[0]) for package in (wire, jax, optax)]
    folders.append(Path(train.__path__[0]).parent)  # With the built-in tasks.
    sources = source_digest(folders, psutil.Process().create_time())
    return sources and _digest(
        sources, sys.version, jaxlib.version.__version__, sorted(_distributions())
    )


def job_digest(software: str, bundle_digest: str, spec: JobSpec, devices: Sequence[Any]) -> str:
    """Jobs that differ only in their numbers, such as the learning rate, have the same."""
    client = devices[0].client
    return _digest(
        (software, bundle_digest, json.dumps(asdict(compiled_settings(spec)), sort_keys=True)),
        (client.platform, client.platform_version, platform.machine()),
        cpu_features() or platform.processor(),
        [(repr(device), device.device_kind) for device in devices],
    )


def source_digest(folders: Iterable[Path], imported_at: float) -> str | None:
    """Returns None if a file has changed since then, as in an upgrade during the imports."""
    digest = hashlib.sha256()
    try:
        for folder in folders:
            for file in sorted(folder.rglob("*.py"), key=str):
                source = file.read_bytes()
                if file.stat().st_ctime >= imported_at:
                    return None
                digest.update(f"{file.name} {len(source)} ".encode() + source)
    except OSError:
        return None
    return digest.hexdigest()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _distributions() -> Iterator[str]:
    """The installed packages' names and versions. Reading their metadata would be much slower."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            yield from (path.name for path in Path(folder).glob("*.dist-info"))
