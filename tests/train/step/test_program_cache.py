"""Each `attempt` stands for a new process: it builds its task anew, and shares only a folder."""

import dataclasses
import errno
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import compilation_cache, compiler

from quadriga.train import Mean, Task
from quadriga.train.core.arrays import LazyArray
from quadriga.train.core.gang import Gang
from quadriga.train.parallel import footprint
from quadriga.train.run.compile_cache import AtomicCache, open_store
from quadriga.train.step import program_cache
from quadriga.train.step import trainer as trainer_module
from quadriga.train.step.program_cache import ProgramCache
from quadriga.train.step.step_fingerprint import step_fingerprint
from quadriga.train.step.trainer import Trainer
from tests.support.training.small_tasks import examples, offset_task, plan_for, stateful_task


@pytest.fixture
def folder(tmp_path):
    options = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def attempt(folder, monkeypatch):
    """Takes two steps and evaluates. Returns the results' bytes, and what had to be done anew."""
    done, train_step, lower = set(), trainer_module.train_step, jax.stages.Traced.lower
    monkeypatch.setattr(
        trainer_module, "train_step", lambda *a, **k: done.add("trace") or train_step(*a, **k)
    )
    monkeypatch.setattr(
        jax.stages.Traced, "lower", lambda *a, **k: done.add("lower") or lower(*a, **k)
    )

    def run(task, devices=2, most_steps=1, job="job", ahead=False, **keys):
        gang = Gang(jax.devices()[:devices])
        programs = ProgramCache(job, gang, open_store(str(folder)))
        if ahead:
            programs.load_step_ahead()
        planned = plan_for(task, devices=devices, **keys)
        trainer = Trainer(*planned, gang.devices, most_steps, programs)
        trainer.start(gang)
        done.clear()
        results = [trainer.step(rows.result()).metrics for rows in trainer.batches(range(1, 3))]
        if task.eval_data:
            results += [call.metrics for call in trainer.evaluate("", 2, bool)]
        results += [placed.array for part in trainer.arrays().values() for placed in part.values()]
        return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(results)], set(done)

    return run


@pytest.mark.parametrize(
    "keys",
    [
        {"most_steps": 8},
        pytest.param({"strategy": "pmap"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "fsdp", "precision": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param({"deterministic": True, "microbatch_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_later_attempt_neither_traces_nor_lowers_and_gets_the_same_bits(attempt, keys):
    def task():
        return stateful_task(optimizer=optax.adam(0.1), eval_data=examples(19, seed=1))

    first, done = attempt(task(), **keys)
    assert done == {"trace", "lower"}
    assert attempt(task(), **keys) == (first, set())


def trial(n, name):
    """A job whose every number depends on `n`, which is 1 or 2."""
    optimizer = {"name": name, "learning_rate": 0.1 / n, "weight_decay": 0.1 * n}
    optimizer |= {"clip_norm": n / 9, "b1": 0.9 / n, "b2": 0.99 / n}
    optimizer |= {"schedule": "wsd", "warmup_steps": n - 1, "schedule_steps": n + 1}
    optimizer |= {"decay_fraction": 0.9 / n, "final_fraction": 0.1 * n}
    optimizer |= {} if name == "adamw" else {"momentum": 0.9 / n}
    optimizer |= {"adam_learning_rate": 0.01 * n} if name == "muon" else {}
    return {"optimizer": optimizer, "ema": 0.9 / n, "seed": 2**32 - n, "steps": 5 * n}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("adamw", {"devices": 1, "most_steps": 8}),
        pytest.param("sgd", {"strategy": "pmap"}, marks=pytest.mark.slow),
        pytest.param("muon", {"strategy": "fsdp"}, marks=pytest.mark.slow),
        pytest.param("sgd", {"deterministic": True, "microbatch_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_job_with_other_numbers_loads_the_programs_and_gets_its_own_bits(attempt, name, keys):
    def loss(params, x, rng):
        return ((x @ params["w"] + params["b"] - jax.random.normal(rng)) ** 2).mean()

    def task():
        rows, first = {"x": np.arange(16.0).reshape(8, 2)}, {"w": np.eye(2), "b": np.ones(2)}
        return Task(lambda key: first, loss, rows, eval_data=rows)

    first, _ = attempt(task(), **keys, **trial(1, name))
    second, done = attempt(task(), **keys, **trial(2, name))
    assert second != first and not done
    assert attempt(task(), job="alone", **keys, **trial(2, name)) == (second, {"trace", "lower"})


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"parallelism": {"tensor": 2}}])
def test_each_length_of_a_model_with_keys_and_mutable_state_is_loaded(attempt, keys):
    def init(key):
        layers = nnx.Linear(1, 4, rngs=nnx.Rngs(key)), nnx.BatchNorm(4, rngs=nnx.Rngs(key))
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=nnx.Rngs(1)))

    def loss(model, x, x_mask):
        return Mean(model(x[..., None]).sum(-1) ** 2, x_mask)

    def task():
        rows = [{"x": np.arange(7.0 if i == 0 else 2.0)} for i in range(16)]
        return Task(init, loss, rows, lengths=(4, 8))

    first, done = attempt(task(), batch_size=8, **keys)
    assert done == {"trace", "lower"}
    assert attempt(task(), batch_size=8, **keys) == (first, set())


def test_an_entry_that_is_damaged_stale_or_without_its_executable_is_not_used(attempt, folder):
    def task(weight=1.0):
        weights = np.full(5000, weight, np.float32)  # As if from a file outside the job's folder.
        return dataclasses.replace(
            offset_task({"x": np.arange(8.0)}),
            loss=lambda params, x: (params["w"] * x * jnp.asarray(weights)[x.astype(int)]).mean(),
        )

    first, _ = attempt(task(), devices=1)
    [entry] = folder.glob("quadriga-*-cache")
    whole = entry.read_bytes()
    assert attempt(task(), devices=1) == (first, set())

    other, done = attempt(task(weight=2.0), devices=1, ahead=True)
    assert other != first and "trace" in done

    entry.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert attempt(task(), devices=1) == (first, {"trace", "lower"})

    entry.write_bytes(whole)
    for executable in folder.glob("jit_*"):
        executable.unlink()
    assert attempt(task(), devices=1, ahead=True) == (first, {"trace", "lower"})


def test_a_step_loaded_ahead_is_loaded_again_only_if_that_failed(attempt, monkeypatch):
    def run():
        return attempt(offset_task({"x": np.arange(8.0)}), devices=1, ahead=True)

    def lookup(*arguments):
        in_main_thread.append(threading.current_thread() is threading.main_thread())
        if failures:
            raise failures.pop()
        return compilation_cache.get_executable_and_time(*arguments)

    first, _ = run()
    in_main_thread, failures = [], []
    monkeypatch.setattr(program_cache, "_jax_lookup", lookup)
    assert (run(), in_main_thread) == ((first, set()), [False])
    failures.append(RuntimeError("No FFI handler registered"))
    assert (run(), in_main_thread) == ((first, set()), [False, False, True])


def test_a_loaded_step_is_refused_on_a_host_that_is_too_small(attempt, monkeypatch):
    attempt(offset_task({"x": np.arange(8.0)}), devices=1)
    monkeypatch.setattr(footprint, "limit_bytes", lambda devices: 1)
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", None)
    with pytest.raises(footprint.StepTooLargeError):
        attempt(offset_task({"x": np.arange(8.0)}), devices=1)


@pytest.mark.filterwarnings("ignore:Error writing persistent")
def test_other_jobs_or_options_and_a_full_disk_only_cost_time(attempt, folder, monkeypatch):
    def run(**keys):
        return attempt(offset_task({"x": np.arange(8.0)}), devices=1, **keys)

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    anew = first, _ = run()
    assert run() == (first, set())
    monkeypatch.setattr(type(compilation_cache._cache), "put", refuse)
    monkeypatch.setattr(AtomicCache, "put", refuse)
    assert run(job="other code") == anew
    with jax.numpy_rank_promotion("warn"):
        assert run() == anew
    monkeypatch.setenv("XLA_A_SETTING", "1")
    assert run() == anew


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param({"strategy": "pmap"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "fsdp", "precision": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param({"deterministic": True, "microbatch_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_step_compiles_once_while_the_weights_are_read(folder, monkeypatch, keys):
    compiled, has_compiled, compile_ = [], threading.Event(), compiler.compile_or_get_cached

    def noting(*arguments, **named):
        compiled.append(threading.current_thread())
        has_compiled.set()
        return compile_(*arguments, **named)

    def read_once_it_compiles(index):
        assert has_compiled.wait(60)
        return np.float32(3)

    def new_trainer():
        planned = plan_for(offset_task({"x": np.full(8, 2.0)}), devices=2, **keys)
        return Trainer(
            *planned, gang.devices, 1, ProgramCache("job", gang, open_store(str(folder)))
        )

    def first_loss(trainer):
        (rows,) = trainer.batches(range(1, 2))
        return trainer.step(rows.result()).fetch_metrics()["loss"]

    gang = Gang(jax.devices()[:2])
    first, restarted = new_trainer(), new_trainer()
    monkeypatch.setattr(compiler, "compile_or_get_cached", noting)
    first.start(gang, {"w": LazyArray((), np.dtype(np.float32), read_once_it_compiles)})
    restarted.start(gang)
    before = compiled.count(threading.current_thread())
    assert (first_loss(first), first_loss(restarted)) == (6, 2)
    assert compiled.count(threading.current_thread()) == before


def test_a_loss_is_told_by_what_it_reads_when_the_step_is_due():
    read = {"scale": 1.0}
    task = dataclasses.replace(
        offset_task({"x": np.arange(8.0)}),
        loss=lambda params, x: (read["scale"] * params["w"] * x).mean(),
    )
    plan, initial = plan_for(task)
    trainer = Trainer(plan, initial, jax.devices()[:1])
    before = step_fingerprint(plan, trainer.mesh, trainer.placement.shapes, None)
    read["scale"] = 2.0
    assert step_fingerprint(plan, trainer.mesh, trainer.placement.shapes, None) != before


def variant(table=0, slope=1.0, rate=0.1, cap=9.0, unit=1.0, calls_back=False, **keys):
    """The step's fingerprint, for a task that has read each of these values from somewhere."""
    constants = np.zeros(5000, np.float32)
    constants[2500] = table

    @jax.custom_vjp
    def through(x):
        return x

    through.defvjp(lambda x: (x, None), lambda _, grad: (slope * grad,))

    class Scaled(Mean):
        def compute(self):
            return unit * super().compute()

    def loss(params, x):
        if calls_back:
            x = jax.pure_callback(np.abs, x, x)
        values = through(params["w"]) * x + jnp.asarray(constants)[x.astype(int)]
        return Mean(values), {"scaled": Scaled(values)}

    task = dataclasses.replace(
        offset_task({"x": np.arange(8.0)}),
        loss=loss,
        optimizer=optax.sgd(rate),
        after_update=lambda params, step: {"w": jnp.minimum(params["w"], cap)},
    )
    plan, initial = plan_for(task, **keys)
    trainer = Trainer(plan, initial, jax.devices()[: plan.spec.resources.devices])
    return step_fingerprint(plan, trainer.mesh, trainer.placement.shapes, None)


def test_whatever_reaches_the_step_changes_its_fingerprint():
    assert variant() == variant(seed=1, steps=99, optimizer={"name": "sgd", "learning_rate": 0.5})
    changes = [{}, {"table": 1}, {"slope": 2.0}, {"rate": 0.2}, {"cap": 8.0}, {"unit": 2.0}]
    changes += [{"ema": 0.9}, {"devices": 2}, {"batch_size": 4}, {"strategy": "pmap"}]
    changes += [{"optimizer": {"name": "sgd", key: 0.1}} for key in ("clip_norm", "weight_decay")]
    assert len({variant(**change) for change in changes} - {None}) == len(changes)
    assert variant(calls_back=True) is None
