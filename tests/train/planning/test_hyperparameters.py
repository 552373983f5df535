import jax
import numpy as np
import optax
import pytest

from quadriga.train.core.keys import init_key
from quadriga.train.planning.hyperparameters import hyperparameters_of, pack, unpack
from quadriga.wire.jobs.spec import JobSpec, OptimizerSpec


def packed(**keys):
    return pack(hyperparameters_of(JobSpec(task="lm", batch_size=1, **keys)))


@pytest.mark.parametrize("x64", [False, True])
def test_a_seed_gives_the_same_key_as_an_input(x64):
    seed = 2**32 - 5
    with jax.enable_x64(x64):
        found = jax.jit(lambda given: init_key(unpack(given).seed))(packed(seed=seed))
        assert found == jax.random.key(seed)


@pytest.mark.parametrize(
    ("x64", "dtype", "rtol"),
    [(False, np.float32, 3e-7), (True, np.float32, 3e-7), (True, np.float64, 1e-14)],
)
def test_decay_rates_keep_the_digits_and_the_types_that_python_floats_give(x64, dtype, rtol):
    def second_moment(b1, b2):
        adam, grad = optax.scale_by_adam(b1, b2), np.full(1, 3, dtype)
        return adam.update(grad, adam.init(grad))[1].nu

    with jax.enable_x64(x64):
        given = packed(optimizer=OptimizerSpec(b2=0.9999))
        found = jax.jit(lambda given: second_moment(unpack(given).b1, unpack(given).b2))(given)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, 9 * (1 - 0.9999), rtol=rtol)
