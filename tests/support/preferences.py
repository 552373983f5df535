"""Pairs of answers, and a tiny chat model to train on them."""

import json

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

WORDS = ["one", "for", "the", "two", "at", "a", "play"]
TEMPLATE = (
    "{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def text_pairs(count=20):
    rng = np.random.default_rng(0)

    def words(*first):
        return " ".join([*first, *rng.choice(WORDS, rng.integers(1, 6))])

    return [
        {"prompt": words(), "chosen": words("", "one"), "rejected": words("", "two")}
        for _ in range(count)
    ]


def as_chat(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": roles[name], "content": text.strip()}] for name, text in pair.items()}


def implicit(pair):
    return {name: pair["prompt"] + pair[name] for name in ("chosen", "rejected")}


def save_chat_model(folder):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<|turn|>", "<|end|>"], show_progress=False)
    words = [*WORDS, "user", "assistant", "system"]
    tokenizer.train_from_iterator([*words, " ".join(["\n", *words]), "\n"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"eos_token": "<|end|>", "pad_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    size = tokenizer.get_vocab_size()
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    config |= {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 1}))
    matrices = [f"self_attn.{part}" for part in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes = {f"layers.0.{name}_proj": (8, 8) for name in matrices} | dict.fromkeys(norms, (8,))
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": np.float32(rng.normal(0, 0.5, shape))
        for name, shape in (shapes | {"embed_tokens": (size, 8)}).items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
