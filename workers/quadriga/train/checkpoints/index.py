"""The list of a job's checkpoints that became whole.

A folder without a manifest is either a save that was killed, or a checkpoint whose manifest is
away. Only this list tells them apart.
"""

from collections.abc import Collection, Iterable

from quadriga.train.checkpoints.policy import CheckpointId
from quadriga.train.core.storage import Folder

INDEX = "index.txt"
DAMAGE_NOTE = "DAMAGED.txt"
"""A checkpoint that holds a file of this name is neither used nor removed."""


def write_index(root: Folder, ids: Iterable[CheckpointId]) -> None:
    root.write(INDEX, "".join(f"{id_.name}\n" for id_ in sorted(ids)).encode())


def read_index(root: Folder, names: Collection[str]) -> set[CheckpointId] | None:
    """`names` is what the folder holds. None if no index is among them."""
    if INDEX not in names:
        return None
    return ids_among(root.read(INDEX).decode(errors="replace").split())


def committed_ids(root: Folder, names: Collection[str]) -> set[CheckpointId]:
    """The checkpoints that must be whole. Without an index, none can be ruled out."""
    indexed = read_index(root, names)
    return ids_among(names) if indexed is None else indexed


def ids_among(names: Iterable[str]) -> set[CheckpointId]:
    """Not Orbax's temporary folders."""
    return {id_ for name in names if (id_ := CheckpointId.parse(name)) and id_.name == name}
