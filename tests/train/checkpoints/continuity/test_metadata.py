"""Starting from another job's weights, and going on when the data has changed."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from quadriga.train import TaskError, load_params
from quadriga.train.checkpoints.continuity.data_identity import change_since, identify
from quadriga.wire.errors import InputError
from tests.support.training import reference
from tests.support.training.small_tasks import (
    column,
    examples,
    mlp_params,
    mlp_reference_loss,
    mlp_task,
    offset_task,
    plan_for,
    train,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    task = mlp_task(metadata={"text": {"alphabet": "abc", "case": "lower"}})
    train(task, devices=4, strategy="fsdp", optimizer={"name": "adamw"}, checkpoints=folder)
    return folder


def test_a_new_job_takes_only_the_weights_and_later_needs_them_no_more(base, tmp_path):
    source = shutil.copytree(base, tmp_path / "source")
    keys = {"init_from": str(source), "checkpoints": tmp_path / "new"}
    other = mlp_task(metadata={"text": {"alphabet": "abd", "case": "lower"}})
    first = train(other, steps=2, **keys)
    assert first.events[0].endswith("differs in its text.alphabet.")
    shutil.rmtree(source)
    result = train(mlp_task(), steps=4, **keys)
    batches = reference.shuffled_batches(examples(50), 8)
    expected = reference.train(load_params(base), mlp_reference_loss, batches, 4)
    reference.assert_matches(result, expected)


def test_weights_that_do_not_fit_are_refused_by_their_leaves(base):
    params = mlp_params()
    params["head"]["bias"] = np.zeros(1, np.float32)
    task = dataclasses.replace(mlp_task(), init=lambda rng: params)
    with pytest.raises(TaskError, match=r"init_from .* head/bias .*\[2\].*\[1\]"):
        train(task, init_from=str(base))


def test_init_from_never_takes_older_weights_for_the_newest(tmp_path):
    train(mlp_task(), checkpoint={"every": 2}, checkpoints=tmp_path)
    (tmp_path / "step-00000004-attempt-0001/quadriga.json").unlink()
    with pytest.raises(InputError, match=r"init_from: .*step-00000004.* is missing"):
        train(mlp_task(), init_from=str(tmp_path))


def test_init_from_a_place_without_checkpoints_says_so(tmp_path):
    with pytest.raises(InputError, match=r"init_from: .* is not a checkpoint"):
        train(mlp_task(), init_from=str(tmp_path))


def test_changed_data_is_refused_until_it_is_allowed_and_then_is_the_jobs_own(tmp_path):
    train(offset_task({"x": np.ones(8)}), steps=1, checkpoints=tmp_path)
    changed = offset_task({"x": np.full(8, 2.0)})
    with pytest.raises(InputError, match=r"since step 1 .* values in 'x'.*--allow-changed-data"):
        train(changed, steps=2, checkpoints=tmp_path)
    # No step is left, so as after a crash, no checkpoint of the new data follows.
    allowed = train(changed, steps=1, checkpoint={"allow_changed_data": True}, checkpoints=tmp_path)
    assert allowed.events[0].startswith("The training data has changed since step 1")
    with pytest.raises(InputError, match="values in 'x'"):
        train(offset_task({"x": np.full(8, 3.0)}), steps=2, checkpoints=tmp_path)
    assert train(changed, steps=2, checkpoints=tmp_path).events == allowed.events[:1]
    last = train(changed, steps=3, checkpoints=tmp_path)
    assert (list(column(last, "loss")), last.events) == ([1, 2, 3], [])


class Augmented:
    """Each read flips x with some chance, from a stream that goes on from one plan to the next."""

    def __init__(self, chance, label=0, size=100):
        self.chance, self.label, self.size = chance, label, size
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        sign = -1 if self.rng.random() < self.chance else 1
        return {"x": sign * (index + 1.0), "y": index + self.label}


def plan_of(data, **options):
    task = dataclasses.replace(
        offset_task(data, **options), loss=lambda w, batch: w["w"] * batch["x"].mean()
    )
    return plan_for(task)[0]


def change(before, after):
    return change_since(json.loads(json.dumps(identify(before))), after)


@pytest.mark.parametrize("chance", [1.0, 0.5, 0.05])
def test_random_augmentation_is_no_change_and_hides_none_in_other_fields(chance):
    plan = plan_of(Augmented(chance))
    assert {change(plan, plan) for _ in range(100)} == {""}
    assert change(plan, plan_of(Augmented(chance, label=1))) == "it has other values in 'y'"
    assert change(plan, plan_of(Augmented(chance, size=99))) == "it had 100 examples and now has 99"


def test_one_changed_row_or_another_order_shows_in_small_arrays_but_rounding_does_not():
    x = np.sin(np.arange(1000, dtype=np.float32))
    plan, one_changed = plan_of({"x": x}), x.copy()
    one_changed[123] += 1
    assert change(plan, plan_of({"x": one_changed}))
    assert change(plan, plan_of({"x": x[::-1]}))
    assert not change(plan, plan_of({"x": np.nextafter(x, np.float32(2))}))


def test_a_fingerprint_speaks_for_any_data():
    def plan(fingerprint, value=1.0):
        return plan_of({"x": np.full(8, value)}, data_fingerprint=fingerprint)

    assert change(plan("a"), plan("b")) == "its fingerprint was 'a' and is now 'b'"
    assert not change(plan("a"), plan("a", value=2.0))
    assert not change(plan(None), plan("a"))
