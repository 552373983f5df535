"""Finds and opens a model's files, in a folder or on the Hugging Face Hub."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from quadriga.corpus.optional_imports import require
from quadriga.lm.hf import settings
from quadriga.train.core.arrays import LazyArray
from quadriga.wire.errors import InputError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_SETTINGS = "adapter_config.json"

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def find_file(model: str, name: str) -> Path | None:
    """Gives a file's local path, after any download, or None if the model has no such file."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise InputError(f"{model} is a file. Name the folder that holds the model's config.json.")
    if (path := _ask_hub(model, name)) and not path.exists():  # The Hub's cache was cleared.
        forget_hub_answers()
        return _ask_hub(model, name)
    return path


def forget_hub_answers() -> None:
    """A process that builds another task must see a model that has changed, or come in reach."""
    _ask_hub.cache_clear()


@functools.cache
def _ask_hub(model: str, name: str) -> Path | None:
    """Asks once, since that takes a request even for a file that has been downloaded."""
    hub = require("huggingface_hub", f"The model {model}")
    try:
        return Path(hub.hf_hub_download(model, name))
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        # Offline or behind a mirror, an absent file looks like no answer. Every model has a config.
        if isinstance(error, hub.errors.EntryNotFoundError) and name != settings.FILE:
            return None
        raise InputError(
            f"{model} is not a folder here, and the Hugging Face Hub gave no {name} for it "
            f"({type(error).__name__}). Check the name and the network; a gated model needs "
            "HF_TOKEN."
        ) from None


def read_json(model: str, name: str) -> dict[str, Any] | None:
    if not (path := find_file(model, name)):
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). Fetch it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Fetch it again.")
    return content


def open_tensors(model: str, paths: Iterable[Path]) -> dict[str, LazyArray]:
    """Opens every tensor in these files. Only the slices that are asked for are read."""
    library = require("safetensors", f"The model {model}")
    tensors: dict[str, LazyArray] = {}
    for path in paths:
        try:
            with library.safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, library.SafetensorError) as error:
            raise InputError(f"{path} cannot be read ({error}). Fetch it again.") from None
        for name, stored in slices.items():
            if name in tensors:
                raise InputError(f"{model} has the tensor {name} in two files. Save it again.")
            dtype = jnp.dtype(_FLOATS.get(stored.get_dtype(), "void"))
            read = functools.partial(_read, library, path, name)
            tensors[name] = LazyArray(tuple(stored.get_shape()), dtype, read)
    return tensors


def _read(library: Any, path: Path, name: str, index: tuple[slice, ...]) -> Any:
    # Opened anew each time, since a mapped file's pages would add up to the whole model.
    with library.safe_open(path, "numpy") as file:
        return file.get_slice(name)[index]


def weight_files(model: str) -> list[Path]:
    if whole := find_file(model, WEIGHTS):
        return [whole]
    if (index := read_json(model, INDEX)) is None:
        raise InputError(
            f"{model} has no {WEIGHTS} or {INDEX} within reach. Other formats are not read: load "
            "the model with transformers, and write it with save_pretrained."
        )
    paths = []
    for name in sorted(set(index.get("weight_map", {}).values())):
        if not (path := find_file(model, name)):
            raise InputError(f"{model} lacks {name}, which {INDEX} lists. Fetch it again.")
        paths.append(path)
    return paths
