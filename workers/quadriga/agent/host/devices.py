"""Finds this host's devices without opening them in this process."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quadriga.agent.processes.launcher import import_failure
from quadriga.v1.worker_pb2 import TpuSlice
from quadriga.wire.errors import InputError

PROBE_TIMEOUT_SECONDS = 180
# Some TPU generations have two devices on a chip, and those share its coordinates.
PROBE_PROGRAM = """
import json
from quadriga.agent.processes.launcher import import_or_exit
import_or_exit("jax")
import jax
devices = jax.local_devices()
chips = {tuple(d.coords) if d.platform == "tpu" else d.id for d in devices}
print(json.dumps({
    "platform": devices[0].platform,
    "kind": devices[0].device_kind,
    "count": len(devices),
    "per_chip": len(devices) // len(chips),
}))
"""
# libtpu reads these bounds under both names, and GKE sets the second.
ONE_TPU_HOST = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}


@dataclass(frozen=True)
class Devices:
    platform: str
    kind: str
    count: int
    per_chip: int = 1


def find_devices(cpu_devices: int | None, environ: Mapping[str, str]) -> Devices:
    """Returns the accelerators, or else one CPU device per core. Raises InputError."""
    if cpu_devices is None and _has_accelerator_plugin():
        devices = probe(environ)
        if devices.platform != "cpu":
            return devices
    platforms = environ.get("JAX_PLATFORMS") or "cpu"
    if cpu_devices is None and not platforms.startswith("cpu"):
        raise InputError(
            f"JAX_PLATFORMS is {platforms!r}, but JAX finds no such device here. Check the driver, "
            "and that this install or image has the cuda12, cuda13 or tpu extra."
        )
    return Devices("cpu", "cpu", cpu_devices or _usable_cores(environ))


def jax_version() -> str:
    try:
        return importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        raise InputError("A worker needs JAX. Install quadriga with its dependencies.") from None


def probe(environ: Mapping[str, str]) -> Devices:
    """Asks JAX in a child process, since whoever opens an accelerator holds it until exit."""
    advice = "Repair the driver or the JAX install, or pass --cpu-devices."
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", PROBE_PROGRAM],
            env=probe_environment(environ, has_tpu=_has_tpu()),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"JAX found no devices in {PROBE_TIMEOUT_SECONDS} s. {advice}") from None
    if failure := import_failure(child.returncode, child.stderr.splitlines()):
        raise InputError(failure)
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise InputError(f"JAX could not open this host's devices ({last_line}). {advice}")
    return Devices(**json.loads(child.stdout.splitlines()[-1]))


def probe_environment(environ: Mapping[str, str], *, has_tpu: bool) -> dict[str, str]:
    env = {**environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not has_tpu:
        # Otherwise libtpu asks a cloud metadata server for the topology, for minutes.
        env["TPU_SKIP_MDS_QUERY"] = "1"
    elif tpu_slice(environ):
        # Opening a whole slice would wait for all its other hosts to do so too.
        env |= ONE_TPU_HOST | {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
        env.pop("TPU_PROCESS_ADDRESSES", None)
    return env


def tpu_slice(environ: Mapping[str, str]) -> TpuSlice | None:
    """Reads this host's place in a multi-host slice from the variables that GKE sets."""
    listed = environ.get("TPU_PROCESS_ADDRESSES") or environ.get("TPU_WORKER_HOSTNAMES", "")
    hosts = listed.split(",")
    if len(hosts) < 2:
        return None
    index = environ.get("TPU_WORKER_ID", "")
    if not (index.isdecimal() and int(index) < len(hosts)):
        raise InputError(
            f"TPU_WORKER_ID is {index!r} in a TPU slice of {len(hosts)} hosts. Set it to this "
            f"host's index, from 0 to {len(hosts) - 1}."
        )
    return TpuSlice(id=hosts[0], host_count=len(hosts), host_index=int(index))


def _has_accelerator_plugin() -> bool:
    """Tells whether JAX could find an accelerator. If not, a probe would waste a second."""
    return (
        any(importlib.util.find_spec(package) for package in ("jax_plugins", "libtpu"))
        or bool(importlib.metadata.entry_points(group="jax_plugins"))
        or "TPU_LIBRARY_PATH" in os.environ
    )


def _has_tpu() -> bool:
    return any(any(Path("/dev").glob(nodes)) for nodes in ("accel[0-9]*", "vfio/[0-9]*"))


def _usable_cores(environ: Mapping[str, str]) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    given = environ.get("SLURM_CPUS_ON_NODE", "")  # Not every site binds a job to its CPUs.
    return min(cores, int(given) or cores) if given.isdecimal() else cores
