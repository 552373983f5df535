"""What Landlock cannot do: a trainer's own mounts, and the end of root's powers."""

import ctypes
import glob
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from quadriga.agent.confinement import libc
from quadriga.agent.confinement.request import SHARED_MEMORY

# From <sched.h>, <sys/mount.h> and <linux/capability.h>.
_CLONE_NEWNS, _CLONE_NEWIPC, _CLONE_NEWUSER = 0x2_0000, 0x800_0000, 0x1000_0000
_MS_NOSUID, _MS_NODEV, _MS_BIND, _MS_REC, _MS_SLAVE = 0x2, 0x4, 0x1000, 0x4000, 0x8_0000
_CAPABILITIES_V3 = 0x2008_0522
_CAP_DAC_OVERRIDE, _CAP_IPC_LOCK = 1 << 1, 1 << 14
# Each would run a program, or open a database, for whoever calls it from the worker's account.
_TRUSTING_SOCKETS = (
    *("run/user/*/bus", "run/user/*/systemd/private", "run/systemd/private", "run/dbus/*"),
    *("run/docker.sock", "run/containerd/*.sock", "run/podman/*.sock", "run/munge/*"),
    *("run/postgresql/.s.PGSQL.*", "tmp/.s.PGSQL.*", "tmp/tmux-*/*", "tmp/ssh-*/agent.*"),
)


def enter_own_mounts() -> None:
    """Mounts a new /dev/shm, and covers the sockets that Landlock cannot close before ABI 9.

    NCCL and `multiprocessing` write to /dev/shm, under names that no rule could foresee.
    This needs a process with one thread. Raises OSError where namespaces are forbidden.
    """
    user, group, size = os.geteuid(), os.getegid(), shutil.disk_usage(SHARED_MEMORY).total
    libc.call("unshare", _CLONE_NEWNS | _CLONE_NEWIPC | (_CLONE_NEWUSER if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # The host's later mounts appear here, and this one does not appear there.
    libc.call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
    flags, options = _MS_NOSUID | _MS_NODEV, b"size=%d" % size
    libc.call("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", flags, options)
    for pattern in _TRUSTING_SOCKETS:
        for path in glob.glob(f"/{pattern}"):  # noqa: PTH207 (It passes over closed folders.)
            with suppress(OSError):
                if stat.S_ISSOCK(os.lstat(path).st_mode):
                    libc.call("mount", b"/dev/null", os.fsencode(path), None, _MS_BIND, None)


def drop_capabilities() -> None:
    """Keeps only the right to pin memory, and root's to read data whatever its mode."""
    kept = _CAP_IPC_LOCK | (0 if os.geteuid() else _CAP_DAC_OVERRIDE)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    libc.call("capget", header, sets)
    # Three sets for the first 32 capabilities, and three for the rest.
    libc.call("capset", header, (ctypes.c_uint32 * 6)(*(bits & kept for bits in sets[:3])))


if __name__ == "__main__":  # The agent tries it once, in a process that it can spare.
    enter_own_mounts()
