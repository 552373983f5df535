"""Decides which paths a trainer may read and write.

Landlock can only allow. So to hide /a/b, it is told of each entry of / but a, and of /a but b.
"""

import os
import site
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from quadriga.agent.confinement.landlock import Access, Rule
from quadriga.agent.confinement.request import SHARED_MEMORY, Request

DEVICES = (
    *("null", "zero", "full", "random", "urandom", "tty", "log"),
    *("nvidia*", "nvmap", "nvgpu", "nvhost*", "dxg", "dri", "kfd"),
    *("accel*", "vfio", "iommu"),
    *("infiniband", "gdrdrv", "cxi*", "hfi1*", "dmabuf_import_helper", "aperture_devices"),
)
# Of the services that look up names, and of NVIDIA's. Others, such as systemd's, Docker's and
# Slurm's, would start a program outside the confinement.
SERVICE_SOCKETS = (
    *("/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/var/lib/sss/pipes"),
    *("/run/nvidia-persistenced", "/run/nvidia-fabricmanager", "/run/tcpx", "/tmp/nvidia-mps"),
)
PRIVATE_IN_HOME = (".quadriga", ".ssh", ".gnupg", ".kube", ".docker", ".pgpass", ".bash_history")
# The files by which credentials, a coordinator's home and a worker's home are known.
_SIGNS = (
    *(("ca.crt", secret) for secret in ("token", "tls.key", "ca.key")),
    ("authority/ca.key",),
    ("quadriga.db",),
    ("lock", "bundles", "attempts"),
)
_ROOT, _DEV, _CONFIGURATION = Path("/"), Path("/dev"), Path("/etc/quadriga")


def rules_for(request: Request, home: Path) -> Iterator[Rule]:
    """`home` is that of the worker's account."""
    hidden = _hidden(request, home)
    own_source = Path(__file__).parents[2]  # An editable install leaves it out of sys.path.
    libraries = _resolved([sys.prefix, sys.base_prefix, site.getuserbase(), own_source, *sys.path])
    # Anyone may fork any job or start from its weights, so all checkpoints can be read.
    checkpoints = _resolved([Path(request.checkpoints).parent] if request.checkpoints else [])
    for root in {_ROOT, *libraries, *checkpoints, *_resolved(request.readable)}:
        yield from ((path, Access.READ_FILE) for path in beneath(root, hidden))
    for root in _resolved([*request.writable, SHARED_MEMORY]):
        yield from ((path, Access.FULL) for path in beneath(root, hidden | libraries | checkpoints))
    for path in _resolved([request.home, request.temporary, request.checkpoints, *request.own]):
        yield path, Access.FULL
    for path in _resolved(device for pattern in DEVICES for device in _DEV.glob(pattern)):
        yield path, Access.FILE
    yield from ((path, Access.CONNECT) for path in _resolved(SERVICE_SOCKETS))
    yield from ((path, Access.WRITE_FILE | Access.TRUNCATE) for path in _kernel_settings(request))


def beneath(root: Path, excluded: Collection[Path]) -> Iterator[Path]:
    """Yields the fewest paths that cover all of `root` but for `excluded`."""
    inside = {path for path in excluded if path.is_relative_to(root)}
    if not inside:
        yield root
    elif root not in inside:
        on_the_way = {root / path.relative_to(root).parts[0] for path in inside}
        for entry in on_the_way:
            yield from beneath(entry, inside)
        yield from (entry for entry in _entries(root) if entry not in on_the_way)


def _hidden(request: Request, home: Path) -> set[Path]:
    coordinators = map(Path, request.coordinators_paths)
    known = _resolved(
        [
            *request.hidden,
            *(home / name for name in PRIVATE_IN_HOME),
            *(path for path in coordinators if os.path.isfile(path) or _has_signs(path)),  # noqa: PTH113
            *filter(os.path.exists, [_CONFIGURATION]),
        ]
    )
    # Beside a worker's folders there are often those of the admin, of users and of other workers.
    ancestors = {above for path in known for above in path.parents} - {_ROOT}
    neighbours = {entry for folder in ancestors for entry in _entries(folder)} - known
    # A job could leave a link named .quadriga in a writable path, and so hide its target from all.
    writable = _resolved(request.writable)
    links = {
        entry
        for entry in neighbours
        if os.path.islink(entry / ".quadriga") and any(map(entry.is_relative_to, writable))  # noqa: PTH114
    }
    return {_DEV, *known, *filter(None, map(_private_part, neighbours - links))}


def _private_part(entry: Path) -> Path | None:
    with suppress(OSError):
        status = entry.lstat()
        if not status.st_mode & 0o077 and _has_signs(entry):
            return entry
        if status.st_uid == os.geteuid() and (entry / ".quadriga").exists():
            return (entry / ".quadriga").resolve()
    return None


def _has_signs(folder: Path) -> bool:
    return any(all(os.path.lexists(folder / name) for name in names) for names in _SIGNS)


def _kernel_settings(request: Request) -> list[Path]:
    """CUDA fails to start unless it can name its threads, which it does through /proc."""
    own_threads = Path("/proc/self/task").resolve()
    # A rule holds for an inode, and /proc makes a new one unless the old one is still open.
    os.set_inheritable(os.open(own_threads, os.O_PATH), True)
    # The job's children need all of /proc. There, root could also choose what the kernel runs.
    is_safe = request.has_accelerators and os.geteuid() != 0
    return [Path("/proc"), Path("/sys/devices")] if is_safe else [own_threads]


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _resolved(paths: Iterable[str | Path]) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in paths if path}
