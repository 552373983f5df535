"""A real disk of a few megabytes, which a test can fill."""

import contextlib
import errno
import subprocess

import pytest


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self):
        with (
            pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC),
            (self.path / "ballast").open("ab", buffering=0) as file,
        ):
            while True:
                file.write(bytes(2**16))

    def free(self):
        (self.path / "ballast").unlink()


@contextlib.contextmanager
def mounted(folder, options="size=8m"):
    """Skips the test where a tmpfs cannot be mounted."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", options, "quadriga-test", folder]
    if subprocess.run(mount, stderr=subprocess.DEVNULL, check=False).returncode:
        pytest.skip("Only root may mount a tmpfs")
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
