"""Token shards in a real S3 server on loopback."""

import numpy as np
import pytest

from quadriga.corpus.shards import bucket, writer
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokens import chunks
from quadriga.lm import build
from quadriga.lm.data import open_data
from quadriga.train import fit
from quadriga.train.run.process import outcome_of
from quadriga.v1 import job_pb2
from quadriga.wire.buckets import BucketError, file_system
from quadriga.wire.errors import InputError
from tests.support.chats import chat
from tests.support.corpora import prose, write_json_lines
from tests.support.infrastructure.s3 import running_s3
from tests.support.training.small_tasks import column

pytestmark = pytest.mark.slow

RECORDS = {
    "documents": [{"text": prose(n % 40, n)} for n in range(1500)],
    "answers": [{"prompt": prose(3, n), "completion": prose(n % 9 + 1, -n)} for n in range(3000)],
    "chats": [{"messages": chat(*(prose(30, n + k) for k in range(4)))} for n in range(200)],
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def shards(s3, tmp_path, monkeypatch):
    """Tokenizes into a few shards of several blocks each. Returns their folder and their URL."""
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 4096)
    monkeypatch.setattr(writer, "SHARD_TOKENS", 70_000)

    def make(layout="documents"):
        folder, url = tmp_path / "shards", f"{s3.url}/{tmp_path.name}"
        data = write_json_lines(tmp_path / "in.jsonl", RECORDS[layout])
        tokenize([data], folder, "byte", chat_template=TEMPLATE)
        assert len(list(folder.glob("*.tokens"))) > 1
        s3.files.put(f"{folder}/", f"{url}/", recursive=True)
        return str(folder), url

    return make


@pytest.mark.parametrize("layout", RECORDS)
@pytest.mark.parametrize("gigabytes", ["", "0.00014"])
def test_rows_are_those_of_the_same_shards_on_a_disk(shards, monkeypatch, layout, gigabytes):
    monkeypatch.setenv(bucket.CACHE_VARIABLE, gigabytes)
    folder, url = shards(layout)
    local, remote = open_data(folder, 500), open_data(f"{url}/", 500)
    assert remote.corpus.fingerprint == local.corpus.fingerprint
    for found, wanted in ((remote.train, local.train), (remote.eval, local.eval)):
        order = np.random.default_rng(0).permutation(len(wanted))
        np.testing.assert_equal(found.__getitems__(order), wanted.__getitems__(order))


def test_a_folder_that_fits_the_cache_is_fetched_once(shards, monkeypatch):
    rows = open_data(shards()[1], 500).train
    first = rows.__getitems__(range(len(rows)))
    monkeypatch.setattr(file_system("s3://"), "cat_file", None)
    np.testing.assert_equal(rows.__getitems__(range(len(rows))), first)


def test_a_job_moves_from_a_disk_to_the_bucket_and_goes_on_as_it_would_have(shards, tmp_path):
    def train(data, steps, checkpoints=None):
        task = build(data, layers=1, heads=1, width=8, context=16, eval_tokens=64)
        keys = {"batch_size": 4, "resources": {"devices": 1}, "checkpoints": checkpoints}
        return column(fit(task, steps=steps, quiet=True, **keys), "loss")

    folder, url = shards()
    train(folder, 2, tmp_path / "saved")
    assert train(url, 4, tmp_path / "saved") == train(folder, 4)


def test_a_shard_that_cannot_be_read_is_a_storage_fault_and_no_error_of_the_job(s3, shards):
    _, url = shards()
    rows = open_data(url, 500).train
    s3.files.rm(f"{url}/00000.tokens")
    with pytest.raises(BucketError, match=r"00000\.tokens cannot be read") as raised:
        rows[0]
    assert outcome_of(raised.value, 1).outcome == job_pb2.OUTCOME_STORAGE_FAULT


def test_a_folder_that_is_not_whole_and_a_bad_cache_size_are_named(s3, shards, monkeypatch):
    _, url = shards()
    with pytest.raises(InputError, match=r"has no shards\.json, and only shards are read"):
        open_data(f"{url}/corpus.txt", 8)
    s3.files.pipe_file(f"{url}/00001.tokens", b"half")
    with pytest.raises(InputError, match=r"00001\.tokens has 4 bytes, but shards\.json says"):
        open_data(url, 8)
    monkeypatch.setenv(bucket.CACHE_VARIABLE, "20GB")
    with pytest.raises(InputError, match=r"'20GB'\. Give a number of gigabytes"):
        open_data(url, 8)
