"""A tiny model, prompts and rewards for GRPO. Its completions end at many lengths."""

import json

import numpy as np
import safetensors.numpy

from tests.support.tokenizer_folders import spacing_tokenizer, with_companions

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ 'Y:' if message.role == 'assistant' else 'd:' }}{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}Y:{% endif %}"
)
PROMPTS = ["7=", "yes id=", "id 77 is yes:", "d", "7 7 7=", "eyes:", "side=", "yd7"]
ARGS = {"generations": 4, "max_new_tokens": 6, "eval_prompts": 0}


def save_model(folder):
    tokenizer = spacing_tokenizer()
    size = tokenizer.get_vocab_size()
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size}
    config |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 32, "eos_token_id": 2}
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE} | tokens
    with_companions(tokenizer, folder, config=config, tokenizer_config=settings)
    matrices = [f"self_attn.{part}" for part in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes = {"model.embed_tokens": (size, 8), "lm_head": (size, 8)}
    shapes |= {f"model.layers.0.{name}_proj": (8, 8) for name in matrices}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    tensors |= {f"model.{name}": np.ones(8) for name in norms}
    tensors["model.embed_tokens"][:, 0] = tensors["lm_head"][2, 0] = 0.8  # The end is likely.
    named = {f"{name}.weight": np.float32(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    return str(folder)


def records(*, as_messages=False):
    return [
        {"prompt": [{"role": "user", "content": text}] if as_messages else text, "number": number}
        for number, text in enumerate(PROMPTS)
    ]


def save_records(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return str(path)


def spelled(completions, number, **others):
    texts = (text if isinstance(text, str) else text[0]["content"] for text in completions)
    return [len(text) + own * text.count("7") for text, own in zip(texts, number, strict=True)]


def even(completion_ids, **others):
    return [None if ids[0] % 3 == 0 else float(ids[0] % 2) for ids in completion_ids]
