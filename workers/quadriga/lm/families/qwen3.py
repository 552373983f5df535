"""Qwen3: Qwen2 with an RMSNorm on its queries and keys in place of the biases."""

from dataclasses import replace

from quadriga.lm.families import qwen2

FAMILY = replace(
    qwen2.FAMILY,
    name="qwen3",
    stored_as={"architecture": "llama", "qk_norm": True},
    class_name="Qwen3ForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "head_size": 128},
)
