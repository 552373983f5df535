"""Llama: rotary positions, RMSNorm, SwiGLU, and a matrix each for queries, keys and values."""

from quadriga.lm.families import Family, Features

FAMILY = Family(
    name="llama",
    features=Features(),
    fixed_args=("sliding_window",),
    class_name="LlamaForCausalLM",
    setting_keys={
        "vocabulary_size": "vocab_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "max_positions": "max_position_embeddings",
        "mlp_width": "intermediate_size",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "norm_epsilon": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
    },
    defaults={"norm_epsilon": 1e-6},
    supported_values={"hidden_act": ("silu", "swish")},
    ignored_keys=("activation_function", "scale_attn_weights"),
    exported_keys=lambda _: {"hidden_act": "silu"},
    body_prefix="model.",
    blocks_name="layers",
    module_names={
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
    },
)
