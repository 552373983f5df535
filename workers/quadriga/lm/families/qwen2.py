"""Qwen2: a Llama with biases on its queries, keys and values."""

from dataclasses import replace

from quadriga.lm.families import llama

FAMILY = replace(
    llama.FAMILY,
    name="qwen2",
    stored_as={"architecture": "llama", "qkv_bias": True},
    class_name="Qwen2ForCausalLM",
    # The window applies only with use_sliding_window, which is refused.
    ignored_keys=(*llama.FAMILY.ignored_keys, "sliding_window"),
)
