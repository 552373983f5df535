"""Reads a `transformers` model as one of ours."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from quadriga.lm.families import HEAD
from quadriga.lm.hf import settings
from quadriga.lm.hf.files import ADAPTER_SETTINGS, find_file, open_tensors, read_json, weight_files
from quadriga.lm.lazy_arrays import stack_layers
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.transformer import leaf_shapes
from quadriga.train.core.arrays import Sliceable, Weights
from quadriga.wire.errors import InputError, listed
from quadriga.wire.jobs import schema

_ADJUSTABLE_ARGS = ("context", "dropout", "scan", "remat", "lora")
_DERIVED_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
"""Older checkpoints store the causal mask and the rotary rates, and `transformers` skips them."""
_ROWS_COMPARED_AT_ONCE = 4096


def pretrained_config(model: str, args: Mapping[str, Any]) -> TransformerConfig:
    """Reads the model's shape, and applies those of the job's arguments that are not None."""
    if (described := read_json(model, settings.FILE)) is None:
        raise InputError(
            f"{model} has no {settings.FILE}. Name a model that transformers saved; to start from "
            "a job's checkpoint, use init_from, and from a PEFT adapter, args.adapter."
        )
    own = dataclasses.asdict(settings.read_settings(described, model))
    given = {name: value for name, value in args.items() if value is not None}
    for name, value in given.items():
        if name not in _ADJUSTABLE_ARGS and value != own[name]:
            raise InputError(
                f"args.{name} is {value!r}, but {model} has {own[name]!r}. Remove args.{name}."
            )
    return schema.read(TransformerConfig, own | given, "args.")


def pretrained_dtype(model: str) -> Any:
    """The narrow type that the model's settings name, if any. It takes no download of weights."""
    described = read_json(model, settings.FILE) or {}
    name = described.get("dtype") or described.get("torch_dtype")
    return jnp.dtype(name) if name in ("bfloat16", "float16") else None


def pretrained_weights(model: str, config: TransformerConfig) -> Weights:
    """Opens the tensors under our names, and refuses any that is missing, misshapen or extra."""
    family, prefix = config.family, config.family.body_prefix  # Some files leave out the prefix.
    if find_file(model, ADAPTER_SETTINGS):
        raise InputError(
            f"{model} has an {ADAPTER_SETTINGS}, whose weights transformers would add to the "
            "model's. Move the adapter to a folder of its own, and name that as args.adapter."
        )
    found = open_tensors(model, weight_files(model))
    used = [name for name in found if not re.fullmatch(family.unused_modules or "", name)]
    stored = {family.current_name(name): found[name] for name in used}
    twice = [name for name in stored if prefix + name in stored]
    twice += [name for name in used if name != family.current_name(name) in found]
    _refuse_any(model, "has tensors under two names", twice)
    tensors: dict[str, Sliceable] = {
        name if name == HEAD else prefix + name.removeprefix(prefix): tensor
        for name, tensor in stored.items()
        if not _DERIVED_BUFFER.fullmatch(name)
    }
    shapes = leaf_shapes(dataclasses.replace(config, scan=False, lora=None))
    names = {name: family.tensor_name(name) for name in shapes}
    copies = {HEAD} if config.tie_embeddings else set()
    _refuse_any(model, "has unsupported tensors", tensors.keys() - names.values() - copies)
    _refuse_any(model, "lacks tensors", names.values() - tensors.keys())
    quantized = [name for name, x in tensors.items() if not jnp.issubdtype(x.dtype, jnp.floating)]
    _refuse_any(model, "has tensors that are not floats of 16 bits or more", quantized)
    weights = {ours: family.oriented(ours, tensors[theirs]) for ours, theirs in names.items()}
    misshapen = [names[name] for name, shape in shapes.items() if weights[name].shape != shape]
    _refuse_any(model, "has tensors of the wrong shape", misshapen)
    if copies & tensors.keys() and not _are_equal(tensors[HEAD], weights["embed/embedding"]):
        raise InputError(
            f"{model} sets tie_word_embeddings, but its {HEAD} differs from its embedding. "
            f"Set it to false in {settings.FILE}."
        )
    return stack_layers(weights) if config.scan else weights


def _are_equal(first: Sliceable, second: Sliceable) -> bool:
    rows, width = second.shape
    blocks = (
        (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)), slice(0, width))
        for start in range(0, rows, _ROWS_COMPARED_AT_ONCE)
    )
    return first.shape == second.shape and all(np.array_equal(first[b], second[b]) for b in blocks)


def _refuse_any(model: str, fault: str, names: Collection[str]) -> None:
    if names:
        raise InputError(
            f"{model} {fault}: {listed(sorted(names))}. Use a causal language model that is not "
            f"quantized, and whose weights belong to its {settings.FILE}."
        )
