"""The model families. Every module of this package defines one, under the name `FAMILY`."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from quadriga.lm.lazy_arrays import transposed
from quadriga.train.core.arrays import Sliceable, Weights
from quadriga.wire.errors import InputError, suggest

Settings = Mapping[str, Any]
"""The fields of a TransformerConfig, by name."""

LayerType = Literal["full_attention", "sliding_attention"]

FULL: Final = "full_attention"
SLIDING: Final = "sliding_attention"
HEAD = "lm_head.weight"
_LEAF_NAME = re.compile(r"(?:blocks/(\d+)/)?(.+)/(\w+)")


@dataclass(frozen=True, kw_only=True)
class Features:
    """The choices that the transformer offers a family. The defaults are Llama's."""

    rotary_positions: bool = True  # Or else learned position embeddings.
    no_rope_layers: tuple[int, ...] = (1,)  # Repeated over the layers. A 0 is not rotated.
    layer_types: tuple[LayerType, ...] = (SLIDING,)  # Repeated likewise, if there is a window.
    sliding_window: int | None = None  # Unless `sliding_window` is set.
    local_rope: bool = False  # Sliding layers have a theta of their own, and no scaling.
    layer_norm: bool = False  # Or else RMSNorm.
    zero_centred_norms: bool = False  # A norm multiplies by 1 + its scale.
    input_norms: bool = True  # Before attention and the MLP.
    output_norms: bool = False  # After them, before the residual stream.
    scales_embedding: bool = False  # By the root of the width.
    biases: bool = False
    fused_qkv: bool = False
    qk_norm_over: Literal["each head", "all heads"] | None = None
    parameter_free_qk_norm: bool = False
    gated_mlp: bool = True
    fused_gate_up: bool = False
    activation: Literal["silu", "gelu", "relu2"] = "silu"
    ties_embeddings: bool = False  # Unless `tie_embeddings` is set.
    zero_init: bool = False  # Output layers start at zero, and the others at unit gain.


@dataclass(frozen=True, kw_only=True)
class Family:
    """What a family of models computes, and how `transformers` stores one."""

    name: str  # Its `args.architecture`, and the `model_type` of its config.json.
    renamed_type: str | None = None  # Its `model_type`, if that is not its name.
    features: Features
    fixed_args: tuple[str, ...] = ()  # Those that a job may not change from their defaults.
    stored_as: Settings = field(default_factory=dict)  # If it is a variant of another architecture.
    exported_as: str | None = None  # Another `model_type`, if `transformers` lacks this one.

    class_name: str
    setting_keys: Mapping[str, str]  # The key in config.json for each of our settings.
    defaults: Settings = field(default_factory=dict)  # For the keys that a config.json leaves out.
    # Removes from config.json the keys that only this family has, and gives them as our settings.
    take_settings: Callable[[dict[str, Any]], Settings] = lambda _: {}
    supported_values: Mapping[str, tuple[Any, ...]]  # For keys that we have no setting for.
    ignored_keys: tuple[str, ...] = ()
    exported_keys: Callable[[Settings], dict[str, Any]]  # What else an export's config.json says.

    body_prefix: str  # It opens every tensor's name but the head's.
    blocks_name: str
    module_names: Mapping[str, str]
    current_name: Callable[[str], str] = lambda name: name  # Of a tensor in an older file.
    unused_modules: str | None = None  # A regular expression for those that text does not reach.
    transposes_kernels: bool = True  # PyTorch's Linear stores [output, input].
    exported_weights: Callable[[Weights, Settings], Weights] = lambda weights, _: weights

    @property
    def model_type(self) -> str:
        return self.renamed_type or self.name

    @property
    def identity(self) -> Settings:
        """The settings that mark a model, and so its checkpoints, as one of this family."""
        return self.stored_as or {"architecture": self.name}

    def tensor_name(self, leaf: str) -> str:
        """Gives the name under which `transformers` stores one of our leaves."""
        ((layer, module, kind),) = _LEAF_NAME.findall(leaf)
        if module == "head":
            return HEAD
        prefix = self.body_prefix + (f"{self.blocks_name}.{layer}." if layer else "")
        return f"{prefix}{self.module_names[module]}.{'bias' if kind == 'bias' else 'weight'}"

    def oriented(self, leaf: str, array: Sliceable) -> Sliceable:
        """Converts one of our leaves to the way round that `transformers` stores it, or back."""
        is_linear = leaf == "head/kernel" or (leaf.endswith("/kernel") and self.transposes_kernels)
        return transposed(array) if is_linear else array


def take_count(keys: dict[str, Any], key: str, default: int, at_least: int = 1) -> int:
    """Removes a whole number from the keys of a config.json."""
    if (value := keys.pop(key, None)) is None:
        return default
    if not isinstance(value, int) or value < at_least:
        raise InputError(f"{key} is {value!r}. It must be a whole number from {at_least} up.")
    return value


def layer_numbers(keys: Settings) -> range:
    """Numbers the layers of a config.json from 1."""
    return range(1, take_count(dict(keys), "num_hidden_layers", 0) + 1)


@functools.cache
def all_families() -> list[Family]:
    modules = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [importlib.import_module(module.name).FAMILY for module in modules]


def architectures() -> dict[str, Family]:
    """Lists the families that `args.architecture` can name."""
    return {family.name: family for family in all_families() if not family.stored_as}


def family_of(settings: Settings) -> Family:
    """Finds a model's family. A variant wins over the architecture that it is stored as."""
    if (name := settings["architecture"]) not in (known := architectures()):
        raise InputError(f"args.architecture cannot be {name!r}. {suggest(name, known)}")
    matches = (f for f in all_families() if f.identity.items() <= settings.items())
    return max(matches, key=lambda family: len(family.identity))
