"""A mount that a test can take away, also between any two of Python's file operations."""

import contextlib
import sys

_FILE_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove"}
_watchers = []


class Mount:
    """`path` leads to the folder `storage`, or else to `beneath`, as an empty mount point does."""

    def __init__(self, folder):
        self.path, self.storage, self.beneath = (folder / n for n in ("mnt", "storage", "beneath"))
        self.storage.mkdir(parents=True)
        self.beneath.mkdir()
        self.mount()

    def mount(self):
        self._lead_to(self.storage)

    def unmount(self):
        self._lead_to(self.beneath)

    @contextlib.contextmanager
    def away_during(self, operations):
        """`operations` is a range. Yields a list, which gets an item for each that takes place."""
        seen = []

        def watch(path):
            if str(path).startswith(str(self.path)):
                if len(seen) == operations.start:
                    self.unmount()
                if len(seen) == operations.stop:
                    self.mount()
                seen.append(path)

        _watchers.append(watch)
        try:
            yield seen
        finally:
            _watchers.remove(watch)
            self.mount()

    def _lead_to(self, folder):
        link = self.path.with_name("link")
        link.symlink_to(folder)
        link.replace(self.path)


def _audit(event, arguments):
    if _watchers and event in _FILE_EVENTS:
        _watchers[-1](arguments[0])


sys.addaudithook(_audit)
