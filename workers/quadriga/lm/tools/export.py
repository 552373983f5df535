"""Writes a folder that `transformers` loads. `quadriga export` runs this as a process."""

import json
import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from quadriga.corpus.extra import require
from quadriga.corpus.tokenizers.auto import check_read_back
from quadriga.lm.hf import generation, settings
from quadriga.lm.hf.files import INDEX, WEIGHTS
from quadriga.lm.hf.names import is_transposed, their_name
from quadriga.lm.hf.views import columns, transposed
from quadriga.lm.model.config import Config
from quadriga.lm.tools.stored import StoredModel, open_model
from quadriga.train.checkpoints.reading import read_whole
from quadriga.train.core.arrays import Sliceable, Weights
from quadriga.train.tools.command import run_command
from quadriga.wire.errors import InputError

FILE_BYTES = 10**9
"""One file's tensors are in memory at a time."""


def export(
    checkpoint: str,
    folder: str,
    ema: bool | None = None,
    dtype: str = "float32",
    file_bytes: int = FILE_BYTES,
) -> dict[str, Any]:
    """By default with the averaged weights if the job kept any, since it evaluated those."""
    target = Path(folder).expanduser()
    if "://" in folder:
        raise InputError(f"{folder} is a URL. Export to a folder on this machine, and copy it.")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
        stored = open_model(checkpoint, ema)
        target.mkdir(parents=True, exist_ok=True)
        # Staged, so that a failure leaves nothing that looks like a model.
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target) as staging:
            _write(stored, Path(staging), dtype, file_bytes)
            for file in sorted(Path(staging).iterdir(), key=lambda f: f.name == settings.FILE):
                file.rename(target / file.name)
    except OSError as error:
        raise InputError(f"The export to {folder} failed: {error}.") from None
    return {
        "folder": str(target.absolute()),
        "architecture": settings.write_settings(stored.config)["architectures"][0],
        "dtype": dtype,
        "ema": stored.is_averaged,
        "bytes": sum(file.stat().st_size for file in target.rglob("*") if file.is_file()),
    }


def _write(stored: StoredModel, folder: Path, dtype: str, file_bytes: int) -> None:
    config, tokenizer = stored.config, stored.tokenizer
    tokenizer.save(folder)
    kept = generation.completed(stored.generation)
    described = settings.write_settings(config) | kept.config | {"torch_dtype": dtype}
    (folder / settings.FILE).write_text(json.dumps(described, indent=2))
    if kept.generation_config is not None:
        (folder / generation.FILE).write_text(json.dumps(kept.generation_config, indent=2))
    check_read_back(tokenizer, folder)
    is_modern = config.architecture == "modern"
    weights = _as_qwen3(config, stored.weights) if is_modern else stored.weights
    tensors = {
        their_name(config, name): transposed(array) if is_transposed(config, name) else array
        for name, array in weights.items()
    }
    sizes = {name: math.prod(x.shape) * jnp.dtype(dtype).itemsize for name, x in tensors.items()}
    files = _divide(sizes, file_bytes)
    for file, names in files.items():
        _save({name: _cast(name, tensors[name], dtype) for name in names}, folder / file)
        shutil.copymode(folder / settings.FILE, folder / file)  # The library's is private.
    if len(files) > 1:
        places = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _as_qwen3(config: Config, weights: Weights) -> Weights:
    """ReLU²(x) is ReLU(x)·x: a gated layer whose two matrices are the same one."""
    result = dict(weights)
    queries, shared = config.heads * config.head_size, config.kv_heads * config.head_size
    parts = {"q": (0, queries), "k": (queries, shared), "v": (queries + shared, shared)}
    for block in (f"blocks/{layer}" for layer in range(config.layers)):
        fused = result.pop(f"{block}/attention/qkv/kernel")
        for part, span in parts.items():
            result[f"{block}/attention/{part}/kernel"] = columns(fused, *span)
        for norm in ("q_norm", "k_norm"):
            result[f"{block}/attention/{norm}/scale"] = np.ones(config.head_size, np.float32)
        result[f"{block}/mlp/gate/kernel"] = weights[f"{block}/mlp/up/kernel"]
    return result


def _divide(sizes: Mapping[str, int], file_bytes: int) -> dict[str, list[str]]:
    """The tensors of each file. One that is larger than `file_bytes` gets its own."""
    groups: list[list[str]] = []
    for name, size in sizes.items():
        if not groups or sum(sizes[other] for other in groups[-1]) + size > file_bytes:
            groups.append([])
        groups[-1].append(name)
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}


def _cast(name: str, tensor: Sliceable, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(read_whole(tensor), jnp.dtype(dtype))
    if dtype == "float16" and np.isinf(values).any():
        raise InputError(f"{name} has values too large for float16. Use bfloat16 or float32.")
    return values


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    library = require("safetensors", "Exporting")
    try:
        require("safetensors.numpy", "Exporting").save_file(tensors, path, {"format": "pt"})
    except library.SafetensorError as error:
        raise OSError(error) from None


if __name__ == "__main__":
    run_command(export)
