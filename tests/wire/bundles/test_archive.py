import gzip
import io
import os
import tarfile

import pytest

from quadriga.wire.bundles import archive, files
from quadriga.wire.errors import InputError
from tests.support.files import write_files


def archive_of(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for fields in entries:
            entry = tarfile.TarInfo()
            for field, value in fields.items():
                setattr(entry, field, value)
            tar.addfile(entry, io.BytesIO())
    return packed.getvalue()


def test_files_arrive_with_their_contents_and_executable_bits(tmp_path):
    folder = write_files(tmp_path / "job", {"données/a b.txt": "é", "prepare.sh": "true"})
    (folder / "prepare.sh").chmod(0o700)
    archive.unpack(archive.archive(files.select(folder)), tmp_path / "copy")
    assert (tmp_path / "copy/données/a b.txt").read_text() == "é"
    assert os.access(tmp_path / "copy/prepare.sh", os.X_OK)
    assert not os.access(tmp_path / "copy/données/a b.txt", os.X_OK)


def test_equal_folders_give_equal_bytes_whenever_and_wherever_they_were_written(tmp_path):
    first = write_files(tmp_path / "first", {"a.py": "1", "b.py": "2"})
    second = write_files(tmp_path / "second", {"b.py": "2", "a.py": "1"})
    os.utime(second / "a.py", (0, 0))
    (second / "b.py").chmod(0o600)
    assert archive.archive(files.select(first)) == archive.archive(files.select(second))
    (second / "a.py").write_text("3")
    assert archive.digest(archive.archive(files.select(first))) != archive.digest(
        archive.archive(files.select(second))
    )


def test_too_much_is_refused_unread_naming_the_largest_files_and_the_fix(tmp_path):
    write_files(tmp_path, {"task.py": "", "weights.bin": ""})
    os.truncate(tmp_path / "weights.bin", 2**40)
    with pytest.raises(InputError, match=r"limit of 64 MiB.*largest: weights\.bin.*files:"):
        archive.archive(files.select(tmp_path))


@pytest.mark.parametrize(
    "entry",
    [
        {"name": "../escaped"},
        {"name": "a/../../escaped"},
        {"name": "{root}/escaped"},
        {"name": "link", "type": tarfile.SYMTYPE, "linkname": ".."},
        {"name": "link", "type": tarfile.LNKTYPE, "linkname": "../escaped"},
        {"name": "pipe", "type": tarfile.FIFOTYPE},
    ],
)
def test_an_archive_that_could_leave_its_folder_writes_nothing(tmp_path, entry):
    entry = entry | {"name": entry["name"].format(root=tmp_path)}
    with pytest.raises(InputError, match=r"outside its folder|link or special file"):
        archive.unpack(archive_of({"name": "harmless"}, entry), tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a", "a.txt", "./a/b"], "'a' as a file and as a folder"),
        (["."], "'.' as a file and as a folder"),
        (["x" * 256], "255 between slashes"),
        (["x/" * 600 + "y"], "1,024 bytes"),
    ],
)
def test_an_archive_that_no_file_system_could_hold_is_the_jobs_fault(names, words):
    with pytest.raises(InputError, match=words):
        archive.read(archive_of(*({"name": name} for name in names)))


def test_an_archive_as_tar_makes_it_is_accepted(tmp_path):
    folders = [{"name": name, "type": tarfile.DIRTYPE} for name in (".", "./a")]
    archive.unpack(archive_of(*folders, {"name": "./a/b"}, {"name": "./a/b"}), tmp_path)
    assert (tmp_path / "a" / "b").is_file()


def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path):
    zeros = gzip.compress(bytes(2**20))
    with pytest.raises(InputError, match="unpacks to more than 64 MiB"):
        archive.unpack(zeros * 4096, tmp_path)


def test_a_cut_archive_is_refused(tmp_path):
    whole = archive.archive(files.select(write_files(tmp_path / "job", {"a.py": "print(1)"})))
    with pytest.raises(InputError, match="not a whole"):
        archive.unpack(whole[:-8], tmp_path / "copy")
