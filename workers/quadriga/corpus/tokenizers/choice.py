"""Finds the tokenizer that a user names, or that a checkpoint or a folder of shards recorded."""

import difflib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from quadriga.corpus.tokenizers.auto import auto_tokenizer
from quadriga.corpus.tokenizers.base import Bytes, Characters, Tokenizer
from quadriga.corpus.tokenizers.hugging_face import DEFINITION, SETTINGS, HfTokenizer
from quadriga.wire.errors import InputError

TOKENIZER_FILE = "quadriga-tokenizer.json"
"""The file in a folder of shards that holds their tokenizer's metadata."""

_TEMPLATE = "chat_template.jinja"
_COMPANIONS = (SETTINGS, "config.json", "special_tokens_map.json", "added_tokens.json")
"""The files beside a tokenizer.json that may change its tokens."""


def load_tokenizer(name: str, texts: Iterable[str] = (), key: str = "args.tokenizer") -> Tokenizer:
    """Loads `char`, `byte`, a path or a Hugging Face name. Only `char` reads `texts`."""
    if not name:
        raise InputError(f"{key} is empty. Use char, byte, a Hugging Face name or a path.")
    path = Path(name).expanduser()
    if name == Characters.name:
        return Characters.of(texts)
    if name == Bytes.name:
        return Bytes()
    if (path / TOKENIZER_FILE).exists():
        return recorded_tokenizer(path)
    if path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~")):
        return _from_path(path)
    for built_in in difflib.get_close_matches(name.lower(), (Characters.name, Bytes.name), n=1):
        raise InputError(f"{key} cannot be {name!r}. Did you mean {built_in!r}?")
    return auto_tokenizer(name, name)


def tokenizer_from_metadata(metadata: Mapping[str, Any]) -> Tokenizer:
    """Reverses `Tokenizer.to_metadata`, ignoring any other keys."""
    if "tokenizer" in metadata:
        return HfTokenizer(**metadata["tokenizer"])
    plain = Bytes() if metadata["characters"] is None else Characters(metadata["characters"])
    return plain.with_templates(metadata.get("chat_templates", {}))


def recorded_tokenizer(folder: Path) -> Tokenizer:
    try:
        return parse_recorded_tokenizer(str(folder), (folder / TOKENIZER_FILE).read_bytes())
    except OSError as error:
        raise _unreadable(str(folder), error) from None


def parse_recorded_tokenizer(folder: str, content: bytes) -> Tokenizer:
    try:
        return tokenizer_from_metadata(json.loads(content))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise _unreadable(folder, error) from None


def _unreadable(folder: str, error: Exception) -> InputError:
    path = f"{folder}/{TOKENIZER_FILE}"
    return InputError(f"{path} cannot be read ({error}). Copy the whole folder again.")


def _from_path(path: Path) -> HfTokenizer:
    """`path` is a tokenizer's folder, or a tokenizer.json under any name."""
    folder, definition = (path, path / DEFINITION) if path.is_dir() else (path.parent, path)
    beside = [name for name in (*_COMPANIONS, _TEMPLATE) if (folder / name).exists()]
    files = {name: _read(folder / name) for name in beside}
    if files.keys().isdisjoint(_COMPANIONS):
        # `transformers` would take the file as it is, and takes seconds to import.
        return HfTokenizer(str(path), files | {DEFINITION: _read(definition)}, "file")
    if path.is_dir():
        tokenizer = auto_tokenizer(str(folder), str(path))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in (files | {DEFINITION: _read(definition)}).items():
                Path(scratch, name).write_text(text, encoding="utf-8")
            tokenizer = auto_tokenizer(scratch, str(path))
    if SETTINGS in files or tokenizer.end_of_text is not None:
        return tokenizer
    # `transformers` did not save it, so it may name no end-of-text by oversight: look for one.
    return HfTokenizer(str(path), files | tokenizer.files, "file")


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.name in _COMPANIONS:
            dict(json.loads(text))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} cannot be read ({getattr(error, 'strerror', 'it is not UTF-8')}). "
            f"Name a {DEFINITION}, or a folder that save_pretrained wrote."
        ) from None
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path.parent}: its {path.name} is not a JSON object ({error}). Mend that file."
        ) from None
    return text
