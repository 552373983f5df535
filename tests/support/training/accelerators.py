"""Lets a test trace and lower for a GPU or a TPU on CPU devices, and run cuDNN's calls there."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.interpreters import mlir

from quadriga.lm.model import attention

TPU = SimpleNamespace(platform="tpu")


def gpu(capability, runtime="cuda 12090"):
    client = SimpleNamespace(platform_version=runtime)
    return SimpleNamespace(platform="gpu", compute_capability=capability, client=client)


@contextlib.contextmanager
def pretending(device):
    """Quadriga makes the choices that it would make for `device`. JAX itself is not misled."""
    choose = attention.choose_kernel
    with (
        mock.patch.object(jax, "default_backend", lambda: device.platform),
        mock.patch.object(attention, "choose_kernel", lambda _, *rest: choose(device, *rest)),
        mock.patch.object(jax_cudnn, "check_cudnn_version", lambda: 92900),
        mock.patch.object(jax_cudnn, "check_compute_capability", lambda _: True),
        # This keys JAX's caches, so that no other test gets a function that was traced here.
        _platform(device.platform),
    ):
        yield


_platform = jax.make_user_context("cpu")


def _packed(q, k, v, lengths, q_offsets, kv_offsets, params):
    """cuDNN's ragged attention: sequence i starts at element `offsets[i]` of the whole array.

    Returns the result, and which positions belong to a sequence.
    """
    lengths, places = lengths.ravel()[:, None], jnp.arange(q.shape[1])

    def sequences(x, offsets):
        first = offsets.ravel()[: len(lengths), None] // (x.shape[2] * x.shape[3])
        rows = jnp.where(places < lengths, first + places, 2**30)
        return rows, jnp.float32(x).reshape(-1, *x.shape[2:]).at[rows].get(
            mode="fill", fill_value=0
        )

    rows, queries = sequences(q, q_offsets)
    (_, keys), (_, values) = sequences(k, kv_offsets), sequences(v, kv_offsets)
    window = params["sliding_window_length"]  # It counts the query's own position.
    options = {"scale": params["scale"], "local_window_size": window and (window - 1, 0)}
    mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True, **options)
    flat = jnp.zeros(q.shape).reshape(-1, *q.shape[2:]).at[rows].set(mixed)
    is_written = jnp.zeros(len(flat), bool).at[rows].set(True).reshape(*q.shape[:2], 1, 1)
    return flat.reshape(q.shape).astype(q.dtype), is_written


def _forward(q, k, v, _bias, lengths, _kv_lengths, q_offsets, kv_offsets, *_, **params):
    assert params["mask_type"] is jax_cudnn.MaskType.PADDING_CAUSAL
    mixed, is_written = _packed(q, k, v, lengths, q_offsets, kv_offsets, params)
    statistics = jnp.zeros((lengths.size, q.shape[2], q.shape[1]))
    return [jnp.where(is_written, mixed, jnp.nan), statistics][: 1 + params["is_training"]]


def _backward(q, k, v, _bias, lengths, _kv_lengths, q_offsets, kv_offsets, *rest, **params):
    layout = {"lengths": lengths, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    attend = functools.partial(_packed, **layout, params=params)
    _, backward, is_written = jax.vjp(attend, q, k, v, has_aux=True)
    return [jnp.where(is_written, grad, jnp.nan) for grad in backward(rest[-1])]


# Only the custom calls are stood in for, so JAX's own arithmetic on the offsets is tested too.
# What cuDNN would leave unwritten is NaN.
mlir.register_lowering(jax_cudnn._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(jax_cudnn._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")
