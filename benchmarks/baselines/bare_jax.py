"""The gpt2 recipe as a hand-tuned JAX loop, with no metrics, guards or checkpoints.

It has Quadriga's kernels, gradient buckets and compiler option, so the difference is the service.
"""

import importlib.util
import math
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.baselines.common import RECIPE, SIZES, Size, batch, gpt_parser, read_tokens, tell


def init(vocabulary_size: int, size: Size) -> dict[str, Any]:
    random, width = np.random.default_rng(0), size.width

    def normal(*shape: int, deviation: float = 0.02) -> np.ndarray:
        return random.normal(0, deviation, shape).astype(np.float32)

    def dense(inputs: int, outputs: int, deviation: float = 0.02) -> tuple[np.ndarray, ...]:
        return normal(inputs, outputs, deviation=deviation), np.zeros(outputs, np.float32)

    def norm() -> tuple[np.ndarray, ...]:
        return np.ones(width, np.float32), np.zeros(width, np.float32)

    small = 0.02 / math.sqrt(2 * size.layers)
    blocks = [
        {
            "norm1": norm(),
            "qkv": dense(width, 3 * width),
            "out": dense(width, width, small),
            "norm2": norm(),
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width, small),
        }
        for _ in range(size.layers)
    ]
    embeddings = {"embed": normal(vocabulary_size, width), "position": normal(size.context, width)}
    return embeddings | {"blocks": blocks, "norm": norm()}


class Kernels(NamedTuple):
    matmul: Callable[..., Any]
    gelu: Callable[..., Any]
    normalize: Callable[..., Any]
    attention: Callable[..., Any]
    loss: Callable[..., Any]


def plain_attention(*parts: jax.Array) -> jax.Array:
    context, size = parts[0].shape[2:]
    q, k, v = (part.reshape(-1, context, size) for part in parts)
    scores = jnp.where(np.tri(context, dtype=bool), q @ k.mT * size**-0.5, -1e30)
    return (jax.nn.softmax(scores) @ v).reshape(parts[0].shape)


def plain_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, targets))


def borrowed(name: str) -> dict[str, Any]:
    """Loads one module without its package, whose imports would add to this script's start."""
    path = Path(__file__).parents[2] / "workers" / f"{name.replace('.', '/')}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def best_kernels(size: Size) -> Kernels:
    borrowed("quadriga.train.core.row_major")  # The kernels import it.
    found = borrowed("quadriga.lm.model.kernels")
    matmul = found["matmul"]
    shared = matmul, found["gelu"], lambda x: found["normalize"](x, True)
    if size == RECIPE:
        return Kernels(*shared, plain_attention, lambda x, w, y: plain_loss(matmul(x, w), y))
    from quadriga.lm.model.attention import attention
    from quadriga.lm.model.cross_entropy import cross_entropy

    return Kernels(
        *shared,
        lambda q, k, v: attention(q, k, v, None),
        lambda x, w, y: cross_entropy(x, w, y, jnp.full(y.shape, 1 / len(y))),
    )


def loss(params: Any, rows: jax.Array, size: Size, kernels: Kernels, dtype: Any) -> jax.Array:
    def norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
        return (kernels.normalize(x) * scale + bias).astype(dtype)

    def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> Any:
        return (kernels.matmul(x, kernel.astype(dtype)) + bias).astype(dtype)

    def attend(qkv: jax.Array) -> Any:
        shape = (len(rows), size.context, size.heads, -1)
        parts = (part.reshape(shape).swapaxes(1, 2) for part in jnp.split(qkv, 3, axis=-1))
        return kernels.attention(*parts).swapaxes(1, 2).reshape(-1, size.width)

    x = (params["embed"][rows[:, :-1]] + params["position"]).reshape(-1, size.width).astype(dtype)
    for block in params["blocks"]:
        x += dense(attend(dense(norm(x, *block["norm1"]), *block["qkv"])), *block["out"])
        x += dense(kernels.gelu(dense(norm(x, *block["norm2"]), *block["up"])), *block["down"])
    head = params["embed"].astype(dtype).T
    return jnp.asarray(kernels.loss(norm(x, *params["norm"]), head, rows[:, 1:].ravel()))


def recipe_optimizer(schedule: optax.Schedule) -> optax.GradientTransformation:
    def matrices(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim == 2, params)

    adamw = optax.adamw(schedule, b2=0.99, weight_decay=0.1, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def prepare(
    params: Any, size: Size = RECIPE, dtype: Any = jnp.float32, optimizer: Any = None
) -> tuple[Callable[[Any, np.ndarray], tuple[Any, Any]], Any]:
    """The compiled step over all devices, and its first state."""
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 2000, 1e-4)
    optimizer = optimizer or recipe_optimizer(schedule)
    kernels = best_kernels(size)
    bucketed = borrowed("quadriga.train.parallel.bucketing")["bucketed"]

    def step(state: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        params, optimizer_state = state
        value, grads = jax.value_and_grad(loss)(params, rows, size, kernels, dtype)
        grads = bucketed(lambda grads: jax.lax.pmean(grads, "data"), grads)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), value

    mesh = Mesh(np.array(jax.devices()), ("data",))
    whole, split = PartitionSpec(), PartitionSpec("data")
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False
    )
    first = jax.jit(lambda p: (p, optimizer.init(p)), out_shardings=NamedSharding(mesh, whole))
    options = {"xla_cpu_copy_insertion_use_region_analysis": True}
    return jax.jit(mapped, donate_argnums=0, compiler_options=options), first(params)


def main() -> None:
    parser = gpt_parser(__doc__)
    parser.add_argument("--cpu-devices", type=int)
    parser.add_argument("--compile-cache", required=True)
    options = parser.parse_args()
    if options.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    jax.config.update("jax_compilation_cache_dir", options.compile_cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    tokens, size = read_tokens(options.data), SIZES[options.size]
    dtype = jnp.bfloat16 if options.bfloat16 else jnp.float32
    step, state = prepare(init(int(tokens.max()) + 1, size), size, dtype)
    running: deque[tuple[int, jax.Array]] = deque()
    for number in range(1, options.steps + 1):
        state, value = step(state, batch(tokens, number, size))
        running.append((number, value))
        while len(running) > (2 if 1 < number < options.steps else 0):
            done, value = running.popleft()
            tell(done, loss=float(value))


if __name__ == "__main__":
    main()
