"""The shape of a transformer. docs/researcher/language-model.md says what each setting means."""

import math
from dataclasses import dataclass
from typing import Annotated

from quadriga.lm.families import Family, Features, architectures, family_of
from quadriga.wire.errors import InputError, one_of
from quadriga.wire.jobs.schema import Bounds

Size = Annotated[int, Bounds(at_least=1)]
Positive = Annotated[float, Bounds(above=0)]


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's scaling of rotary positions to a longer context, under its own names."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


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
    qkv_bias: bool = False
    qk_norm: bool = False
    dropout: Annotated[float, Bounds(at_least=0, below=1)] = 0.0
    scan: bool = False
    remat: bool | None = None
    """None decides by the size of a microbatch's activations."""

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
        derived = {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": self.head_size or self.width // self.heads,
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
        }
        for arg in filter(is_changed.__getitem__, self.family.fixed_args):
            others = [name for name, f in architectures().items() if arg not in f.fixed_args]
            raise InputError(
                f"{self.architecture} has no args.{arg}. Remove it, or use the architecture "
                f"{one_of(others)}."
            )

    @property
    def family(self) -> Family:
        return family_of(vars(self))

    @property
    def features(self) -> Features:
        return self.family.features

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.features.gated_mlp else 2

    @property
    def flops_per_token(self) -> int:
        """Counts a training step as PaLM's MFU does, with attention over the whole context."""
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        block = self.width * (2 * q_width + 2 * kv_width + self.mlp_matrices * self.mlp_width)
        weights = self.layers * block + self.width * self.vocabulary_size
        return 6 * weights + 12 * self.layers * q_width * self.context
