"""OLMo 2: a Llama with norms after attention and the MLP, and on whole queries and keys."""

from dataclasses import replace

from quadriga.lm.families import Features, llama

FAMILY = replace(
    llama.FAMILY,
    name="olmo2",
    features=Features(input_norms=False, output_norms=True, qk_norm_over="all heads"),
    class_name="Olmo2ForCausalLM",
    defaults={},
    exported_keys=lambda _: {"hidden_act": "silu", "pad_token_id": None},
    module_names={
        **llama.FAMILY.module_names,
        "attention_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)
