"""What `transformers` calls each weight, and which way round it keeps it."""

import re

from quadriga.lm.model.config import Config

HEAD = "lm_head.weight"

_GPT2_MODULES = {
    "embed": "wte",
    "position": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "attention/qkv": "attn.c_attn",
    "attention/out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp/up": "mlp.c_fc",
    "mlp/down": "mlp.c_proj",
}
_LLAMA_MODULES = {
    "embed": "embed_tokens",
    "final_norm": "norm",
    "attention_norm": "input_layernorm",
    "attention/q": "self_attn.q_proj",
    "attention/k": "self_attn.k_proj",
    "attention/v": "self_attn.v_proj",
    "attention/q_norm": "self_attn.q_norm",
    "attention/k_norm": "self_attn.k_norm",
    "attention/out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/up": "mlp.up_proj",
    "mlp/down": "mlp.down_proj",
}
_NAME = re.compile(r"(?:blocks/(\d+)/)?(.+)/(\w+)")


def body_prefix(config: Config) -> str:
    """It opens every name but the head's. Some checkpoints leave it out."""
    return "transformer." if config.is_gpt2 else "model."


def their_name(config: Config, name: str) -> str:
    ((layer, module, kind),) = _NAME.findall(name)
    if module == "head":
        return HEAD
    blocks, modules = ("h", _GPT2_MODULES) if config.is_gpt2 else ("layers", _LLAMA_MODULES)
    block = f"{blocks}.{layer}." if layer else ""
    return f"{body_prefix(config)}{block}{modules[module]}.{'bias' if kind == 'bias' else 'weight'}"


def is_transposed(config: Config, name: str) -> bool:
    """PyTorch's Linear is [output, input]. GPT-2's blocks do not use it."""
    return name == "head/kernel" or (name.endswith("/kernel") and not config.is_gpt2)
