"""A real Slurm of two nodes, in network and process namespaces of its own.

Both nodes are this machine. Each has four make-believe GPUs, which Slurm hands out and nothing
opens. The second has more CPUs, and its own `node_local` folder.
"""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import wait_until

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
MessageTimeout=60
GresTypes=gpu
NodeName=n1 NodeAddr=192.0.2.1 Port=7001 CPUs=16 RealMemory=200000 Gres=gpu:4
NodeName=n2 NodeAddr=192.0.2.1 Port=7002 CPUs=24 RealMemory=200000 Gres=gpu:4
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""
# The nodes get an address that does not look like loopback, though nothing outside reaches it.
START = """\
set -e
ip link set lo up
ip address add 192.0.2.1/32 dev lo
munged --foreground --force --key-file munge.key --socket "$PWD/munge.socket" \
    --pid-file munge.pid --seed-file munge.seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N n1 &
unshare --mount sh -c 'mount -t tmpfs n2 node_local && exec slurmd -D -N n2' &
wait
"""
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class Slurm:
    def __init__(self, folder, first_process):
        self.node_local = folder / "node_local"
        self._folder = folder
        self._enter = ["nsenter", f"--target={first_process}", "--net", "--pid", "--mount"]

    def start(self, *command, cwd=None, env=None, **options):
        """Starts a command as on a login node."""
        words = [*self._enter, f"--wd={cwd or self._folder}", *map(str, command)]
        return subprocess.Popen(
            words, env=_environment(self._folder) | (env or {}), text=True, **options
        )

    def run(self, *command, check=True, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        with self.start(*command, **pipes, **options) as process:
            output, errors = process.communicate()
        assert not (check and process.returncode), errors
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def sbatch(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def job(self, id):
        shown = self.run("scontrol", "show", "job", id).stdout
        return dict(re.findall(r"(\S+?)=(\S*)", shown))

    def wait_for(self, id, *states):
        def reached():
            return (job := self.job(id))["JobState"] in states and job

        return wait_until(reached, f"Slurm's job to be {states}", timeout=180, poll_seconds=0.3)

    def release(self, id):
        """Spares a requeued job the two minutes for which Slurm holds it."""
        self.wait_for(id, "PENDING")
        # A node refuses a job that starts in the second in which it last ended.
        self.run("scontrol", "update", f"JobId={id}", "StartTime=now+2")


@contextlib.contextmanager
def running():
    """Skips the test without Slurm or root."""
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
    if missing := [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]:
        pytest.skip(f"{missing[0]} is not installed")
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], stderr=subprocess.DEVNULL, check=False).returncode:
        pytest.skip("Only root may make namespaces")
    # pytest's folders are too deep for the names of Slurm's sockets.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder = Path(name)
        _configure(folder)
        with (folder / "log").open("w") as log:
            outside = subprocess.Popen(
                [*unshare, "sh", "-c", START],
                cwd=folder,
                env=_environment(folder),
                stdout=log,
                stderr=log,
            )
        try:
            wait_until((folder / "munge.socket").exists, "munged")
            (first,) = psutil.Process(outside.pid).children()
            slurm = Slurm(folder, first.pid)
            states = ("sinfo", "--noheader", "--Node", "--partition=main", "--format=%t")
            wait_until(lambda: slurm.run(*states, check=False).stdout == "idle\nidle\n", "nodes")
            yield slurm
        finally:
            # The kernel ends every process of the namespace with its first.
            for first in psutil.Process(outside.pid).children():
                first.kill()
            outside.wait()


def _configure(folder):
    folder.chmod(0o755)
    for name in ("state", "spool-n1", "spool-n2", "node_local"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for index, device in enumerate(("null", "zero", "full", "urandom")):
        (folder / f"gpu{index}").symlink_to(f"/dev/{device}")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))


def _environment(folder):
    path = f"{Path(sys.executable).parent}:{SEARCH_PATH}"
    return os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
