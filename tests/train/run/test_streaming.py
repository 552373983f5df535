"""Streamed jobs in `fit`: through errors, resumes, forks and changes to the stream."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.train import Mixture, Task, TaskError, fit
from quadriga.train.core.errors import user_traceback
from quadriga.train.step.multi_step import LONGEST_SECONDS, DispatchSizer
from quadriga.train.tools.explain import explain
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec
from quadriga.wire.storage import Folder

KEYS = {
    "batch_size": 40,
    "optimizer": {"name": "sgd", "schedule": "constant"},
    "resources": {"devices": 1},
    "diagnostics_every": 0,
}


class Numbers:
    def __init__(self, first=0, bad=None):
        self.state, self.first, self.bad, self.given = {"next": 0}, first, bad, []

    def __iter__(self):
        while (i := self.state["next"]) < 2000:
            if i == self.bad:
                raise OSError("a bad record")
            self.state["next"] += 1
            self.given.append(i)
            yield {"i": self.first + i}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def task_of(data, **more):
    def loss(model, i):
        return (model["w"] * i).mean(), {"i": i}

    return Task(lambda rng: {"w": jnp.ones(())}, loss, data, **more)


def train(data, steps, folder=None, **keys):
    return fit(task_of(data), steps=steps, checkpoints=folder, quiet=True, **KEYS | keys)


def means(result):
    return pytest.approx([line["i"] for line in result.history])


def batch_means(numbers, size=40):
    return np.reshape(numbers, (-1, size)).mean(axis=1).tolist()


def test_a_job_goes_on_through_an_error_a_change_and_a_fork(tmp_path):
    folder = tmp_path / "job"
    with pytest.raises(OSError, match="a bad record") as raised:
        train(Numbers(bad=1001), 60, folder, checkpoint={"every": 25})
    assert 'raise OSError("a bad record")' in user_traceback(raised.value)

    mended = Numbers()
    result = train(mended, 30, folder)
    assert batch_means(range(1200)) == means(result)
    assert result.events == [] and set(range(50, 700)).isdisjoint(mended.given)
    assert mended.state == {"next": 0}

    with pytest.raises(InputError, match=r"changed since step 30 .* 'i'.* --allow-changed-data"):
        train(Numbers(first=5), 31, folder)

    edited = Numbers(first=5)
    fork = train(edited, 40, tmp_path / "fork", fork_from=folder, batch_size=100)
    after = 5 + np.arange(1200, 2200) % 2000
    assert batch_means(range(1200)) + batch_means(after, 100) == means(fork)
    assert any("data has changed" in event for event in fork.events)
    assert set(range(400, 1000)).isdisjoint(edited.given[:700])

    stream, spec = Numbers(), parse_spec(KEYS | {"task": "a:b", "steps": 40})
    report = explain(task_of(stream), spec, 31, Folder.at(folder), None, jax.devices()[:1])
    assert report["replayed_from"] == 30 and report["batch_size"] == 40


def test_streams_mix_resume_and_evaluate(tmp_path):
    def held_out():
        yield from ({"i": i} for i in range(43))

    def run(steps):
        sources = {"a": Numbers(), "b": Numbers(first=1), "c": {"i": np.zeros(3, int)}}
        data = Mixture(sources, weights={"a": 2, "b": 1, "c": 1})
        task = task_of(data, eval_data=held_out)
        return fit(task, steps=steps, checkpoints=tmp_path, eval_every=20, quiet=True, **KEYS)

    run(50)
    result = run(60)
    sums = np.arange(1200).reshape(60, 20).sum(axis=1) + np.arange(1, 601).reshape(60, 10).sum(1)
    assert (sums / 40).tolist() == means(result)
    assert [line["eval/i"] for line in result.history if "eval/i" in line] == [21.0] * 4


def test_ragged_tuples_come_from_a_stream():
    def examples():
        yield from ((np.ones(1 + i % 7), i) for i in range(50))

    def loss(weight, batch, batch_mask):
        return (weight * batch[0]).mean(), {"i": batch[1], "length": batch_mask[0].sum(axis=1)}

    task = Task(lambda rng: jnp.ones(()), loss, examples, lengths=(8,))
    result, numbers = fit(task, steps=3, quiet=True, **KEYS), np.arange(120) % 50
    assert batch_means(numbers) == means(result)
    lengths = [line["length"] for line in result.history]
    assert lengths == pytest.approx(batch_means(1 + numbers % 7))


def test_a_slow_stream_gets_short_dispatches():
    sizer = DispatchSizer(256, [], read_seconds=lambda: LONGEST_SECONDS / 3.5)
    for _ in range(8):
        sizer.finish(256, time.time())
    assert max(map(len, sizer.split(range(1, 100)))) == 3


def test_mistakes_with_a_stream_get_one_clear_line():
    def batches(rows):
        yield from itertools.repeat({"x": np.ones((rows, 3)), "y": np.ones(rows)})

    def fit_to(loss, data):
        return fit(Task(lambda rng: jnp.ones(3), loss, data), steps=1, quiet=True, **KEYS)

    with pytest.raises(TaskError, match=r"has 7 rows, so it may be a batch\..*yield from zip"):
        fit_to(lambda w, x, y: jnp.einsum("bi,i,b->b", x, w, y).mean(), lambda: batches(7))
    result = fit_to(lambda w, x, y: (x @ w - y).mean(), functools.partial(batches, 40))
    assert "each step trains on 40 batches" in result.events[0]

    stream = Numbers()
    with pytest.raises(InputError, match="epochs needs training data of a known length"):
        fit(task_of(stream), epochs=1, **KEYS)
    with pytest.raises(TaskError, match="one Numbers is given twice"):
        fit(task_of(stream, eval_data=stream), steps=1, **KEYS)
    with pytest.raises(TaskError, match="no gradient"):
        fit_to(lambda w, i: i.mean(), stream)
    assert stream.state == {"next": 0}
