"""A folder on disk or in a bucket, with the few operations that checkpoints need."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from quadriga.wire.buckets import file_system


@dataclass(frozen=True)
class Folder:
    """A local path or a bucket URL. Its methods raise every failure as an OSError."""

    url: str
    base: str
    """The folder that this one was reached from. Writes make folders only below it, so that
    they fail when its mount is missing, and do not land on the local disk."""

    @staticmethod
    def at(location: str | os.PathLike[str]) -> "Folder":
        url = os.fspath(location).removeprefix("file://")
        if "://" not in url:
            path = Path(url).expanduser().absolute()
            url = str(path.resolve() if ".." in path.parts else path)  # TensorStore refuses "..".
        else:
            url = url.rstrip("/")
        return Folder(url, url)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}", self.base) if name else self

    def create(self, parent_mode: int = 0o777) -> None:
        """Makes the folder and any missing parents. A bucket has no folders to make."""
        if self.is_local:
            Path(self.url).parent.mkdir(parent_mode, parents=True, exist_ok=True)
            Path(self.url).mkdir(exist_ok=True)

    def names(self, *, missing_ok: bool = True) -> list[str]:
        """Lists the folder. With `missing_ok`, one that does not exist counts as empty."""
        missing = (FileNotFoundError, NotADirectoryError) if missing_ok else ()
        with contextlib.suppress(*missing), self._opened() as fs:
            if self.is_local:  # fsspec leaves out the entries that it fails to examine.
                return [path.name for path in Path(self.url).iterdir()]
            return [p.rstrip("/").rpartition("/")[2] for p in fs.ls(self.url, detail=False)]
        return []

    def files(self) -> list[str]:
        """Lists the files at any depth. A folder that does not exist has none."""
        if self.is_local:  # fsspec leaves out the subfolders that it cannot read.
            return list(files_in(Path(self.url))) if self.names() else []
        with self._opened() as fs:
            prefix = f"{self.url.partition('://')[2]}/"
            return [path.removeprefix(prefix) for path in fs.find(self.url)]

    def read(self, name: str) -> bytes:
        with self._opened() as fs:
            return bytes(fs.cat_file(f"{self.url}/{name}"))

    def write(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and outlasts a power cut."""
        if not self.is_local:
            with self._opened() as fs:
                fs.pipe_file(f"{self.url}/{name}", data)
            return
        folder = self._make_below_base(Path(self.url))
        partial = folder / f".{name}.{os.getpid()}"
        try:
            partial.write_bytes(data)
            _sync(partial)
            partial.replace(folder / name)
        finally:
            partial.unlink(missing_ok=True)
        _sync(folder)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._opened() as fs:
            fs.rm(f"{self.url}/{name}", recursive=True)

    def upload(self, source: Path) -> None:
        """Copies the contents of a local folder into this one."""
        files = files_in(source)
        with self._opened() as fs:
            fs.put(list(map(str, files.values())), [f"{self.url}/{name}" for name in files])

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a new local path. What is put there ends up in this folder."""
        if self.is_local:
            path = Path(self.url)
            self._make_below_base(path.parent)
            yield path
            files = files_in(path).values()
            folders = {above for file in files for above in file.parents}
            for entry in (*files, *(folders - set(path.parent.parents))):
                _sync(entry)
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "staged")
            self.upload(Path(scratch, "staged"))

    @contextlib.contextmanager
    def fetched(self) -> Iterator[Path]:
        """Yields a local path with this folder's contents."""
        if self.is_local:
            yield Path(self.url)
            return
        with tempfile.TemporaryDirectory() as scratch:
            with self._opened() as fs:
                fs.get(f"{self.url}/", f"{scratch}/", recursive=True)
            yield Path(scratch)

    def _make_below_base(self, folder: Path) -> Path:
        if folder != Path(self.base):
            self._make_below_base(folder.parent)
            folder.mkdir(exist_ok=True)
        return folder

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        client = file_system(self.url)
        try:
            yield client
        except OSError:
            raise
        except Exception as error:  # Each bucket client has exceptions of its own.
            raise OSError(f"{self.url}: {error}") from error


def files_in(folder: Path) -> dict[str, Path]:
    """Every file under a local folder, by its relative name."""

    def fail(error: OSError) -> None:
        raise error

    walked = os.walk(folder, onerror=fail)
    files = sorted(Path(parent, name) for parent, _, names in walked for name in names)
    return {path.relative_to(folder).as_posix(): path for path in files}


def copy_file(folder: str, name: str, target: str) -> None:
    """Makes missing folders. The copy outlasts a power cut, and a bucket makes its own itself."""
    source = f"{folder}/{name}"
    reading, writing, is_local = file_system(source), file_system(target), "://" not in target
    if reading is writing and not is_local:
        writing.cp_file(source, target)
        return
    with reading.open(source) if "://" in source else _open_within(folder, name) as old:
        if is_local:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
        with writing.open(target, "wb") as new:
            shutil.copyfileobj(old, new)
    if is_local:
        _sync(Path(target))


def _open_within(folder: str, name: str) -> BinaryIO:
    """A job's code writes its folder, also during the copy, and a link could name any file."""
    refusal = PermissionError(f"{folder}/{name} is behind a link, and only files are copied.")
    with contextlib.ExitStack() as stack:
        above = None
        for part in (folder, *name.split("/")):
            try:  # Without O_NONBLOCK, opening a named pipe would wait for ever.
                above = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=above)
            except OSError as error:
                if error.errno == errno.ELOOP:
                    raise refusal from None
                raise OSError(error.errno, error.strerror, f"{folder}/{name}") from None
            stack.callback(os.close, above)
        assert above is not None
        if not stat.S_ISREG(os.fstat(above).st_mode):
            raise refusal
        return os.fdopen(os.dup(above), "rb")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
