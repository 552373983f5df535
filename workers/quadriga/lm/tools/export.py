"""Writes a folder that `transformers` or PEFT loads. `quadriga export` runs this as a process."""

import contextlib
import dataclasses
import json
import logging
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from quadriga.corpus.optional_imports import require
from quadriga.corpus.tokenizers.auto import check_read_back
from quadriga.lm.hf import adapter as peft
from quadriga.lm.hf import generation, settings
from quadriga.lm.hf.base import Base, identify
from quadriga.lm.hf.files import ADAPTER_SETTINGS, INDEX
from quadriga.lm.tools.stored import StoredModel, open_without_base
from quadriga.train.checkpoints.reading import read_whole
from quadriga.train.core.arrays import Sliceable
from quadriga.train.tools.command import run_command
from quadriga.wire.errors import InputError

FILE_BYTES = 10**9
"""One file's tensors are in memory at a time."""

_log = logging.getLogger(__name__)


def export(
    checkpoint: str,
    folder: str,
    ema: bool | None = None,
    dtype: str = "float32",
    adapter: bool = False,
    base: str | None = None,
) -> dict[str, Any]:
    """Takes the averaged weights by default if the job kept any, since it evaluated those.

    LoRA's adapters are merged into their base, or with `adapter` written alone.
    """
    target = Path(folder).expanduser()
    if "://" in folder:
        raise InputError(f"{folder} is a URL. Export to a folder on this machine, and copy it.")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
        stored = open_without_base(checkpoint, ema)
        if adapter and not stored.base:
            raise InputError(f"{checkpoint} has no adapters. Only a job with args.lora has.")
        if adapter and stored.base:
            stored = dataclasses.replace(stored, base=_base_to_name(stored.base, base))
        else:
            stored = stored.with_base(base)
        write, last = (_write_adapter, ADAPTER_SETTINGS) if adapter else (_write, settings.FILE)
        target.mkdir(parents=True, exist_ok=True)
        # Staged, so that a failure leaves nothing that looks like a model.
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target) as staging:
            write(stored, Path(staging), dtype)
            for file in sorted(Path(staging).iterdir(), key=lambda f: f.name == last):
                file.rename(target / file.name)
    except OSError as error:
        raise InputError(f"The export to {folder} failed: {error}.") from None
    return {
        "folder": str(target.absolute()),
        "architecture": "PeftModel" if adapter else stored.config.family.class_name,
        "dtype": dtype,
        "ema": stored.is_averaged,
        "bytes": sum(file.stat().st_size for file in target.rglob("*") if file.is_file()),
    }


def _base_to_name(recorded: Base, given: str | None) -> Base:
    """Names the base so that it is found from any folder. Nothing is downloaded."""
    if given and Path(given).expanduser().is_dir():
        found = identify(str(Path(given).expanduser().absolute()))
        found.check_is(recorded, "--base")
        return found
    if given and given != recorded.name:
        return Base(given, recorded.fingerprint, None)
    if given or recorded.revision or Path(recorded.name).is_absolute():
        return recorded
    if Path(recorded.name).expanduser().is_dir():
        with contextlib.suppress(InputError):  # It may be another model of the same name.
            return _base_to_name(recorded, recorded.name)
    _log.warning(
        f"The adapter names its base {recorded.name}, which is found only from the job's folder. "
        "Give --base the model's folder, or its name on the Hub."
    )
    return recorded


def _write_adapter(stored: StoredModel, folder: Path, dtype: str) -> None:
    assert stored.base
    stored.tokenizer.save(folder)
    check_read_back(stored.tokenizer, folder)
    described = peft.write_settings(stored.config, stored.base)
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(described, indent=2))
    tensors = peft.adapter_tensors(stored.weights, stored.config)
    _save({name: _cast(name, x, dtype) for name, x in tensors.items()}, folder / peft.WEIGHTS)
    shutil.copymode(folder / ADAPTER_SETTINGS, folder / peft.WEIGHTS)


def _write(stored: StoredModel, folder: Path, dtype: str) -> None:
    config = dataclasses.replace(stored.config, multimodal=False)  # Only the text model is here.
    family, tokenizer = config.family, stored.tokenizer
    tokenizer.save(folder)
    kept = generation.completed(stored.generation)
    described = settings.write_settings(config) | kept.config | {"torch_dtype": dtype}
    (folder / settings.FILE).write_text(json.dumps(described, indent=2))
    if kept.generation_config is not None:
        (folder / generation.FILE).write_text(json.dumps(kept.generation_config, indent=2))
    check_read_back(tokenizer, folder)
    weights = peft.merged(stored.weights, config.lora) if config.lora else stored.weights
    tensors = {
        family.tensor_name(name): family.oriented(name, array)
        for name, array in family.exported_weights(weights, vars(config)).items()
    }
    split = require("huggingface_hub", "Exporting").split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * jnp.dtype(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _save({name: _cast(name, tensors[name], dtype) for name in names}, folder / file)
        shutil.copymode(folder / settings.FILE, folder / file)  # safetensors writes mode 0600.
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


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
