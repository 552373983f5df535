"""GPT-2: learned positions, LayerNorm, biases, GELU, and the embedding as the output layer."""

from quadriga.lm.families import Family, Features

FAMILY = Family(
    name="gpt2",
    features=Features(
        rotary_positions=False,
        layer_norm=True,
        biases=True,
        fused_qkv=True,
        gated_mlp=False,
        activation="gelu",
        ties_embeddings=True,
    ),
    fixed_args=("kv_heads", "head_size", "rope_theta", "sliding_window"),
    class_name="GPT2LMHeadModel",
    setting_keys={
        "vocabulary_size": "vocab_size",
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "max_positions": "n_positions",
        "mlp_width": "n_inner",
        "norm_epsilon": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
    },
    supported_values={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
    },
    ignored_keys=("hidden_act",),
    exported_keys=lambda settings: {
        "activation_function": "gelu_new",
        "attn_pdrop": 0.0,
        "embd_pdrop": settings["dropout"],
        "resid_pdrop": settings["dropout"],
    },
    body_prefix="transformer.",
    blocks_name="h",
    module_names={
        "embed": "wte",
        "position": "wpe",
        "final_norm": "ln_f",
        "attention_norm": "ln_1",
        "attention/qkv": "attn.c_attn",
        "attention/out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp/up": "mlp.c_fc",
        "mlp/down": "mlp.c_proj",
    },
    transposes_kernels=False,
)
