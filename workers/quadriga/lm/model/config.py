"""The shape of a transformer. docs/researcher/language-model.md says what each setting means."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from quadriga.wire.errors import InputError
from quadriga.wire.jobs.schema import Bounds

Size = Annotated[int, Bounds(at_least=1)]
Positive = Annotated[float, Bounds(above=0)]


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's way to a longer context, under the names that its checkpoints use."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


@dataclass(frozen=True, kw_only=True)
class Config:
    """A size left at 0, and `tie_embeddings` left at None, follow from the rest."""

    vocabulary_size: Size
    architecture: Literal["gpt2", "llama", "modern"] = "modern"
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
    """Makes a llama a Qwen2."""
    qk_norm: bool = False
    """Makes a llama a Qwen3."""
    dropout: Annotated[float, Bounds(at_least=0, below=1)] = 0.0
    scan: bool = False
    remat: bool | None = None
    """None decides by the size of a microbatch's activations."""

    def __post_init__(self) -> None:
        # Rotary positions turn features in pairs.
        unit = self.heads if self.is_gpt2 else 2 * self.heads
        if not self.head_size and self.width % unit:
            raise InputError(
                f"args.width is {self.width}. With {self.heads} heads, use a multiple of {unit}."
            )
        # A gated layer has three matrices for two, so 2/3 of the width costs the same.
        gated_width = 64 * math.ceil(8 / 3 * self.width / 64)
        derived = {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": self.head_size or self.width // self.heads,
            "mlp_width": self.mlp_width or (gated_width if self.is_llama else 4 * self.width),
            "max_positions": self.max_positions or self.context,
            "tie_embeddings": self.is_gpt2 if self.tie_embeddings is None else self.tie_embeddings,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        if mistake := self._mistake():
            raise InputError(mistake)

    @property
    def is_gpt2(self) -> bool:
        return self.architecture == "gpt2"

    @property
    def is_llama(self) -> bool:
        return self.architecture == "llama"

    @property
    def flops_per_token(self) -> int:
        """Of a training step, counted as PaLM's MFU is: attention over the whole context."""
        queries, shared = self.heads * self.head_size, self.kv_heads * self.head_size
        block = self.width * (
            2 * queries + 2 * shared + (3 if self.is_llama else 2) * self.mlp_width
        )
        weights = self.layers * block + self.width * self.vocabulary_size
        return 6 * weights + 12 * self.layers * queries * self.context

    def _mistake(self) -> str | None:
        if self.heads % self.kv_heads:
            return f"args.kv_heads is {self.kv_heads}. Use a divisor of the {self.heads} heads."
        if self.context > self.max_positions:
            return f"args.context is {self.context}. The model takes {self.max_positions} at most."
        if not self.is_gpt2:
            odd = self.head_size % 2
            return f"args.head_size is {self.head_size}. Use an even number." if odd else None
        foreign = {
            "kv_heads": self.kv_heads != self.heads,
            "head_size": self.head_size * self.heads != self.width,
            "rope_theta": self.rope_theta != Config.rope_theta,
        }
        for name in filter(foreign.get, foreign):
            return f"gpt2 has no args.{name}. Remove it, or use the architecture llama or modern."
        return None
