import os

import pytest

from quadriga.wire.storage import copy_file


@pytest.mark.parametrize("name", ["linked-file", "linked-folder/token", "pipe"])
def test_only_a_jobs_own_files_are_copied(tmp_path, name):
    job, token = tmp_path / "job", tmp_path / "token"
    token.write_text("secret")
    job.mkdir()
    (job / "linked-file").symlink_to(token)
    (job / "linked-folder").symlink_to(tmp_path)
    os.mkfifo(job / "pipe")
    with pytest.raises(PermissionError, match="only files are copied"):
        copy_file(str(job), name, str(tmp_path / "copy"))
    assert not (tmp_path / "copy").exists()
