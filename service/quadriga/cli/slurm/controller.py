"""Asks Slurm's controller about the job and its nodes, through scontrol and sinfo."""

import contextlib
import dataclasses
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass

from quadriga.cli.slurm.allocation import Allocation, SlurmJob, is_only_node, nodes_by_gpus
from quadriga.cli.slurm.signals import shielding_children
from quadriga.cli.terminal.output import note
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import is_loopback

_TIMEOUT_SECONDS = 120.0


class SlurmError(InputError):
    """One of Slurm's commands is missing or has failed."""


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    gpus: int | None
    """What the job was given. It is None where that is not Slurm's to say, or not ours to ask."""


def show_job(allocation: Allocation) -> SlurmJob:
    return SlurmJob.parse(_ask("scontrol", "show", "job", allocation.id))


def requeue(allocation: Allocation) -> None:
    _ask("scontrol", "requeue", allocation.id)


def confirm(allocation: Allocation) -> Allocation | None:
    """Returns as much of the allocation as can be used from here. Raises SlurmError.

    Slurm's variables outlive their job in tmux, and reach containers that lack its commands.
    """
    problem = None if shutil.which("srun") else "There is no `srun` here."
    try:
        has_ended = not show_job(allocation).is_running
    except SlurmError as error:
        has_ended = "Invalid job id" in str(error)
        # A job of several nodes must not shrink to one because the controller is busy.
        if not (has_ended or problem or allocation.keeps_to_node or is_only_node(os.environ)):
            raise
        problem = problem or str(error)
    if has_ended:
        note(f"Slurm job {allocation.id} has ended, so this is an ordinary run on this machine.")
        return None
    if problem:
        note(f"{problem} The run keeps to this machine.")
        return dataclasses.replace(allocation, keeps_to_node=True)
    return allocation


def find_nodes(allocation: Allocation) -> list[Node]:
    if allocation.keeps_to_node:
        return [_own_node()]
    groups = nodes_by_gpus(_ask("scontrol", "--details", "show", "job", allocation.id))
    nodes = [node for gpus, names in groups.items() for node in _describe(names, gpus)]
    if allocation.step_tasks:
        own = _ask("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()
        nodes = [node for node in nodes if node.name in own]
    if not nodes:
        raise SlurmError(
            f"Slurm job {allocation.id} has no nodes. To train on this machine instead, unset "
            "SLURM_JOB_ID."
        )
    return nodes


def own_address(nodes: list[Node]) -> str:
    """Returns this machine's address on the cluster's network.

    Its own name often resolves to loopback, so it takes the route to the nodes or the controller.
    """
    routes = (_address_towards(node.address) for node in nodes[:2])
    if found := next(filter(None, routes), None):
        return found
    with contextlib.suppress(SlurmError):
        configuration = _ask("scontrol", "show", "config")
        if match := re.search(r"^SlurmctldHost\S* *= (?:\S+\()?([^\s)]+)", configuration, re.M):
            found = _address_towards(match[1])
    return found or "127.0.0.1"


def _own_node() -> Node:
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    if "SLURM_GPUS_ON_NODE" not in os.environ:
        with contextlib.suppress(SlurmError, IndexError):
            return _describe(name, gpus=0)[0]
    return Node(name, socket.gethostname(), None)


def _describe(names: str, gpus: int) -> list[Node]:
    lines = _ask("sinfo", "--all", "--noheader", "--Node", f"--nodes={names}", "--format=%N %o %G")
    # A node has a line for each of its partitions.
    found = {name: rest for name, *rest in map(str.split, lines.splitlines())}
    return [
        Node(name, address, gpus if gpus or "gpu" in offered else None)
        for name, (address, offered) in found.items()
    ]


def _address_towards(host: str) -> str | None:
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # Only looks up the route; nothing is sent.
            return None if is_loopback(own := str(probe.getsockname()[0])) else own
    return None


@shielding_children()  # Or a requeue would kill the command that asks for it.
def _ask(*command: str) -> str:
    # Variables such as SINFO_PARTITION would filter the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SINFO_")}
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = getattr(error, "strerror", "Slurm does not answer")
    else:
        if not done.returncode:
            return done.stdout
        problem = (done.stderr or done.stdout).strip() or f"status {done.returncode}"
    raise SlurmError(f"`{' '.join(command)}` failed: {problem}.")
