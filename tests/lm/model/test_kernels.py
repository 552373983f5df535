import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.lm.model import kernels


def rms_norm(x):
    return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5)


CASES = {
    "widening matmul": (kernels.matmul, jnp.matmul, [(6, 4), (4, 9)]),
    "narrowing matmul": (kernels.matmul, jnp.matmul, [(6, 9), (9, 4)]),
    "gelu": (kernels.gelu, jax.nn.gelu, [(50,)]),
    "silu": (kernels.silu, jax.nn.silu, [(50,)]),
    "rms norm": (lambda x: kernels.normalize(x, False), rms_norm, [(2, 3, 8)]),
    "layer norm": (
        lambda x: kernels.normalize(x, True),
        lambda x: rms_norm(x - x.mean(-1, keepdims=True)),
        [(5, 8)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_has_the_value_and_gradient_of_its_plain_form(case):
    kernel, plain, shapes = CASES[case]
    random = np.random.default_rng(0)
    inputs = [random.normal(0.5, 2, shape).astype(np.float32) for shape in shapes]
    value, backward = jax.vjp(kernel, *inputs)
    expected, expected_backward = jax.vjp(plain, *inputs)
    grad = random.normal(size=value.shape).astype(np.float32)
    pairs = zip((value, *backward(grad)), (expected, *expected_backward(grad)), strict=True)
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("trained", [(1,), (2,), (1, 2), (0, 2)], ids=str)
def test_calls_of_one_jitted_layer_may_differ_in_what_is_frozen(trained):
    def gradient(product):
        layer = jax.jit(lambda x, kernel: product(x, kernel))
        return jax.grad(lambda x, first, second: layer(layer(x, first), second).sum(), trained)

    inputs = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
    found, wanted = (
        jax.jit(gradient(product))(*inputs) for product in (kernels.matmul, jnp.matmul)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
