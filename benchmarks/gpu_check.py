"""Names this host's device, and compares its attention kernel with the plain form."""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.baselines.common import SIZES
from quadriga.lm.model import attention
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.fused_attention import DOCUMENTS_AT_ONCE, Kernel
from quadriga.train.analysis.flops import PEAK_FLOPS_PER_SECOND


def attention_error(
    kernel: Kernel, shape: tuple[int, ...], kv_heads: int, segments: Any, window: int | None = None
) -> float:
    """The largest error in the result or a gradient, as a share of that array's largest value."""
    q, k, v, direction = jax.random.normal(jax.random.key(0), (4, *shape), jnp.bfloat16)
    inputs = q, k[:, :kv_heads], v[:, :kv_heads]

    def with_gradients(kernel: Kernel, dtype: Any, *arrays: Any) -> list[jax.Array]:
        inputs, direction, segments = arrays
        mixed, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, window), *map(dtype, inputs))
        return [mixed, *backward(dtype(direction))]

    run = jax.jit(with_gradients, static_argnums=(0, 1))
    with jax.default_matmul_precision("highest"):
        wanted = run(attention.whole, jnp.float32, inputs, direction, segments)
    found = run(kernel, jnp.bfloat16, inputs, direction, segments)
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(found, wanted, strict=True)]
    return float(jnp.max(jnp.array(errors)))


def attention_errors(kernel: Kernel, shape: tuple[int, ...]) -> dict[str, float]:
    heads, places = shape[1], jnp.arange(shape[2])
    few = jnp.stack([places // 101, (places > 0) * 1])
    # More than cuDNN takes in one call.
    many = jnp.stack([places // 101, places // (shape[2] // (3 * DOCUMENTS_AT_ONCE))])
    cases: dict[str, tuple[Any, ...]] = {
        "one text": (heads, None),
        "documents": (heads, few),
        "documents, grouped queries": (heads // 2, few),
        "many documents, grouped queries": (heads // 2, many),
        "one text, sliding window": (heads, None, 17),
        "documents, sliding window": (heads // 2, few, 17),
    }
    return {name: attention_error(kernel, shape, *case) for name, case in cases.items()}


def main() -> None:
    size, device = SIZES[sys.argv[1]], jax.devices()[0]
    shape = (2, size.heads, size.context, size.width // size.heads)
    kernel = attention.choose_kernel(device, jnp.bfloat16, size.context, shape[3], True)
    dimensions = {k: v for k, v in size._asdict().items() if k != "batch"}
    config = TransformerConfig(vocabulary_size=50_304, architecture="gpt2", **dimensions)
    report = {
        "kind": device.device_kind,
        "peak_flops_per_second": PEAK_FLOPS_PER_SECOND.get(device.device_kind),
        "flops_per_token": config.flops_per_token,
        "kernel": kernel.__name__,
        "attention_errors": attention_errors(kernel, shape),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
