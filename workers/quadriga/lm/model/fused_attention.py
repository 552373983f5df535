"""The fused attention kernels of GPUs and TPUs. They take the arguments of `attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn  # jax.nn takes no offsets.
from jax.sharding import PartitionSpec

from quadriga.train.parallel.mesh import TENSOR_AXIS

DOCUMENTS_AT_ONCE = 16
"""How many of a row's documents one call of cuDNN takes. Its scratch memory grows with this."""

_GENERATIONS_WITH_OFFSETS = (9, 10)
"""Hopper and the data centres' Blackwell, by compute capability."""
_SPLASH_BLOCKS = (128, 512)
_SPLASH_OUTPUT = "splash_output"

Kernel = Callable[..., jax.Array]


def fused_kernel(device: Any, dtype: Any, length: int, head_size: int) -> Kernel | None:
    if device.platform == "tpu" and length % _SPLASH_BLOCKS[0] == 0:
        return splash
    if device.platform == "gpu" and "cuda" in device.client.platform_version:
        generation = int(device.compute_capability.split(".")[0])
        fits = head_size % 8 == 0 and head_size <= (256 if generation == 9 else 128)
        if fits and generation >= 8 and dtype == jnp.bfloat16 and length % 2 == 0:
            return cudnn if generation in _GENERATIONS_WITH_OFFSETS else cudnn_with_mask
    return None


def keep_attention(primitive: Any, *operands: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that keeps a fused kernel's output and softmax statistics.

    They take about as much memory as a block's input, and spare the kernel a second run.
    """
    is_splash = jax.checkpoint_policies.save_only_these_names(_SPLASH_OUTPUT)
    is_cudnn = primitive is jax_cudnn._dot_product_attention_fwd_p_wrapper
    return bool(is_cudnn or is_splash(primitive, *operands, **params))


def split_by_heads(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """Gives each device along the tensor axis its own heads. XLA cannot split a fused kernel."""
    mesh = jax.sharding.get_abstract_mesh()
    if TENSOR_AXIS not in mesh.auto_axes:
        return kernel(q, k, v, segments)
    devices = mesh.shape[TENSOR_AXIS]
    divides = q.shape[1] % devices == 0
    if divides and k.shape[1] % devices:
        k, v = repeat_heads(math.lcm(k.shape[1], devices), k, v)
    heads = PartitionSpec(None, TENSOR_AXIS if divides else None)
    specs = (heads, heads, heads, PartitionSpec())
    # A fused kernel lowers only where every axis is manual, even a data axis of one device.
    axes = set(mesh.auto_axes)
    mapped = jax.shard_map(
        kernel, in_specs=specs, out_specs=heads, axis_names=axes, check_vma=False
    )
    mixed: jax.Array = mapped(q, k, v, segments)
    return mixed


def cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None = None
) -> jax.Array:
    """Runs NVIDIA's flash attention, which is told where documents start and skips the rest."""
    if segments is None:
        return cudnn_with_mask(q, k, v, None, window)
    if jax.__version_info__ < (0, 12):  # Its offsets are wrong for grouped queries (jax#39521).
        k, v = repeat_heads(q.shape[1], k, v)
    starts = segments[:, 1:] != segments[:, :-1]
    documents = jnp.pad(starts, ((0, 0), (1, 0))).cumsum(axis=1, dtype=jnp.int32)
    qkv = tuple(part.swapaxes(1, 2) for part in (q, k, v))
    return _by_offsets(window, qkv, documents).swapaxes(1, 2)


def cudnn_with_mask(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    window: int | None = None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """Keeps documents apart by a [position, position] mask, for GPUs that take no offsets."""
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    local = (window - 1, 0) if window else None
    if window and mask is not None:  # Before 9.10.2, cuDNN takes no window together with a mask.
        mask, local = mask & ~jnp.tri(q.shape[2], k=-window, dtype=bool), None
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, local_window_size=local, implementation=implementation
    )
    return mixed.swapaxes(1, 2)


def splash(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    window: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Runs Pallas's flash attention for TPUs or, with `interpret`, on any device."""
    # Imported here since Pallas is slow to load.
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    heads, length, size = q.shape[1:]
    # The forward kernel and the two backward ones all take the same blocks.
    names = [f"block_{axis}{kernel}" for axis in ("q", "kv") for kernel in ("", "_dkv", "_dq")]
    blocks: dict[str, Any] = dict.fromkeys(names, math.gcd(length, _SPLASH_BLOCKS[1]))
    shape = (length, length)
    mask = pallas.LocalMask(shape, (window - 1, 0), 0) if window else pallas.CausalMask(shape)
    kernel = pallas.make_splash_mha_single_device(
        pallas.MultiHeadMask([mask] * heads),
        block_sizes=pallas.BlockSizes(**blocks),
        residual_checkpoint_name=_SPLASH_OUTPUT,
        interpret=interpret,
    )
    documents = None if segments is None else pallas.SegmentIds(segments, segments)
    mixed: Any = jax.vmap(kernel)(q * size**-0.5, k, v, documents)
    return jnp.asarray(mixed)


def repeat_heads(heads: int, *parts: jax.Array) -> list[jax.Array]:
    return [part.repeat(heads // part.shape[1], axis=1) for part in parts]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_offsets(window: int | None, qkv: tuple[jax.Array, ...], documents: jax.Array) -> jax.Array:
    """Takes [batch, position, head, feature], and `documents` numbered from 0 in each row.

    A row may hold any number of documents, and cuDNN takes a fixed number. So a loop, which most
    batches never enter, takes the further groups of them.
    """
    return _by_offsets_forward(window, qkv, documents)[0]


def _by_offsets_forward(
    window: int | None, qkv: tuple[jax.Array, ...], documents: jax.Array
) -> tuple[jax.Array, Any]:
    attend = functools.partial(_one_group, documents=documents, window=window)
    first, backward = jax.vjp(lambda qkv: attend(qkv, 0), qkv)
    mixed = _with_later_groups(first, lambda group: attend(qkv, group), documents)
    return mixed, (backward, qkv, documents)


def _by_offsets_backward(window: int | None, saved: Any, grad: jax.Array) -> tuple[Any, None]:
    backward, qkv, documents = saved

    def of_group(group: jax.Array) -> Any:
        return jax.vjp(lambda qkv: _one_group(qkv, group, documents, window), qkv)[1](grad)

    return _with_later_groups(backward(grad), of_group, documents)[0], None


_by_offsets.defvjp(_by_offsets_forward, _by_offsets_backward)


def _with_later_groups(first: Any, of_group: Callable[[Any], Any], documents: jax.Array) -> Any:
    """Gives each position the results of its own group."""
    groups = (documents // DOCUMENTS_AT_ONCE)[:, :, None, None]

    def add(group: jax.Array, results: Any) -> Any:
        return jax.tree.map(
            lambda *both: jnp.where(groups == group, *both), of_group(group), results
        )

    return jax.lax.fori_loop(1, groups.max() + 1, add, first)


def _one_group(
    qkv: tuple[jax.Array, ...], group: Any, documents: jax.Array, window: int | None
) -> jax.Array:
    """Attends within one group of each row's documents. cuDNN writes no other position."""
    numbers = group * DOCUMENTS_AT_ONCE + jnp.arange(DOCUMENTS_AT_ONCE + 1)
    starts = (documents[:, None] < numbers[:, None]).sum(axis=-1, dtype=jnp.int32)
    sizes = jnp.diff(starts, append=starts[:, -1:])
    # JAX wants -1 for no document, and one more offset than there are lengths.
    lengths, offsets = jnp.where(sizes > 0, sizes, -1)[:, :-1], jnp.where(sizes > 0, starts, -1)
    q, k, v = qkv
    mixed: jax.Array = jax_cudnn.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=jax_cudnn.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )
    return mixed
