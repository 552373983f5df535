"""fsdp and tensor against a plain single-device loop. No shape here divides by 2 or 4."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from quadriga.train import Task, load_params
from quadriga.wire.errors import InputError
from tests.support.training import reference
from tests.support.training.small_tasks import (
    column,
    examples,
    mlp_params,
    mlp_reference_loss,
    mlp_task,
    plan_for,
    stateful_task,
    train,
    trainer_for,
)

FSDP = {"strategy": "fsdp"}
SHARDED = {"fsdp": FSDP, "tensor": {"tensor": 2}, "both": FSDP | {"tensor": 2}}
each_sharding = pytest.mark.parametrize("parallelism", SHARDED.values(), ids=SHARDED)


def expected(batch_size=8, steps=4, **options):
    batches = reference.shuffled_batches(examples(50), batch_size)
    return reference.train(mlp_params(), mlp_reference_loss, batches, steps, **options)


@each_sharding
def test_sgd_with_spare_slots_and_evaluation_matches_one_device(parallelism):
    held_out = examples(11, seed=1)
    task = mlp_task(eval_data=held_out)
    result = train(task, devices=4, parallelism=parallelism, batch_size=10, microbatch_size=2)

    wanted = expected(batch_size=10)
    reference.assert_matches(result, wanted)
    assert result.metrics["eval/loss"] == pytest.approx(
        float(mlp_reference_loss(wanted.params, held_out)), rel=1e-5
    )


@each_sharding
def test_clipping_and_muon_see_whole_matrices(parallelism):
    muon = {"name": "muon", "learning_rate": 0.05, "clip_norm": 0.3}
    result = train(mlp_task(), devices=4, parallelism=parallelism, optimizer=muon)

    axes = jax.tree.map(lambda _: None, mlp_params())
    axes["hidden"]["kernel"] = optax.contrib.MuonDimensionNumbers()
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.3),
        optax.contrib.muon(0.05, adam_learning_rate=0.02, muon_weight_dimension_numbers=axes),
    )
    assert any(column(result, "clipped").values())
    reference.assert_matches(result, expected(optimizer=optimizer), tolerance=1e-4)


def test_a_tasks_own_optimizer_never_sees_the_padding():
    optimizer = optax.chain(optax.adafactor(0.05, min_dim_size_to_factor=2), optax.centralize())
    result = train(mlp_task(optimizer=optimizer), devices=4, parallelism=FSDP)
    reference.assert_matches(result, expected(optimizer=optimizer), tolerance=1e-4)


def test_a_spare_slot_adds_nothing_even_where_its_zeros_give_nan():
    data = {"x": np.arange(1, 31, dtype=np.float32).reshape(6, 5)}

    def loss(params, x):
        return (jnp.log(x) * params["w"] * params["scale"]).mean()

    params = {"w": np.ones(5, np.float32), "scale": np.float32(1)}
    task = Task(init=lambda rng: params, loss=loss, train_data=data)
    result = train(task, devices=4, parallelism=FSDP, batch_size=3, microbatch_size=1)
    batches = reference.shuffled_batches(data, 3)
    reference.assert_matches(result, reference.train(params, lambda p, b: loss(p, **b), batches, 4))


def test_running_statistics_dropout_and_averages_are_those_of_plain_data_parallelism():
    keys = {"microbatch_size": 2, "ema": 0.5}
    sharded = train(stateful_task(), devices=4, parallelism=SHARDED["both"], **keys)
    plain = train(stateful_task(), **keys)
    reference.assert_params_match(sharded.model, plain.model)
    assert sharded.metrics["eval/loss"] == pytest.approx(plain.metrics["eval/loss"], rel=1e-5)


def test_the_noise_scale_comes_from_rounds_and_is_absent_with_one():
    task = mlp_task(train_data=examples(50) | {"mask": np.ones((50, 2), bool)})
    assert not plan_for(task, devices=4, parallelism=FSDP)[0].measures_noise

    # A round of this job is microbatches {r, r + 4}, so a plain job over reordered rows matches.
    def rows(order):
        def read(indices):
            step, place = np.divmod(indices, 16)
            return {n: x[(step * 16 + order[place]) % 50] for n, x in task.train_data.items()}

        return mlp_task(train_data=read)

    by_round = np.arange(16).reshape(2, 4, 2).swapaxes(0, 1).ravel()
    keys = {"batch_size": 16}
    sharded = train(rows(np.arange(16)), devices=2, parallelism=FSDP, microbatch_size=2, **keys)
    plain = train(rows(by_round), microbatch_size=4, **keys)
    assert column(plain, "grad_noise_scale")
    assert column(sharded, "grad_noise_scale") == pytest.approx(
        column(plain, "grad_noise_scale"), rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.numeric
def test_a_checkpoint_passes_through_every_strategy_and_size(tmp_path):
    route = [(4, FSDP), (2, {"strategy": "pmap"}), (4, SHARDED["both"]), (3, FSDP)]
    route += [(2, SHARDED["tensor"]), (1, {})]
    keys = {"optimizer": {"name": "adamw", "learning_rate": 0.01}, "microbatch_size": 2}
    for steps, (devices, parallelism) in enumerate(route, start=1):
        placed = {"devices": devices, "parallelism": parallelism}
        train(mlp_task(), steps=steps, checkpoints=tmp_path, **placed, **keys)

    wanted = expected(steps=len(route), optimizer=optax.adam(0.01))
    reference.assert_params_match(load_params(tmp_path), wanted.params)


class Annotated(nnx.Module):
    def __init__(self, rng):
        rngs, init = nnx.Rngs(rng), nnx.initializers.lecun_normal()
        self.up = nnx.Linear(
            3, 6, kernel_init=nnx.with_partitioning(init, (None, "model")), rngs=rngs
        )
        self.down = nnx.Linear(
            6, 2, kernel_init=nnx.with_partitioning(init, ("model", None)), rngs=rngs
        )

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


class AnnotatedLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        init = linen.initializers.lecun_normal()
        up = linen.Dense(6, kernel_init=linen.with_partitioning(init, (None, "model")), name="up")
        down = linen.Dense(
            2, kernel_init=linen.with_partitioning(init, ("model", None)), name="down"
        )
        return down(jnp.tanh(up(x)))


ANNOTATED = {
    "nnx": mlp_task(init=Annotated, loss=lambda model, x, y: ((model(x) - y) ** 2).mean()),
    "linen": mlp_task(
        init=lambda rng: AnnotatedLinen().init(rng, jnp.ones((1, 3))),
        loss=lambda variables, x, y: ((AnnotatedLinen().apply(variables, x) - y) ** 2).mean(),
    ),
}


@pytest.mark.parametrize("task", ANNOTATED.values(), ids=ANNOTATED)
def test_flax_annotations_decide_the_tensor_axes(task):
    trainer = trainer_for(task, jax.devices()[:2], parallelism={"tensor": 2})
    blocks = {
        name.removeprefix("params/"): leaf.addressable_data(0).shape
        for name, leaf in trainer.state.model.items()
    }
    assert blocks == {
        "up/kernel": (3, 3),
        "up/bias": (6,),
        "down/kernel": (3, 2),
        "down/bias": (2,),
    }
    first_step = trainer.step(next(trainer.batches(range(1, 2))).result()).fetch_metrics()
    assert first_step["grad_norm"] == pytest.approx(train(task, steps=1).metrics["grad_norm"], 1e-5)


def test_rules_name_axes_by_path_and_a_wrong_rule_is_refused():
    def axes(**rules):
        plan, _ = plan_for(mlp_task(), devices=2, parallelism={"tensor": 2, "tensor_rules": rules})
        return {
            name: split.tensor_axis
            for name, split in plan.parallel.partitions.items()
            if not split.is_replicated
        }

    assert axes(**{"hidden": -1, "head/kernel": 0}) == {
        "hidden/kernel": 1,
        "hidden/bias": 0,
        "head/kernel": 0,
    }
    with pytest.raises(InputError, match=r"matches no parameter\. Did you mean 'hidden'"):
        axes(hiden=0)
    with pytest.raises(InputError, match=r"axis 1 of hidden/bias, which has the shape \[5\]"):
        axes(hidden=1)
    with pytest.raises(InputError, match="two different axes"):
        axes(**{"*/kernel": 0, "head/*": -1})


def test_under_fsdp_init_is_only_traced_and_each_device_makes_its_quarter():
    ran_on_values = []

    def init(rng):
        ran_on_values.append(not isinstance(rng, jax.core.Tracer))
        frozen = np.ones((48, 64), np.float32)
        return {"w": jax.random.normal(rng, (64, 48)), "frozen": frozen, "scalar": 2.0}

    task = Task(
        init=init,
        loss=lambda p, x: (x @ p["w"] @ p["frozen"]).mean() * p["scalar"],
        train_data={"x": np.ones((8, 64), np.float32)},
    )
    keys = {"optimizer": {"name": "adamw"}, "ema": 0.9, "freeze": ["frozen"]}
    state = trainer_for(task, jax.devices(), parallelism=FSDP, **keys).state

    assert ran_on_values == [False]
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.size >= 64 * 48]
    assert [leaf.addressable_data(0).size for leaf in large] == [64 * 48 // 4] * 5
    np.testing.assert_allclose(state.model["w"], init(jax.random.key(0))["w"], rtol=1e-6)


def test_a_loss_with_collectives_spans_the_batch_under_fsdp():
    def loss(params, x):
        everyones = jax.lax.all_gather(x @ params["w"], "data", tiled=True)
        return jax.nn.logsumexp(x @ params["w"] @ everyones.T, axis=1).mean()

    def whole_loss(params, batch):
        z = batch["x"] @ params["w"]
        return jax.nn.logsumexp(z @ z.T, axis=1).mean()

    params = {"w": mlp_params()["hidden"]["kernel"]}
    result = train(mlp_task(init=lambda rng: params, loss=loss), devices=4, parallelism=FSDP)
    batches = reference.shuffled_batches(examples(50), 8)
    reference.assert_matches(result, reference.train(params, whole_loss, batches, 4))


def test_an_init_that_leaves_an_array_aside_for_the_loss_is_really_run():
    aside = {}

    def init(rng):
        aside["scale"] = jnp.ones(())
        return {"w": jnp.ones(4)}

    data = {"x": np.ones((8, 4), np.float32)}
    task = Task(init, lambda params, x: (params["w"] * x * aside["scale"]).mean(), data)
    assert train(task, devices=2, parallelism=FSDP, steps=1).metrics["loss"] == 1
