"""Gives a baseline a job's first weights and rows, so that no loss differs by a seed's luck."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from quadriga.train.data.loader import DataLoader
from quadriga.train.planning.plan import make_plan
from quadriga.train.run.task_loader import load_task
from quadriga.wire.jobs.spec import JobSpec

# The layers of a block in `bare_jax`, and in the gpt2 recipe.
_LAYERS = {
    "norm1": "attention_norm",
    "qkv": "attention/qkv",
    "out": "attention/out",
    "norm2": "mlp_norm",
    "up": "mlp/up",
    "down": "mlp/down",
}


def write_inputs(spec: JobSpec, path: Path) -> None:
    plan, initial = make_plan(load_task(spec), spec, devices=1)
    leaves = {name: np.asarray(leaf) for name, leaf in initial.leaves.items()}

    def layer(name: str) -> tuple[np.ndarray, np.ndarray]:
        return leaves[f"{name}/{'scale' if 'norm' in name else 'kernel'}"], leaves[f"{name}/bias"]

    weights: dict[str, Any] = {name: leaves[f"{name}/embedding"] for name in ("embed", "position")}
    weights["norm"] = layer("final_norm")
    weights["blocks"] = [
        {theirs: layer(f"blocks/{block}/{ours}") for theirs, ours in _LAYERS.items()}
        for block in range(plan.task.metadata["lm"]["layers"])
    ]
    train = [_rows(plan.data.train, step, 0) for step in range(1, spec.steps + 1)]
    evaluation = plan.data.eval_sets[""]
    batches = (evaluation.source.size or 0) // spec.batch_size
    held_out = [_rows(evaluation, 0, index) for index in range(batches)]
    path.write_bytes(pickle.dumps((weights, train, held_out)))


def _rows(loader: DataLoader, step: int, index: int) -> np.ndarray:
    batch = loader.microbatch(step, index, None)
    return np.concatenate([batch["tokens"], batch["targets"][:, -1:]], axis=1)
