"""Reading nanoGPT's train.bin, val.bin and meta.pkl."""

import os
import pickle

import pytest

from quadriga.corpus.tokenizers.base import Characters
from quadriga.lm.data import open_data
from quadriga.wire.errors import InputError
from tests.support.corpora import (
    learned_pairs,
    write_bin,
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [".", "train.bin"])
def test_nanogpt_s_files_are_read_with_their_characters(tmp_path, name):
    write_bin("train.bin", [0, 1, 2] * 4)
    write_bin("val.bin", [2, 2, 1])
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("z\nb"))}))
    data = open_data(name, 4)
    assert data.corpus.tokenizer.decode(data.train[0]["tokens"]) == "z\nbz"
    assert len(learned_pairs(data.train)) == 11
    assert learned_pairs(data.eval) == [(2, 1), (2, 2)]
    write_bin("train.bin", [0, 2, 1] * 4)
    assert open_data(name, 4).corpus.fingerprint != data.corpus.fingerprint


def test_nanogpt_s_files_are_refused_for_a_vocabulary_that_they_cannot_hold():
    write_bin("train.bin", [1] * 40)
    large = Characters("".join(map(chr, range(2**16 + 1))))
    with pytest.raises(InputError, match="16-bit ids, which cannot hold the 65,537 tokens"):
        open_data("train.bin", 8, large)


def test_a_meta_pkl_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    write_bin("train.bin", [0] * 20)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": MakesAFolder()}))
    with pytest.raises(InputError, match=r"meta.pkl is not a plain table .*mkdir"):
        open_data("train.bin", 4)
    assert not (tmp_path / "made").exists()
