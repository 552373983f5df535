import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from quadriga.train import Task, fit
from quadriga.train.data.shuffle import shuffled_indices
from quadriga.train.tools.explain import explain
from quadriga.wire.jobs.spec import parse_spec
from quadriga.wire.storage import Folder
from tests.support.training.reading import Examples, batch_at, loader_of
from tests.support.training.small_tasks import offset_task

ROWS, BATCH, POISONED = 10_000, 100, 7_321
KEYS = {"steps": 100, "batch_size": BATCH, "checkpoint": {"every": 10, "keep": 20}}
BAD_STEP = shuffled_indices(ROWS, 0, 0, ROWS).tolist().index(POISONED) // BATCH + 1


class Net(nnx.Module):
    """Its layers' names do not sort in the order in which they run."""

    def __init__(self, rngs):
        self.stem = nnx.Linear(4, 8, rngs=rngs)
        self.middle = nnx.Linear(8, 8, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x, gate):
        x = self.middle(jax.nn.relu(self.stem(x)))
        return self.head(jnp.sqrt(gate[:, None] * (1 + x**2)))[:, 0]


def poisoned_task(field, value):
    x = np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32)
    data = {"x": x, "y": x.sum(1), "gate": np.ones(ROWS, np.float32)}
    data[field][POISONED] = value
    return Task(
        init=lambda rng: Net(nnx.Rngs(rng)),
        loss=lambda model, x, y, gate: jnp.mean((model(x, gate) - y) ** 2),
        train_data=data,
    )


def explained(task, step, folder):
    spec = parse_spec({"task": "task.py:build"} | KEYS)
    return explain(task, spec, step, Folder.at(folder), BATCH // 2, jax.devices()[:1])


@pytest.mark.slow
@pytest.mark.numeric
def test_one_poisoned_row_among_ten_thousand_is_found_from_the_nearest_checkpoint(tmp_path):
    task = poisoned_task("x", np.nan)
    history = fit(task, **KEYS, resources={"devices": 2}, checkpoints=tmp_path, quiet=True).history
    assert [line["step"] for line in history if "skipped" in line] == [BAD_STEP]

    report = explained(task, BAD_STEP, tmp_path)
    assert 0 < report["replayed_from"] == (BAD_STEP - 1) // 10 * 10
    assert [(e["index"], e["non_finite_fields"]) for e in report["examples"]] == [(POISONED, ["x"])]
    assert (report["skipped"], report["field"], report["layer"]) == (True, "x", "stem")

    after = explained(task, BAD_STEP + 1, tmp_path)
    assert after["loss"] == pytest.approx(history[BAD_STEP]["loss"], rel=1e-5)
    assert (after["examples"], after["layer"]) == ([], None)


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("x", 1e4, {"layer": "stem", "pass": "forward", "field": "x"}),
        ("y", 1e6, {"layer": "head", "pass": "forward", "field": "y"}),
        ("gate", -1.0, {"layer": "middle", "pass": "forward", "operation": "sqrt"}),
        ("gate", 0.0, {"layer": "middle", "pass": "backward"}),
    ],
)
def test_each_kind_of_poison_is_traced_to_its_layer(tmp_path, field, value, expected):
    report = explained(poisoned_task(field, value), BAD_STEP, tmp_path)
    assert report["replayed_from"] == 0
    assert [example["index"] for example in report["examples"]] == [POISONED]
    assert {key: report[key] for key in expected} == expected


def test_a_broken_model_is_not_blamed_on_the_data(tmp_path):
    def init(rng):
        model = Net(nnx.Rngs(rng))
        model.middle.bias[3] = jnp.inf
        return model

    task = poisoned_task("x", 0.0)
    report = explained(Task(init, task.loss, task.train_data), 1, tmp_path)
    assert (report["examples"], report["layer"]) == ([], "middle")


def test_an_example_that_a_random_draw_spoiled_is_spoiled_again(tmp_path):
    data = Examples(lambda index: {"x": np.nan if np.random.rand() < 0.05 else 1.0}, ROWS)
    reader = loader_of(data, size=BATCH)
    spoiled = reader.indices(3, 0)[np.isnan(batch_at(reader, 3)["x"])].tolist()
    report = explained(offset_task(data), 3, tmp_path)
    assert spoiled
    assert sorted(example["index"] for example in report["examples"]) == sorted(spoiled)
