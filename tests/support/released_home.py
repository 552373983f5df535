"""The home that the first release wrote, as tests/released/make_home.py describes it."""

import tarfile
from pathlib import Path

FINISHED, INTERRUPTED = "7cea8ac6133a", "c2294efa3c74"


def unpack(folder):
    """Returns `folder`, which then holds `job` and `home`."""
    with tarfile.open(Path(__file__).parents[1] / "released/home.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
