"""Small corpora and real tokenizers that are trained on the spot."""

import json
import random

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from quadriga.corpus.shards.format import open_shards

END = "<|endoftext|>"
_WORDS = ["the", "horse", "isn't", "Größe", "日本語", "🐎", "1234567", "chariot", "e\u0301", END]
_GAPS = [" ", " ", " ", "\n", "\n\n", ".\n", ", ", "   ", "\t", "'s ", "。", ""]
_QWEN_WORDS = r"'s|'t|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"


def prose(words, seed=0):
    chance = random.Random(seed)
    return "".join(chance.choice(_WORDS) + chance.choice(_GAPS) for _ in range(words))


def train_tokenizer(style):
    """In the manner of gpt2, qwen or llama. The last splits no words, and opens with <s>."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if style == "llama":
        alphabet = []
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    else:
        split = [pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")] if style == "qwen" else []
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=[END, "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([prose(20, seed) for seed in range(100)], trainer)
    return tokenizer


def saved(tokenizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_texts(path, texts):
    return write_json_lines(path, ({"text": text} for text in texts))


def documents_in(folder):
    """The ids of each document in a folder of shards."""
    documents = []
    for span in open_shards(folder).shards:
        shard = span.load()
        rest, *whole = (part.tolist() for part in np.split(shard.tokens, shard.starts))
        if rest:
            documents[-1] += rest
        documents += whole
    return documents


def all_rows(rows):
    return rows.__getitems__(range(len(rows)))


def learned_pairs(*sources):
    """Every token that is a target, after the token before it."""
    return sorted(
        pair
        for rows in map(all_rows, sources)
        for pair in zip(
            *(rows[f][rows["mask"]].tolist() for f in ("tokens", "targets")), strict=True
        )
    )


def shown(rows):
    """Rows of bytes as text: what the model reads, and its targets with a dot for the masked."""
    batch = all_rows(rows)
    targets = np.where(batch["mask"], batch["targets"], ord("."))
    texts = [[bytes(row).decode() for row in part.tolist()] for part in (batch["tokens"], targets)]
    return [(read.replace("\0", "_"), learned) for read, learned in zip(*texts, strict=True)]


def write_pairs(path, pairs):
    return write_json_lines(path, ({"prompt": p, "completion": c} for p, c in pairs))


def write_bin(path, ids):
    np.array(ids, "<u2").tofile(path)
