import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from quadriga.train import layer_norms, tree_norm
from quadriga.train.core.tree_paths import MAX_LAYERS, group_by_layer


def test_leaves_of_one_two_and_two_have_the_norm_three():
    assert tree_norm({"a": 1.0, "b": (jnp.array([2.0]), [np.float32(2)])}) == 3


def test_float16_does_not_overflow():
    assert tree_norm(jnp.array([300, 400], jnp.float16)) == 500


def test_integers_keys_and_empty_parts_add_nothing():
    others = [jnp.arange(5), jax.random.key(0), None, (), "relu", jnp.zeros((0, 3))]
    assert tree_norm([jnp.array([3.0, 4.0]), *others]) == 5
    assert tree_norm({}) == 0
    assert layer_norms({}) == {}


def test_a_layer_is_the_module_that_holds_the_leaves():
    linen = {"params": {"Dense_0": {"kernel": 3.0, "bias": 4.0}, "temperature": 2.0}}
    assert jax.jit(layer_norms)(linen) == {"Dense_0": 5, "temperature": 2}
    assert layer_norms([(3.0, 4.0), (), (1.0, 0.0)]) == {"0": 5, "2": 1}


def test_the_layers_of_an_nnx_gradient_are_named_by_their_attributes():
    model = nnx.Dict(head=nnx.Linear(2, 4, rngs=nnx.Rngs(0)))
    grads = nnx.grad(lambda model: model["head"](jnp.zeros(2)).sum())(model)
    assert layer_norms(grads) == {"head": 2}


@pytest.mark.parametrize(
    "names",
    [
        [f"w{i}" for i in range(5000)],
        [f"blocks/{i}/mlp/kernel" for i in range(3000)],
        [f"blocks/{i}/experts/{j}/kernel" for i in range(40) for j in range(100)],
        ["embed/table", *(f"{part}/{i}/w" for part in ("down", "up") for i in range(2000))],
    ],
    ids=["flat", "deep", "experts", "two stacks"],
)
def test_thousands_of_leaves_fall_into_a_useful_number_of_layers_each_leaf_once(names):
    layers = group_by_layer(names)
    assert MAX_LAYERS // 2 < len(layers) <= MAX_LAYERS
    assert sorted(leaf for leaves in layers.values() for leaf in leaves) == sorted(names)


def test_a_model_with_too_many_modules_is_reported_block_by_block_in_natural_order():
    names = [f"blocks/{i}/{module}/kernel" for i in range(12) for module in "abcdefgh"]
    assert list(group_by_layer(names)) == [f"blocks/{i}" for i in range(12)]
