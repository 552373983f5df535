"""A tiny pretrained model in bfloat16, which takes no PyTorch to make."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.corpus.tokenizers.base import Bytes

LLAMA = {"model_type": "llama", "vocab_size": 256, "hidden_size": 8, "intermediate_size": 12}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8}
LLAMA |= {"dtype": "bfloat16"}


def save_base(folder, seed=0):
    layer = {f"self_attn.{part}_proj": (8, 8) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8), "mlp.down_proj": (8, 12)}
    layer |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    shapes = {"model.embed_tokens": (256, 8), "lm_head": (256, 8), "model.norm": (8,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {f"{n}.weight": rng.normal(0, 0.5, s).astype(jnp.bfloat16) for n, s in shapes.items()}
    folder.mkdir(exist_ok=True)
    Bytes().save(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA))
    pytest.importorskip("safetensors.numpy").save_file(tensors, folder / "model.safetensors")
    return str(folder)
