from collections import Counter

import huggingface_hub
import pytest

from quadriga.lm.hf.files import find_file, forget_hub_answers
from quadriga.lm.setup import ModelArgs, open_origin


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """Counts the requests to a Hub whose models have only a config.json."""
    asked = Counter()

    def download(_, name):
        asked[name] += 1
        if name != "config.json":
            raise huggingface_hub.errors.EntryNotFoundError(name)
        (tmp_path / name).touch()
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    yield asked
    forget_hub_answers()


def test_the_hub_is_asked_for_a_file_once_in_each_start(asked):
    for start in (1, 2):
        open_origin(ModelArgs())
        for _ in range(3):
            assert find_file("someone/model", "config.json").exists()
            assert find_file("someone/model", "absent.json") is None
        assert asked == {"config.json": start, "absent.json": start}


def test_a_file_that_has_left_the_hubs_cache_is_fetched_again(asked):
    find_file("someone/model", "config.json").unlink()
    assert find_file("someone/model", "config.json").exists()
