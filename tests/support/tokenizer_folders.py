"""A tiny tokenizer in the manner of Llama 2, and folders with a tokenizer's companion files."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.support.corpora import saved

_MERGES = [("7", "7"), ("▁", "77"), ("i", "d"), ("▁", "id"), ("e", "s"), ("y", "es"), ("▁", "yes")]


def spacing_tokenizer(style="prepend"):
    """It opens every text with "▁": by its normalizer, or with "metaspace" by its pre-tokenizer."""
    markers = ["<unk>", "<s>", "</s>", "<|eot|>"]
    tokens = [*markers, *"▁7deisy=:\nY", *map("".join, _MERGES)]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, _MERGES, unk_token="<unk>", fuse_unk=True)
    )
    tokenizer.add_special_tokens(markers)
    if style == "prepend":
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer


def with_companions(tokenizer, folder, **files):
    """Each keyword is a JSON file's name without its suffix."""
    saved(tokenizer, folder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)
