import pytest

from quadriga.client import InputError
from quadriga.client.submission import prepare
from quadriga.wire.bundles import archive
from tests.support.files import write_files

KEYS = {"task": "task.py:build", "steps": 1, "batch_size": 1}


def test_a_checkpoint_beside_the_job_is_named_by_its_whole_path_and_does_not_travel(tmp_path):
    write_files(tmp_path, {"task.py": "", "base/quadriga.json": "{}"})
    submission = prepare(KEYS | {"init_from": "base"}, tmp_path)
    assert submission.spec.init_from == str(tmp_path / "base")
    assert list(archive.file_digests(submission.bundle)) == ["task.py"]
    with pytest.raises(InputError, match="init_from is 'bsae', and there is no folder"):
        prepare(KEYS | {"init_from": "bsae"}, tmp_path)


@pytest.mark.parametrize("location", ["/mnt/only-on-workers", "s3://bucket/job", "0123456789ab"])
def test_other_sources_of_weights_are_left_as_they_are(tmp_path, location):
    write_files(tmp_path, {"task.py": ""})
    assert prepare(KEYS | {"init_from": location}, tmp_path).spec.init_from == location
