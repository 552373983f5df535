import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from quadriga.lm.model import attention, fused_attention
from quadriga.lm.model.tiled_attention import tiled
from tests.support.language_models import assert_trees_close
from tests.support.training.accelerators import gpu

splash = functools.partial(fused_attention.splash, interpret=True)
KERNELS = {
    "whole": (attention.whole, 9),
    "blocked": (attention.blocked, 150),
    "tiled": (tiled, 150),
    "cudnn's mask": (functools.partial(fused_attention.cudnn_with_mask, implementation="xla"), 10),
    "splash": (splash, 384),
}


def by_definition(q, k, v, segments, window=None):
    length, group = q.shape[2], q.shape[1] // k.shape[1]
    shared = np.arange(q.shape[1]) // group
    ages = np.subtract.outer(np.arange(length), np.arange(length))
    visible = (ages >= 0) & (ages < (window or length))
    if segments is not None:
        visible = visible & (segments[:, None, :, None] == segments[:, None, None, :])
    scores = jnp.einsum("bhqf,bhkf->bhqk", q, k[:, shared]) / np.sqrt(q.shape[3])
    return jnp.einsum("bhqk,bhkf->bhqf", jax.nn.softmax(scores, where=visible), v[:, shared])


def assert_attends_by_definition(kernel, length, packed, heads=4, kv_heads=2, **window):
    rng = np.random.default_rng(0)
    q, grad = np.float32(rng.normal(size=(2, 2, heads, length, 8)))
    k, v = np.float32(rng.normal(size=(2, 2, kv_heads, length, 8)))
    segments = np.int32(np.sort(rng.integers(0, 3, (2, length)))) if packed else None

    def value_and_gradients(function, q, k, v, segments):
        value, backward = jax.vjp(lambda *parts: function(*parts, segments, **window), q, k, v)
        return value, backward(grad)

    run = jax.jit(value_and_gradients, static_argnums=0)
    assert_trees_close(run(kernel, q, k, v, segments), run(by_definition, q, k, v, segments), 1e-4)


@pytest.mark.parametrize("packed", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_has_the_values_and_gradients_of_the_definition(name, packed):
    assert_attends_by_definition(*KERNELS[name], packed)


@pytest.mark.parametrize("packed", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "splash" else n for n in KERNELS]
)
def test_a_kernel_keeps_to_a_sliding_window(name, packed):
    kernel, length = KERNELS[name]
    assert_attends_by_definition(kernel, length, packed, window=length // 7 + 1)


@pytest.mark.parametrize("kernel", [tiled, attention.blocked])
def test_keys_far_outside_the_window_are_never_read(kernel):
    q, k, v = np.float32(np.random.default_rng(0).normal(size=(3, 1, 1, 192, 8)))
    v[:, :, :64] = np.nan
    found = jax.jit(functools.partial(kernel, window=65))(q, k, v, None)
    assert np.isfinite(found[:, :, 128:]).all()


def test_tiles_of_other_documents_are_never_read():
    q, k, v = np.float32(np.random.default_rng(0).normal(size=(3, 1, 1, 256, 8)))
    segments = np.int32([[0] * 70 + [1] * 122 + [2] * 64])
    wanted = np.array(jax.jit(by_definition)(q, k, v, segments))
    v[:, :, :64] = v[:, :, 192:] = np.nan  # A weight of 0 would not hide these.
    found = jax.jit(tiled)(q, k, v, segments)
    np.testing.assert_allclose(found[:, :, 128:192], wanted[:, :, 128:192], atol=1e-5)


def test_tiles_can_be_mapped_over_rows_whose_documents_differ():
    def row_by_row(*parts):
        return jax.vmap(tiled)(*(part[:, None] for part in parts))[:, 0]

    assert_attends_by_definition(row_by_row, 200, True)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (4, 1), (3, 3)])
def test_splash_runs_under_a_tensor_axis_whether_or_not_it_divides_the_heads(heads, kv_heads):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "tensor"))
    rows = PartitionSpec("data")
    kernel = jax.shard_map(
        functools.partial(fused_attention.split_by_heads, splash),
        mesh=mesh,
        in_specs=rows,
        out_specs=rows,
        axis_names={"data"},
        check_vma=False,
    )
    assert_attends_by_definition(kernel, 128, True, heads, kv_heads)


def test_splash_is_a_program_that_a_tpu_accepts():
    q = jax.ShapeDtypeStruct((2, 4, 1024, 64), jnp.bfloat16)
    k = jax.ShapeDtypeStruct((2, 2, 1024, 64), jnp.bfloat16)
    gradient = jax.grad(lambda *parts: jnp.float32(fused_attention.splash(*parts)).sum(), (0, 1, 2))
    traced = jax.jit(gradient).trace(q, k, k, jax.ShapeDtypeStruct((2, 1024), jnp.int32))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("device", "dtype", "length", "head_size", "expected"),
    [
        (gpu("9.0"), "bfloat16", 1024, 256, "cudnn"),
        (gpu("8.0"), "bfloat16", 1024, 64, "cudnn_with_mask"),
        (gpu("12.0"), "bfloat16", 1024, 64, "cudnn_with_mask"),
        (gpu("8.0"), "bfloat16", 1024, 256, "blocked"),
        (gpu("7.5"), "bfloat16", 1024, 64, "blocked"),
        (gpu("9.0"), "float32", 1024, 64, "blocked"),
        (gpu("9.0"), "bfloat16", 1024, 20, "blocked"),
        (gpu("9.0"), "bfloat16", 1023, 64, "blocked"),
        (gpu("gfx942", "rocm 6.4"), "bfloat16", 1024, 64, "blocked"),
        (SimpleNamespace(platform="tpu"), "float32", 1024, 64, "splash"),
        (SimpleNamespace(platform="tpu"), "bfloat16", 64, 64, "whole"),
        (SimpleNamespace(platform="cpu"), "bfloat16", 1024, 64, "tiled"),
    ],
)
def test_a_fused_kernel_is_chosen_only_where_it_can_run(device, dtype, length, head_size, expected):
    chosen = attention.choose_kernel(device, jnp.dtype(dtype), length, head_size, is_packed=True)
    assert chosen.__name__ == expected


def test_rows_of_one_text_get_larger_products_than_tiles():
    cpu = SimpleNamespace(platform="cpu")
    assert attention.choose_kernel(cpu, jnp.float32, 1024, 64, is_packed=False) is attention.blocked
