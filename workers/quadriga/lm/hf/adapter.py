"""Reads and writes LoRA adapters as PEFT stores them, and merges them into their base."""

import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from quadriga.corpus.tokenizers.hugging_face import DEFINITION, SETTINGS
from quadriga.lm.hf import settings
from quadriga.lm.hf.base import Base, revision_of
from quadriga.lm.hf.files import ADAPTER_SETTINGS, find_file, open_tensors, read_json
from quadriga.lm.lazy_arrays import Index, stack_layers, transposed
from quadriga.lm.model.config import ALL_LINEAR, LoraConfig, TransformerConfig, selects
from quadriga.lm.model.lora import A, B, is_adapter
from quadriga.lm.model.transformer import leaf_shapes
from quadriga.train.core.arrays import LazyArray, Sliceable, Weights
from quadriga.wire.errors import InputError, listed
from quadriga.wire.jobs import schema

WEIGHTS = "adapter_model.safetensors"

_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8}
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # The other ways, such as PiSSA's, also change the base.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
"""A key that is neither here nor among the free ones must be off."""

# The targets are checked against the tensors, and the family tells which way round a kernel lies.
_FREE_KEYS = re.compile(
    r"r|lora_alpha|lora_dropout|base_model_name_or_path|revision|peft_version|auto_mapping"
    r"|inference_mode|target_modules|exclude_modules|fan_in_fan_out|layers_pattern"
    r"|megatron_core|qalora_group_size|eva_config|runtime_config"
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StoredAdapter:
    name: str
    """A folder, or a name on the Hub."""
    described: dict[str, Any]
    """Its adapter_config.json."""

    @functools.cached_property
    def tensors(self) -> Weights:
        if not (path := find_file(self.name, WEIGHTS)):
            raise InputError(f"{self.name} has no {WEIGHTS}. Load it with PEFT, and save it again.")
        return open_tensors(self.name, [path])

    @property
    def has_tokenizer(self) -> bool:
        return any(find_file(self.name, name) for name in (DEFINITION, SETTINGS))


def open_adapter(adapter: str) -> StoredAdapter:
    if Path(adapter).expanduser().is_file():
        raise InputError(f"{adapter} is a file. Name the folder that holds {ADAPTER_SETTINGS}.")
    if (described := read_json(adapter, ADAPTER_SETTINGS)) is None:
        raise InputError(f"{adapter} has no {ADAPTER_SETTINGS}. Name an adapter that PEFT saved.")
    rest = {key: value for key, value in described.items() if not _FREE_KEYS.fullmatch(key)}
    if rest.get("layers_to_transform") == 0:  # It names the first block, and is not off.
        rest["layers_to_transform"] = [0]
    settings.refuse_unsupported(rest, _SUPPORTED_VALUES, adapter, file=ADAPTER_SETTINGS)
    return StoredAdapter(adapter, described)


def base_of(opened: StoredAdapter) -> str:
    """Names the model that the adapter was trained on."""
    adapter, described = opened.name, opened.described
    name, revision = described.get("base_model_name_or_path"), described.get("revision")
    if not name or not isinstance(name, str):
        raise InputError(f"{adapter} does not name its base model. Set args.pretrained.")
    _check_within_reach(adapter, name)
    if revision and revision not in ("main", revision_of(name)):
        raise InputError(
            f"{adapter} was trained on revision {revision} of {name}. Download that one into a "
            "folder, and name it as args.pretrained."
        )
    return name


def with_adapter(
    opened: StoredAdapter, config: TransformerConfig, given: Mapping[str, Any]
) -> TransformerConfig:
    """Gives `config` the adapter's rank, alpha and targets. Any that is `given` must agree."""
    adapter, described, stored = opened.name, _PEFT_DEFAULTS | opened.described, opened.tensors
    for key in _PEFT_DEFAULTS:
        if described[key] is None:
            raise InputError(
                f"{adapter} has {key} null in its {ADAPTER_SETTINGS}. Set it to the number that "
                "the adapter was trained with."
            )
    if dropout := described.get("lora_dropout"):
        _log.warning(f"{adapter} was trained with lora_dropout {dropout}. This job applies none.")
    layers = [n for n in config.dense_layers if _name(config, f"blocks/0/{n}{A}") in stored]
    if not layers:
        _refuse(adapter, "has unsupported tensors", stored)
    _check_selection(adapter, described, config, stored)
    found = {"rank": described["r"], "alpha": described["lora_alpha"]}
    found["targets"] = _targets(config, layers)
    own, asked = schema.read(LoraConfig, found, f"{adapter}'s "), config.lora or LoraConfig()
    agrees = {"rank": asked.rank == own.rank, "alpha": asked.alpha == own.alpha}
    agrees["targets"] = config.adapted_layers == layers
    if any(given.get(key) is not None and not agrees[key] for key in agrees):
        raise InputError(f"args.lora differs from {adapter}'s {json.dumps(found)}. Remove it.")
    return dataclasses.replace(config, lora=own)


def adapter_weights(opened: StoredAdapter, config: TransformerConfig) -> Weights:
    """Opens the tensors under our names, and refuses any that is missing, misshapen or extra."""
    adapter, stored = opened.name, opened.tensors
    shapes = leaf_shapes(dataclasses.replace(config, scan=False))
    names = {leaf: _name(config, leaf) for leaf in shapes if is_adapter(leaf)}
    if extra := stored.keys() - names.values():
        _refuse(adapter, "has unsupported tensors", extra)
    if missing := names.values() - stored.keys():
        _refuse(adapter, "lacks tensors", missing)
    if misshapen := [t for leaf, t in names.items() if stored[t].shape != shapes[leaf][::-1]]:
        _refuse(adapter, "has tensors of the wrong shape", misshapen)
    weights = {leaf: transposed(stored[theirs]) for leaf, theirs in names.items()}
    return stack_layers(weights) if config.scan else weights


def adapter_tensors(weights: Weights, config: TransformerConfig) -> Weights:
    """Gives the adapters among unstacked `weights` as PEFT names and orients them."""
    return {_name(config, leaf): transposed(x) for leaf, x in weights.items() if is_adapter(leaf)}


def write_settings(config: TransformerConfig, base: Base) -> dict[str, Any]:
    assert config.lora
    alpha = config.lora.alpha
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": config.lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": _targets(config, config.adapted_layers),
        **({"exclude_modules": unused} if (unused := config.family.unused_modules) else {}),
        "fan_in_fan_out": not config.family.transposes_kernels,
        "bias": "none",
        "inference_mode": True,
    }


def merged(weights: Weights, lora: LoraConfig) -> Weights:
    """Adds each adapter's product to its kernel, in float32. The layers must not be stacked."""
    result = {leaf: array for leaf, array in weights.items() if not is_adapter(leaf)}
    for layer in (leaf.removesuffix(A) for leaf in weights if leaf.endswith(A)):
        kernel = f"{layer}/kernel"
        result[kernel] = _sum(weights[kernel], weights[layer + A], weights[layer + B], lora)
    return result


def _sum(kernel: Sliceable, a: Sliceable, b: Sliceable, lora: LoraConfig) -> LazyArray:
    def read(index: Index) -> Any:
        rank = slice(0, lora.rank)
        product = np.asarray(a[index[0], rank], "f4") @ np.asarray(b[rank, index[1]], "f4")
        return np.asarray(kernel[index], "f4") + lora.scale * product

    return LazyArray(kernel.shape, np.dtype("f4"), read)


def _name(config: TransformerConfig, leaf: str) -> str:
    layer, _, factor = leaf.rsplit("/", 2)
    module = config.family.tensor_name(f"{layer}/kernel").removesuffix(".weight")
    return f"base_model.model.{module}.lora_{factor.upper()}.weight"


def _targets(config: TransformerConfig, layers: list[str]) -> list[str]:
    """Gives the customary short names, such as q_proj, unless those would select more layers."""
    modules = {layer: config.family.module_names[layer] for layer in config.dense_layers}
    short = {layer: module.rpartition(".")[2] for layer, module in modules.items()}
    taken = {short[layer] for layer in modules if layer not in layers}
    return sorted({modules[n] if short[n] in taken else short[n] for n in layers})


def _check_within_reach(adapter: str, base: str) -> None:
    advice = f"{adapter} names {base} as its base model"
    remedy = "Set args.pretrained to that model's folder, or to its name on the Hub."
    is_path = base.startswith(("/", ".", "~")) or "\\" in base or base.count("/") > 1
    if is_path and not Path(base).expanduser().is_dir():
        raise InputError(f"{advice}, which is not a folder here. {remedy}")
    try:
        if not find_file(base, settings.FILE):
            raise InputError(f"{base} has no {settings.FILE}.")
    except InputError as error:
        raise InputError(f"{advice}, which cannot be read. {remedy} {error}") from None


def _check_selection(
    adapter: str, described: Mapping[str, Any], config: TransformerConfig, stored: Weights
) -> None:
    """PEFT adapts the modules that the settings select, whichever tensors the file holds."""
    targets, excluded = described.get("target_modules"), described.get("exclude_modules")
    leaves = (f"blocks/{i}/{n}{A}" for i in range(config.layers) for n in config.dense_layers)
    for tensor in (_name(config, leaf) for leaf in leaves):
        module = tensor.removeprefix("base_model.model.").rsplit(".", 2)[0]
        try:
            is_target = str(targets).lower() == ALL_LINEAR or _matches(targets, module)
            is_selected = is_target and not _matches(excluded, module)
        except (re.error, TypeError) as error:
            raise InputError(
                f"{adapter} has target_modules or exclude_modules that cannot be read ({error}). "
                f"Make each a list of names or a regular expression in its {ADAPTER_SETTINGS}."
            ) from None
        if is_selected != (tensor in stored):
            has, select = ("lacks", "select") if is_selected else ("has", "leave out")
            raise InputError(
                f"{adapter} {has} tensors for {module}, which the target_modules and "
                f"exclude_modules of its {ADAPTER_SETTINGS} {select}. Make them select exactly "
                "the layers that were trained."
            )


def _matches(selector: str | list[str] | None, module: str) -> bool:
    if isinstance(selector, str):
        return bool(re.fullmatch(selector, module))
    return any(selects(target, module) for target in selector or ())


def _refuse(adapter: str, fault: str, names: Iterable[str]) -> NoReturn:
    raise InputError(
        f"{adapter} {fault}: {listed(sorted(names))}. Use an adapter of this base model, on the "
        "same dense layers of every block and on nothing else."
    )
