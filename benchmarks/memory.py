"""Memory on each device, by XLA's own count of steps that are compiled and not run."""

import functools
import json
import math
import operator
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax

from benchmarks.baselines import bare_jax
from benchmarks.baselines.common import SIZES
from benchmarks.live_arrays import peak_bytes
from benchmarks.marks import Result
from benchmarks.tasks import LLAMA_8B, chat_model, language_model
from quadriga.agent.attempts.environment import GPU_MEMORY_SHARE
from quadriga.lm.model.config import LoraConfig, TransformerConfig
from quadriga.train.core.gang import Gang
from quadriga.train.parallel.footprint import Footprint, footprint_of
from quadriga.train.planning.plan import make_plan
from quadriga.train.planning.state import initial_state, with_narrow_frozen
from quadriga.train.run.runtime import use_cpu_devices
from quadriga.train.step.trainer import Trainer, gradient_function
from quadriga.wire.jobs.spec import parse_spec
from tests.support.training.accelerators import gpu, pretending

FSDP = {"strategy": "fsdp"}
GPUS = {"RTX 4090": ("8.9", 24), "H100": ("9.0", 80)}
"""The compute capability, and the memory in GiB."""
GPT2 = {"architecture": "gpt2", "vocabulary_size": 50_257, "layers": 12, "heads": 12, "width": 768}


def trainer_for(model: dict[str, Any], devices: Sequence[Any], **keys: Any) -> Trainer:
    spec = parse_spec({"task": "lm", "steps": 1, "resources": {"devices": len(devices)}} | keys)
    planned = make_plan(language_model(**model), spec, len(devices), needs_values=False)
    return Trainer(*planned, devices)


def state_share() -> Result:
    """Of a state that really lies on the devices."""
    devices = jax.devices()[:8]
    model = {"architecture": "gpt2", "vocabulary_size": 65}
    trainer = trainer_for(model, devices, batch_size=8, parallelism=FSDP)
    trainer.start(Gang(devices))
    leaves = jax.tree.leaves(trainer.state)
    fullest = max(sum(leaf.addressable_data(i).nbytes for leaf in leaves) for i in range(8))
    shapes = jax.tree.leaves(trainer.placement.shapes)
    whole = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in shapes)
    detail = f"{fullest:,} of {whole:,} bytes, 0.8M GPT with AdamW"
    return Result(
        "state on one of 8 devices under fsdp, in eighths", 8 * fullest / whole, "≤", 1.1, detail
    )


def peak_of_gpt2() -> Result:
    trainer = trainer_for(GPT2 | {"context": 1024}, jax.devices()[:1], batch_size=8)
    ours, naive = footprint_of(trainer.lower_ahead().compile()).total, _naive_gpt2().total
    detail = f"{ours / 1e9:.2f} GB against {naive / 1e9:.2f} GB, both in float32"
    return Result("peak of GPT-2 124M against the naive step", ours / naive, "≤", 1 / 3, detail)


def _naive_gpt2() -> Footprint:
    """Whole scores, whole logits and plain automatic differentiation, with its state donated."""
    size, optimizer = SIZES["124M"]._replace(batch=8), optax.adamw(1e-3)
    kernels = bare_jax.Kernels(
        operator.matmul,
        jax.nn.gelu,
        jax.nn.standardize,
        bare_jax.plain_attention,
        lambda x, kernel, targets: bare_jax.plain_loss(x @ kernel, targets),
    )

    def step(state: Any, rows: jax.Array) -> Any:
        grads = jax.grad(bare_jax.loss)(state[0], rows, size, kernels, jnp.float32)
        updates, optimizer_state = optimizer.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), optimizer_state

    params = bare_jax.init(50_257, size)
    state = jax.eval_shape(lambda params: (params, optimizer.init(params)), params)
    rows = jax.ShapeDtypeStruct((size.batch, size.context + 1), jnp.int32)
    return footprint_of(jax.jit(step, donate_argnums=0).lower(state, rows).compile())


def lora_8b(gpu_name: str, mark: float | None, remat: bool | None = None, **keys: Any) -> Result:
    """An estimate, since XLA's CPU backend widens bfloat16 and has no fused attention."""
    capability, gibibytes = GPUS[gpu_name]
    device = gpu(capability)
    device.memory_stats = lambda: {"bytes_limit": float(GPU_MEMORY_SHARE) * gibibytes * 2**30}
    config = TransformerConfig(lora=LoraConfig(), context=4096, remat=remat, **LLAMA_8B)
    spec = parse_spec({"task": "lm", "steps": 1, "batch_size": 1, **keys})
    with pretending(device), mock.patch.object(jax, "local_devices", lambda: [device]):
        plan, initial = make_plan(chat_model(config), spec, 1, needs_values=False)
        state = jax.eval_shape(functools.partial(initial_state, plan.update_rule), initial.leaves)
        base = {n: x.update(dtype=jnp.bfloat16) for n, x in state.model.items()}
        state = with_narrow_frozen(plan.update_rule, state, base)
        step = jax.make_jaxpr(gradient_function(plan))(state.model, plan.data.sample, 0, 0)
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    settings = [f"precision: {spec.precision}"] * bool(spec.precision) + ["remat"] * bool(remat)
    detail = f"{held / 1e9:.1f} GB of it is state; {', '.join(settings) or 'all defaults'}"
    total = (held + peak_bytes(step)) / 1e9
    return Result(f"LoRA on 8B on an {gpu_name}, estimated GB", total, "≤", mark, detail)


def llama_8b() -> Result:
    model = LLAMA_8B | {"context": 8192, "scan": True, "remat": True}
    keys = {"batch_size": 64, "parallelism": FSDP, "precision": "bfloat16"}
    trainer = trainer_for(model, jax.devices(), **keys)
    needed = footprint_of(trainer.lower_ahead().compile())
    count = sum(math.prod(split.shape) for split in trainer.plan.parallel.partitions.values())
    detail = f"{count / 1e9:.2f}B parameters; {needed.arguments / 1e9:.1f} GB of it is state"
    return Result("8B llama on 64 devices, GB on each", needed.total / 1e9, "≤", 24, detail)


if __name__ == "__main__":
    use_cpu_devices(64)
    for section in (state_share, peak_of_gpt2, llama_8b):
        print(json.dumps(section()), flush=True)
    for result in (
        lora_8b("RTX 4090", 24),
        lora_8b("RTX 4090", 24, precision="bfloat16"),
        lora_8b("H100", 24, remat=True, precision="bfloat16"),
        lora_8b("H100", None, precision="bfloat16"),  # It has room to keep every activation.
    ):
        print(json.dumps(result), flush=True)
