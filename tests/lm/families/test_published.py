"""Settings as the makers of each family publish them, in the spelling of `transformers` 4."""

import math

import pytest

from quadriga.lm.hf.settings import read_settings
from quadriga.lm.model.config import LayerKind, RopeScaling
from quadriga.lm.model.transformer import leaf_shapes


def sizes(vocabulary, layers, width, mlp_width, heads, kv_heads, positions):
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
    }


LINEAR = {"rope_type": "linear", "factor": 8.0}
FACTORS = {"short_factor": (1.0,) * 48, "long_factor": (2.0,) * 48}
GEMMA3_4B = {
    "model_type": "gemma3",
    "boi_token_index": 255_999,
    "eos_token_id": [1, 106],
    "mm_tokens_per_image": 256,
    "vision_config": {"model_type": "siglip_vision_model"},
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 34,
        "rope_scaling": LINEAR,
        "sliding_window": 1024,
    },
}
PHI4_MINI = sizes(200_064, 32, 3072, 8192, 24, 8, 131_072) | {
    "model_type": "phi3",
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "lm_head_bias": False,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", **FACTORS},
    "sliding_window": 262_144,
    "tie_word_embeddings": True,
}
MISTRAL = sizes(32_000, 32, 4096, 14_336, 32, 8, 32_768) | {"model_type": "mistral"}
SMOLLM3 = sizes(128_256, 36, 2048, 11_008, 16, 4, 65_536) | {
    "model_type": "smollm3",
    "max_window_layers": 28,
    "rope_theta": 5e6,
    "sliding_window": None,
    "use_sliding_window": False,
}
LONGROPE = RopeScaling(rope_type="longrope", original_max_position_embeddings=4096, **FACTORS)


@pytest.mark.parametrize(
    ("settings", "billions", "kinds"),
    [
        (GEMMA3_4B, 3.88, [(1024, 1e4, None)] * 5 + [(None, 1e6, RopeScaling(**LINEAR))]),
        (PHI4_MINI, 3.84, [(None, 1e4, LONGROPE)]),
        (MISTRAL, 7.24, [(4096, 1e4, None)]),
        (MISTRAL | {"sliding_window": None}, 7.24, [(None, 1e4, None)]),
        (SMOLLM3, 3.08, [(None, 5e6, None)] * 3 + [(None, None, None)]),
    ],
)
def test_what_a_config_json_leaves_out_has_its_family_s_default(settings, billions, kinds):
    config = read_settings(settings, "model")
    assert round(sum(map(math.prod, leaf_shapes(config).values())) / 1e9, 2) == billions
    expected = [LayerKind(*kind) for kind in kinds * config.layers]
    assert config.layer_kinds(config.max_positions) == expected[: config.layers]
