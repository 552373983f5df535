"""The built-in language model, which the trainer runs as it does any user's Task."""

from quadriga.lm.model.lora import without_adapters
from quadriga.lm.sampler.generate import Completions, generate
from quadriga.lm.task import build

__all__ = ["Completions", "build", "generate", "without_adapters"]
