"""Random draws in a user's data code."""

import random
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

from quadriga.train.data import prefetch
from tests.support.training.reading import Examples, Subset, batch_at, batches_ahead, loader_of
from tests.support.training.small_tasks import column, offset_task, train

RNG = np.random.default_rng()


def held(generator, method="random"):
    return lambda: getattr(generator, method)()


class Lazy:
    __slots__ = ("rng",)

    def __call__(self):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(0)
        return self.rng.random()


def from_a_global():
    return RNG.random()


def reseeding():
    np.random.seed()
    return np.random.rand()


DRAWS = {
    "np.random": lambda: np.random.rand,
    "a cached Gaussian": lambda: np.random.randn,
    "random": lambda: random.random,
    "a held Generator": lambda: held(np.random.default_rng(0)),
    "a held RandomState": lambda: held(np.random.RandomState()),
    "a held Random": lambda: random.Random(0).random,
    "a bound method": lambda: np.random.default_rng(0).random,
    "a module's": lambda: from_a_global,
    "one made on first use": Lazy,
    "a new one each time": lambda: lambda: np.random.default_rng().random(),
    "np.random.seed()": lambda: reseeding,
}


def drawing(kind, draw):
    return kind(lambda index: {"x": draw(), "index": index})


def assert_draws_follow_the_position(make):
    whole = loader_of(make())
    two_epochs = np.concatenate([batch_at(whole, step)["x"] for step in (1, 2, 3, 4)])
    assert len(set(two_epochs)) == 16
    resumed_on_two_devices = loader_of(make(), cuts=2)
    second_host = resumed_on_two_devices.microbatch(3, 1, None)["x"]
    np.testing.assert_array_equal(second_host, two_epochs[10:12])
    np.testing.assert_array_equal(batch_at(resumed_on_two_devices, 4)["x"], two_epochs[12:])
    assert not set(batch_at(loader_of(make(), seed=1), 1)["x"]) & set(two_epochs)
    evaluation = loader_of(make(), train=False)
    np.testing.assert_equal(batch_at(evaluation, 5), batch_at(evaluation, 9))
    assert not set(batch_at(evaluation, 5)["x"]) & set(two_epochs)


@pytest.mark.parametrize("kind", [Examples, Subset])
@pytest.mark.parametrize("draw", DRAWS)
def test_draws_differ_by_example_and_epoch_and_follow_no_host_restart_or_cut(draw, kind):
    assert_draws_follow_the_position(lambda: drawing(kind, DRAWS[draw]()))


@pytest.mark.slow
def test_pytorch_generators_are_seeded_too():
    torch = pytest.importorskip("torch")
    own, before = torch.Generator(), torch.get_rng_state()
    for generator in (None, own):
        examples = drawing(Examples, lambda g=generator: torch.rand((), generator=g))
        assert_draws_follow_the_position(lambda e=examples: torch.utils.data.Subset(e, range(8)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_grain_keeps_its_own_draws():
    grain = pytest.importorskip("grain")
    data = grain.MapDataset.range(8).random_map(lambda _, rng: {"x": rng.random()}, seed=3)
    expected = np.float32([data[index]["x"] for index in range(4)])
    np.testing.assert_array_equal(batch_at(loader_of(data, train=False), 1)["x"], expected)


@pytest.mark.slow
def test_a_task_is_built_from_seeded_generators_even_if_it_imports_them_itself():
    pytest.importorskip("torch")
    program = """
from quadriga.train.data.seeding import seeded_from_the_start
import numpy as np
with seeded_from_the_start(7):
    import torch
    drawn = torch.rand(()), np.random.default_rng().random()
with seeded_from_the_start(7):
    assert drawn[1] == np.random.default_rng().random()
assert drawn[0] == torch.rand((), generator=torch.manual_seed(7))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_generator_of_an_installed_package_is_seeded_too():
    def data():
        package = {"__name__": "corpus", "__file__": "site-packages/corpus.py"}
        package["RNG"] = np.random.default_rng()
        return drawing(Examples, types.FunctionType(from_a_global.__code__, package))

    assert_draws_follow_the_position(data)


def test_a_generator_and_its_bits_are_seeded_in_one_order():
    """Each name hashes differently, as any one name does from one process to the next."""

    def draws(name, *names_of_its_bits):
        rng = np.random.default_rng()
        data = Examples(lambda index: {"x": rng.random()})
        vars(data).update({name: rng}, **dict.fromkeys(names_of_its_bits, rng.bit_generator))
        return batch_at(loader_of(data), 1)["x"]

    for letter in "abcdefghijklmnop":
        np.testing.assert_array_equal(draws(f"z{letter}", letter), draws(f"z{letter}"))


def test_a_rare_draw_is_seeded_whenever_it_first_happens():
    def data():
        return Subset(lambda index: {"x": np.random.rand() if index == 5 else 0.0})

    straight = loader_of(data(), size=1)
    for step in range(1, 17):
        np.testing.assert_equal(batch_at(straight, step), batch_at(loader_of(data(), size=1), step))


def test_a_function_without_parameters_may_draw():
    def data():
        return {"x": np.random.rand(2)}

    loader = loader_of(data, cuts=2)
    drawn = [batch_at(loader, step)["x"] for step in (1, 2)]
    assert len(set(np.concatenate(drawn))) == 8
    np.testing.assert_array_equal(batch_at(loader_of(data, cuts=2), 2)["x"], drawn[1])


def test_code_that_seeds_for_itself_gets_its_own_draws():
    def example(index):
        np.random.seed(index)
        return {"x": np.random.rand()}

    expected = np.float32([np.random.RandomState(index).rand() for index in range(4)])
    np.testing.assert_equal(batch_at(loader_of(Examples(example), train=False), 1)["x"], expected)


def test_fit_resumes_with_the_same_draws_and_leaves_the_callers_generators_alone(tmp_path):
    own = np.random.default_rng(5)
    data = Examples(lambda index: {"x": np.random.rand() + random.random() + own.random()})
    np.random.seed(5)
    random.seed(5)
    task = offset_task(data, eval_data=data)
    train(task, steps=2, checkpoints=tmp_path)
    resumed = train(task, steps=4, checkpoints=tmp_path)
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert random.random() == random.Random(5).random()
    assert own.random() == np.random.default_rng(5).random()
    means = {step: batch_at(loader_of(data, size=8), step)["x"].mean() for step in (1, 2, 3, 4)}
    assert column(resumed, "grad_norm") == pytest.approx(means)


def test_a_read_that_is_stuck_keeps_neither_the_generators_nor_the_next_fit(monkeypatch):
    monkeypatch.setattr(prefetch, "CLOSE_SECONDS", 0)
    is_stuck, release = threading.Event(), threading.Event()

    def data(step):
        drawn = np.random.rand(4)
        if step == 2:
            is_stuck.set()
            release.wait()
        return {"x": drawn}

    np.random.seed(5)
    batches = batches_ahead(loader_of(data), range(1, 9))
    first = next(batches).result()
    stuck = next(batches)
    assert is_stuck.wait(60)
    batches.close()
    np.testing.assert_equal(batch_at(loader_of(data), 1), first)
    drawn = [np.random.rand()]
    release.set()
    stuck.result()
    assert [*drawn, np.random.rand()] == list(np.random.RandomState(5).rand(2))
