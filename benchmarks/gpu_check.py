"""Names this host's device, and compares its attention kernel with the plain form."""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.baselines.common import SIZES
from quadriga.lm.model import attention
from quadriga.lm.model.config import TransformerConfig
from quadriga.train.analysis.flops import PEAK_FLOPS_PER_SECOND


def attention_error(kernel: attention.Kernel, shape: tuple[int, ...]) -> float:
    *inputs, direction = jax.random.normal(jax.random.key(0), (4, *shape), jnp.bfloat16)

    def with_gradients(kernel: attention.Kernel, dtype: Any, segments: Any) -> list[jax.Array]:
        mixed, backward = jax.vjp(lambda *x: kernel(*x, segments), *map(dtype, inputs))
        return [mixed, *backward(dtype(direction))]

    run, errors = jax.jit(with_gradients, static_argnums=(0, 1)), []
    for segments in (None, jnp.tile(jnp.arange(shape[2]) // 100, (shape[0], 1))):
        with jax.default_matmul_precision("highest"):
            wanted = run(attention.whole, jnp.float32, segments)
        found = run(kernel, jnp.bfloat16, segments)
        errors += [abs(a - b).max() / abs(b).max() for a, b in zip(found, wanted, strict=True)]
    return float(jnp.max(jnp.array(errors)))


def main() -> None:
    size, device = SIZES[sys.argv[1]], jax.devices()[0]
    shape = (2, size.heads, size.context, size.width // size.heads)
    kernel = attention.choose_kernel(device, jnp.bfloat16, *shape[2:])
    dimensions = {k: v for k, v in size._asdict().items() if k != "batch"}
    config = TransformerConfig(vocabulary_size=50_304, architecture="gpt2", **dimensions)
    report = {
        "kind": device.device_kind,
        "peak_flops_per_second": PEAK_FLOPS_PER_SECOND.get(device.device_kind),
        "flops_per_token": config.flops_per_token,
        "kernel": kernel.__name__,
        "attention_error": attention_error(kernel, shape),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
