"""A tiny chat model's folder, written without PyTorch."""

import numpy as np
import safetensors.numpy

from tests.support.tokenizer_folders import spacing_tokenizer, with_companions

TOKEN_IDS = {"bos_token_id": 3, "eos_token_id": 2, "pad_token_id": 0}
GENERATION = TOKEN_IDS | {"eos_token_id": [2, 3], "do_sample": True, "temperature": 0.6}
CHAT_TEMPLATE = "{{ messages[0].content }}<|eot|>"


def save_llama(folder, **files):
    """With random weights. `files` replace its JSON files, by their names without the suffix."""
    tokenizer = spacing_tokenizer()
    size = tokenizer.get_vocab_size()
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": 4, "intermediate_size": 4}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 8}
    usual = {
        "config": config | TOKEN_IDS,
        "generation_config": GENERATION,
        "tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "chat_template": CHAT_TEMPLATE},
    }
    with_companions(tokenizer, folder, **usual | files)
    matrices = [f"self_attn.{part}" for part in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes = {"model.embed_tokens": (size, 4), "lm_head": (size, 4)}
    shapes |= {f"model.layers.0.{name}_proj": (4, 4) for name in matrices}
    shapes |= {f"model.{name}": (4,) for name in norms}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": np.float32(rng.normal(size=s)) for name, s in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return str(folder)
