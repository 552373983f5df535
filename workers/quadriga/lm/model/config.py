"""The shape of a transformer. docs/researcher/language-model.md says what each setting means."""

import itertools
import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypeVar

from quadriga.lm.families import (
    FULL,
    SLIDING,
    Family,
    Features,
    LayerType,
    architectures,
    family_of,
)
from quadriga.wire.errors import InputError, one_of, suggest
from quadriga.wire.jobs.schema import Bounds

T = TypeVar("T")
Size = Annotated[int, Bounds(at_least=1)]
Positive = Annotated[float, Bounds(above=0)]

ALL_LINEAR = "all-linear"


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """A scaling of rotary positions to a longer context, under the names of `transformers`."""

    rope_type: Literal["linear", "llama3", "longrope", "yarn"] = "llama3"
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Bounds(at_least=0)] = 0
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()


class LayerKind(NamedTuple):
    """All that differs between a model's blocks, apart from their weights."""

    window: int | None
    """A query sees this many keys, its own included. None means all earlier ones."""
    rope_theta: float | None
    """None means no rotary positions."""
    rope_scaling: RopeScaling | None


def selects(target: str, module: str) -> bool:
    """As in PEFT, a target is the last parts of a module's dotted name."""
    return f".{module}".endswith(f".{target}")


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: Size = 16
    alpha: Positive = 32.0
    targets: tuple[str, ...] = (ALL_LINEAR,)
    """The ends of modules' names in `transformers`, such as q_proj or mlp.c_proj."""

    def __post_init__(self) -> None:
        for joined in (target for target in self.targets if "," in target):
            names = ", ".join(joined.replace(",", " ").split())
            raise InputError(f"args.lora.targets has {joined!r}. Write a list: [{names}].")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """A size left at 0, and `tie_embeddings` left at None, follow from the rest."""

    vocabulary_size: Size
    architecture: str = "modern"
    layers: Size = 4
    heads: Size = 4
    width: Size = 128
    context: Size = 64
    kv_heads: Size = 0
    head_size: Size = 0
    mlp_width: Size = 0
    max_positions: Size = 0
    """The longest text that the model takes. Pretrained, it may train on a shorter `context`."""
    tie_embeddings: bool | None = None
    norm_epsilon: Positive = 1e-5
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling | None = None
    rope_local_base_freq: Positive = 10_000.0
    """The `rope_theta` of the sliding layers, in a family with `local_rope`."""
    partial_rotary_factor: Positive = 1.0
    no_rope_layers: tuple[int, ...] = ()
    """0 for each layer without rotary positions, and 1 for the others. By default the family's."""
    sliding_window: Size | None = None
    layer_types: tuple[LayerType, ...] = ()
    """Which layers have the `sliding_window`, if there is one. By default the family's."""
    query_pre_attn_scalar: Size = 0
    """Attention divides its scores by the root of this."""
    qkv_bias: bool = False
    qk_norm: bool = False
    multimodal: bool = False
    """Whether it is the text model of a larger one, whose names its LoRA adapters then take."""
    dropout: Annotated[float, Bounds(at_least=0, below=1)] = 0.0
    scan: bool = False
    remat: bool | None = None
    """None decides by the size of a microbatch's activations."""
    lora: LoraConfig | None = None

    def __post_init__(self) -> None:
        features = self.features
        # Rotary positions rotate a head's channels in pairs.
        unit = 2 * self.heads if features.rotary_positions else self.heads
        if not self.head_size and self.width % unit:
            raise InputError(
                f"args.width is {self.width}. With {self.heads} heads, use a multiple of {unit}."
            )
        # A gated MLP has three matrices, not two, so 2/3 of the usual width costs the same.
        gated_width = 64 * math.ceil(8 / 3 * self.width / 64)
        tied = features.ties_embeddings if self.tie_embeddings is None else self.tie_embeddings
        head_size = self.head_size or self.width // self.heads
        derived = {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": head_size,
            "query_pre_attn_scalar": self.query_pre_attn_scalar or head_size,
            "sliding_window": self.sliding_window or features.sliding_window,
            "mlp_width": self.mlp_width or (gated_width if features.gated_mlp else 4 * self.width),
            "max_positions": self.max_positions or self.context,
            "tie_embeddings": tied,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        if self.heads % self.kv_heads:
            raise InputError(
                f"args.kv_heads is {self.kv_heads}. Use a divisor of the {self.heads} heads."
            )
        if self.context > self.max_positions:
            raise InputError(
                f"args.context is {self.context}. The model takes {self.max_positions} at most."
            )
        if features.rotary_positions and self.head_size % 2:
            raise InputError(f"args.head_size is {self.head_size}. Use an even number.")
        is_changed = {
            "kv_heads": self.kv_heads != self.heads,
            "head_size": self.head_size * self.heads != self.width,
            "rope_theta": self.rope_theta != TransformerConfig.rope_theta,
            "sliding_window": self.sliding_window is not None,
        }
        for arg in filter(is_changed.__getitem__, self.family.fixed_args):
            others = [name for name, f in architectures().items() if arg not in f.fixed_args]
            raise InputError(
                f"{self.architecture} has no args.{arg}. Remove it, or use the architecture "
                f"{one_of(others)}."
            )
        if self.lora:
            self._check_targets(self.lora.targets)

    def _check_targets(self, targets: tuple[str, ...]) -> None:
        modules = [self.family.module_names.get(layer, layer) for layer in self.dense_layers]
        known = [ALL_LINEAR, *dict.fromkeys(name.rpartition(".")[2] for name in modules)]
        if not targets:
            raise InputError(f"args.lora.targets is empty. Use {one_of(known)}.")
        for target in targets:
            if not any(self._is_target(layer, target) for layer in self.dense_layers):
                raise InputError(
                    f"args.lora.targets has {target!r}, which is no dense layer in this model's "
                    f"blocks. {suggest(target, known)}"
                )

    def _is_target(self, layer: str, target: str) -> bool:
        return target == ALL_LINEAR or selects(target, self.family.module_names.get(layer, layer))

    @property
    def family(self) -> Family:
        return family_of(vars(self))

    @property
    def features(self) -> Features:
        return self.family.features

    @property
    def qk_norm_over(self) -> Literal["each head", "all heads"] | None:
        return "each head" if self.qk_norm else self.features.qk_norm_over

    @property
    def rotary_size(self) -> int:
        """How many of a head's channels are rotated."""
        return int(self.head_size * self.partial_rotary_factor)

    @property
    def max_cached_positions(self) -> int:
        """The longest text that a key-value cache serves. Beyond it, LongRoPE changes every key."""
        if self.rope_scaling and self.rope_scaling.rope_type == "longrope":
            return min(self.rope_scaling.original_max_position_embeddings, self.max_positions)
        return self.max_positions

    @property
    def all_layer_types(self) -> list[LayerType]:
        types = self.layer_types or self.features.layer_types
        return _repeated(types if self.sliding_window else (FULL,), self.layers)

    @property
    def rotated_layers(self) -> list[int]:
        return _repeated(self.no_rope_layers or self.features.no_rope_layers, self.layers)

    def layer_kinds(self, length: float = math.inf) -> list[LayerKind]:
        """Gives each block's kind. A window that holds all `length` positions counts as none."""
        features, size = self.features, self.sliding_window
        kinds = []
        for layer_type, has_rope in zip(self.all_layer_types, self.rotated_layers, strict=True):
            window = size if layer_type == SLIDING and size and size < length else None
            if not (features.rotary_positions and has_rope):
                kinds.append(LayerKind(window, None, None))
            elif features.local_rope and layer_type == SLIDING:
                kinds.append(LayerKind(window, self.rope_local_base_freq, None))
            else:
                kinds.append(LayerKind(window, self.rope_theta, self.rope_scaling))
        return kinds

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.features.gated_mlp else 2

    @property
    def dense_layers(self) -> dict[str, tuple[int, int]]:
        """The [input, output] shape of each of a block's dense layers, by its path."""
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        widths = {"q": q_width, "k": kv_width, "v": kv_width}
        widths = {"qkv": sum(widths.values())} if self.features.fused_qkv else widths
        hidden = dict.fromkeys(
            ["gate", "up"] if self.features.gated_mlp else ["up"], self.mlp_width
        )
        hidden = {"gate_up": sum(hidden.values())} if self.features.fused_gate_up else hidden
        return {
            **{f"attention/{name}": (self.width, size) for name, size in widths.items()},
            "attention/out": (q_width, self.width),
            **{f"mlp/{name}": (self.width, size) for name, size in hidden.items()},
            "mlp/down": (self.mlp_width, self.width),
        }

    @property
    def adapted_layers(self) -> list[str]:
        """The paths of a block's dense layers that have a LoRA adapter."""
        targets = self.lora.targets if self.lora else ()
        return [n for n in self.dense_layers if any(self._is_target(n, t) for t in targets)]

    @property
    def flops_per_token(self) -> int:
        """Counts a training step as PaLM's MFU does, with attention over the window or context."""
        shapes = self.dense_layers
        block = sum(map(math.prod, shapes.values()))
        weights = self.layers * block + self.width * self.vocabulary_size
        keys = sum(kind.window or self.context for kind in self.layer_kinds(self.context))
        attention = 12 * self.heads * self.head_size * keys
        if not self.lora:
            return 6 * weights + attention
        adapters = self.layers * self.lora.rank * sum(sum(shapes[n]) for n in self.adapted_layers)
        return 4 * weights + 6 * adapters + attention  # A frozen matrix takes no gradient.


def _repeated(pattern: tuple[T, ...], count: int) -> list[T]:
    return list(itertools.islice(itertools.cycle(pattern), count))
