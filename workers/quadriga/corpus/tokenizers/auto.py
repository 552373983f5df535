"""Asks `transformers.AutoTokenizer` what a folder's many tokenizer files add up to.

The answer is one tokenizer.json with its settings, which the `tokenizers` library runs alone.
Shards and checkpoints record it, so they keep their tokens whatever `transformers` is installed.
"""

import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from quadriga.corpus.optional_imports import require
from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.hugging_face import DEFINITION, SETTINGS, HfTokenizer
from quadriga.wire.errors import InputError

_MACHINE_SPECIFIC_KEYS = ("is_local", "local_files_only")


def auto_tokenizer(location: str, name: str) -> HfTokenizer:
    """Loads the tokenizer of a folder or a Hub repository, which messages call `name`."""
    theirs = _load(location, name)
    try:
        tokenizer = HfTokenizer(name, _files(theirs), "transformers")
    except Exception as error:  # A class that works in Python has no tokenizer.json to give.
        raise _not_portable(name, theirs) from error
    # Where the files are missing, `transformers` makes up a tokenizer of special tokens alone.
    if len(tokenizer.vocabulary.keys() - theirs.get_added_vocab().keys()) < 2:
        raise InputError(
            f"{name} has no {DEFINITION}, nor other files with a vocabulary. Save a tokenizer "
            "there with save_pretrained, or name another (in a job, args.tokenizer)."
        )
    if not _agree(tokenizer, theirs):
        raise _not_portable(name, theirs)
    return tokenizer


def check_read_back(tokenizer: Tokenizer, folder: Path) -> None:
    """Refuses a saved tokenizer that `transformers` rebuilds so that it gives other tokens."""
    theirs = _load(str(folder), f"the saved {tokenizer.name}")
    if not _agree(tokenizer, theirs):
        raise InputError(
            f"transformers reads the tokenizer of this type of model as a {type(theirs).__name__}, "
            f"which gives other tokens than {tokenizer.name} gave in training. Train with the "
            "model's own tokenizer, or take the weights with load_params."
        )


def _load(location: str, name: str) -> Any:
    # Without PyTorch, importing it prints that no model can be used, which would mislead here.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    library = require("transformers", f"The tokenizer {name}")
    try:
        return library.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # `transformers` raises errors of many unrelated types here.
        cause = " ".join(str(error).split())
        # This refusal is a plain ValueError, so only its text tells it from a damaged file.
        if "trust_remote_code" in cause:
            raise InputError(
                f"The tokenizer {name} needs code of its own, which Quadriga never runs. Name one "
                "that transformers loads without trust_remote_code."
            ) from None
        advice = (
            "Save it there again with save_pretrained."
            if Path(location).is_dir()
            else "It is not char, byte or a path, so it was looked for on the Hugging Face Hub. "
            "Check the name and the network; a gated model needs HF_TOKEN."
        )
        raise InputError(
            f"transformers cannot load the tokenizer {name} ({type(error).__name__}: {cause}). "
            f"{advice}"
        ) from None


def _files(theirs: Any) -> dict[str, str]:
    definition = theirs.backend_tokenizer.to_str()
    with tempfile.TemporaryDirectory() as scratch:
        theirs.save_pretrained(scratch)
        settings = json.loads(Path(scratch, SETTINGS).read_bytes())
        templates = {
            path.relative_to(scratch).as_posix(): path.read_text(encoding="utf-8")
            for path in sorted(Path(scratch).rglob("*.jinja"))
        }
    settings = {key: value for key, value in settings.items() if key not in _MACHINE_SPECIFIC_KEYS}
    return {DEFINITION: definition, SETTINGS: json.dumps(settings), **templates}


def _agree(ours: Tokenizer, theirs: Any) -> bool:
    if hasattr(model := theirs.backend_tokenizer.model, "dropout"):
        model.dropout = None
    encode = functools.partial(theirs, add_special_tokens=False, verbose=False)
    return ours.agrees_with(lambda text: encode(text)["input_ids"])


def _not_portable(name: str, theirs: Any) -> InputError:
    return InputError(
        f"The tokenizer {name} is a {type(theirs).__name__}, whose tokens depend on Python code "
        f"that a checkpoint cannot carry. Name one that a {DEFINITION} describes in full."
    )
