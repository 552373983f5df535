"""Whether a job's data is still the data that its checkpoint was trained on."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from quadriga.train import Task
from quadriga.train.checkpoints.continuity import data_identity
from quadriga.train.checkpoints.continuity.data_identity import change_since, identify, is_complete
from quadriga.train.data.sources import open_source
from tests.support.training.reading import Examples

OTHER_X = "it has other values in 'x'"


def plan_of(data, **options):
    task = Task(lambda rng: 0, lambda model, batch: 0, data, **options)
    loader = SimpleNamespace(source=open_source(task, "train_data"))
    return SimpleNamespace(task=task, data=SimpleNamespace(train=loader))


def saved(data):
    return json.loads(json.dumps(identify(plan_of(data)), allow_nan=False))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.complex64])
def test_one_edit_anywhere_in_large_arrays_shows(dtype):
    x = (100 * np.random.default_rng(0).normal(size=(2**16, 32))).astype(dtype)
    identity = saved({"x": x})
    assert change_since(identity, plan_of({"x": x})) == ""
    for row in (1, 40_001, 2**16 - 2):
        edited = x.copy()
        edited[row, 7] += 1
        assert change_since(identity, plan_of({"x": edited})) == OTHER_X


def test_rounding_is_no_change_but_a_swap_or_a_nan_is():
    x = np.sin(np.arange(100_000, dtype=np.float32))
    x[5] = np.nan
    identity, swapped, moved = saved({"x": x}), x.copy(), x.copy()
    swapped[[10, 20]] = x[[20, 10]]
    moved[5] = 0
    assert not change_since(identity, plan_of({"x": np.nextafter(x, np.float32(2))}))
    assert not change_since(identity, plan_of({"x": x.astype(np.float64)}))
    assert change_since(identity, plan_of({"x": swapped})) == OTHER_X
    assert change_since(identity, plan_of({"x": moved})) == OTHER_X


def test_a_huge_memory_map_is_sampled_and_its_copy_in_memory_is_the_same_data(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(data_identity, "MOST_MAPPED_BYTES", 2**21)
    x = np.random.default_rng(0).integers(0, 256, (8, 2**20), np.uint8)
    np.save(tmp_path / "x.npy", x)
    identity = saved({"x": np.load(tmp_path / "x.npy", mmap_mode="r")})
    assert identity["strides"] == {"x": 4}
    assert saved({"x": x})["strides"] == {"x": 1}
    assert not change_since(identity, plan_of({"x": x}))
    x[4, 9] ^= 1
    assert change_since(identity, plan_of({"x": x})) == OTHER_X


def test_a_quick_data_set_is_compared_whole_with_its_random_fields(monkeypatch):
    monkeypatch.setattr(data_identity, "SECONDS_FOR_EXAMPLES", 1e6)

    def augmented(edited):
        return Examples(lambda index: {"x": np.random.rand() + (index == edited)}, 200)

    identity = saved(augmented(None))
    assert not change_since(identity, plan_of(augmented(None)))
    assert change_since(identity, plan_of(augmented(101))) == OTHER_X


def test_unreadable_data_is_no_change_and_hides_none_in_the_rest(monkeypatch):
    monkeypatch.setattr(data_identity, "SECONDS_FOR_EXAMPLES", 1e6)

    def data(away=(), edited=None):
        def example(index):
            if index in away:
                raise OSError("The shard is away.")
            return {"x": index + (index == edited)}

        return Examples(example, 200)

    identity = saved(data())
    assert is_complete(identity)
    assert not change_since(identity, plan_of(data(away=range(200))))
    assert not change_since(identity, plan_of(data(away=[101])))
    assert change_since(identity, plan_of(data(away=[101], edited=150))) == OTHER_X
    partial = saved(data(away=[101]))
    assert not is_complete(partial)
    assert not change_since(partial, plan_of(data()))


def test_a_data_set_that_is_slower_than_it_seemed_is_compared_in_part(monkeypatch):
    monkeypatch.setattr(data_identity, "SECONDS_FOR_EXAMPLES", 1e6)
    read = set()

    def data(edited=None):
        return Examples(lambda index: read.add(index) or {"x": index + (index == edited)}, 320)

    whole = saved(data())
    monkeypatch.setattr(data_identity, "MOST_SECONDS", 0)
    partial = saved(data())
    assert is_complete(partial)
    read.clear()
    for identity in (whole, partial):
        assert not change_since(identity, plan_of(data()))
        assert change_since(identity, plan_of(data(edited=5))) == OTHER_X
    assert read == set(range(16))


def test_a_task_may_judge_its_own_fingerprints():
    def judge(was, metadata):
        return f"its {metadata['what']} differ" if was == "other" else ""

    plan = plan_of({"x": np.ones(8)}, data_fingerprint="new", data_change=judge)
    assert change_since({"fingerprint": "old"}, plan, {"what": "tokens"}) == ""
    assert change_since({"fingerprint": "other"}, plan, {"what": "tokens"}) == "its tokens differ"
