"""Trains LoRA on a random base of Llama 3 8B's shape, and prints its speed and memory."""

import argparse
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.tasks import LLAMA_8B
from quadriga.lm.model.config import LoraConfig, TransformerConfig
from quadriga.lm.model.lora import Adapter, base_globs
from quadriga.lm.model.transformer import Transformer, leaf_shapes
from quadriga.lm.task import loss
from quadriga.train import Task
from quadriga.train.core.gang import Gang
from quadriga.train.parallel.footprint import footprint_of
from quadriga.train.planning.plan import make_plan
from quadriga.train.step.trainer import StepInput, Trainer
from quadriga.wire.jobs.spec import parse_spec

TINY = {"vocabulary_size": 512, "layers": 2, "heads": 4, "kv_heads": 2}
TINY |= {"width": 64, "mlp_width": 192}
WARM_UP_STEPS, STEPS = 3, 15


def random_base(config: TransformerConfig) -> Task:
    def init(key: jax.Array) -> Transformer:
        def is_adapter(node: object) -> bool:
            return isinstance(node, Adapter)

        return jax.tree.map(
            lambda node: node if is_adapter(node) else node.astype(jnp.bfloat16),
            Transformer(config, nnx.Rngs(key)),
            is_leaf=is_adapter,
        )

    ids = np.random.default_rng(0).zipf(1.2, (64, config.context + 1)) % config.vocabulary_size
    rows = {"tokens": ids[:, :-1], "targets": ids[:, 1:], "mask": np.ones(ids[:, 1:].shape, bool)}
    # With `weights`, init runs under jit, so the base is never whole in float32.
    return Task(init, loss, rows, freeze=base_globs(leaf_shapes(config)), weights=lambda: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--remat", action="store_true")
    options = parser.parse_args()
    sizes, devices = LLAMA_8B | (TINY if options.rehearse else {"context": 4096}), jax.devices()[:1]
    config = TransformerConfig(lora=LoraConfig(), scan=True, remat=options.remat, **sizes)
    keys = {"task": "lm", "steps": STEPS, "batch_size": 1, "precision": "bfloat16"}
    trainer = Trainer(*make_plan(random_base(config), parse_spec(keys), 1), devices)
    step = trainer.lower_ahead().compile()
    trainer.start(Gang(devices))
    batches = trainer.batches(range(1, WARM_UP_STEPS + STEPS + 1))

    def seconds_for(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            inputs = StepInput(trainer.mesh.shard(next(batches).result()), trainer.hyperparameters)
            trainer.state, *_ = step(trainer.state, inputs)
        jax.block_until_ready(trainer.state)
        return time.perf_counter() - began

    seconds_for(WARM_UP_STEPS)
    rate = STEPS * config.context / seconds_for(STEPS)
    assert not trainer.state.monitor.skipped_steps, "A step was not finite."
    print(json.dumps({"tokens_per_second": rate, "bytes": footprint_of(step).total}))


if __name__ == "__main__":
    main()
