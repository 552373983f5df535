"""A tokenizer that the `tokenizers` library runs, made from the texts of its files."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from quadriga.corpus.optional_imports import require
from quadriga.corpus.tokenizers.base import (
    CUT_CONTEXT,
    DEFAULT_TEMPLATE,
    Tokenizer,
    Tokens,
    template_files,
    transformers_settings,
)
from quadriga.wire.errors import InputError

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_TEMPLATE = re.compile(r"(additional_chat_templates/)?[^/]+\.jinja")
_WORD_END = re.compile(r"(?<=\w)\W")
_CUTS_TRIED = 64
_PROBE = "The  Größe of\n\n\t12345 cats isn't 日本語."

Origin = Literal["transformers", "file", "0.1.0"]
"""What made a tokenizer's files: `transformers`, whose settings are complete; or else they are a
folder's own, of which tokenizer.json alone decides the tokens. Records of 0.1.0 name no origin."""


class HfTokenizer(Tokenizer):
    def __init__(self, name: str, files: Mapping[str, str], origin: Origin = "0.1.0") -> None:
        """`files` has the texts of tokenizer.json and of any settings and chat templates."""
        library = require("tokenizers", f"The tokenizer {name}")
        self.name, self.files, self.origin = name, dict(files), origin
        try:
            self._library = library.Tokenizer.from_str(files[DEFINITION])
            self._library.no_truncation()
            self._library.no_padding()
            self._library.encode_special_tokens = origin == "transformers" and bool(
                self.settings(SETTINGS).get("split_special_tokens")
            )
            self.prefix, self.end_of_text = self._find_prefix(), self._find_end_of_text()
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{name} is not a tokenizer that can be read: {error}.") from None
        if isinstance(self._library.model, library.models.BPE):
            self._library.model.dropout = None
        self.vocabulary = self._library.get_vocab()
        self.special_ids = frozenset(self._library.get_added_tokens_decoder())
        self.vocabulary_size = max(self.vocabulary.values(), default=-1) + 1
        self.chat_templates = self._find_templates()

    def encode(self, text: str) -> Tokens:
        return next(self.encode_batch([text]))

    def encode_batch(self, texts: Sequence[str]) -> Iterator[Tokens]:
        for encoding in self._encodings(self._library.encode_batch_fast, texts):
            yield np.array(encoding.ids, np.int32)

    def encode_located(self, texts: Sequence[str]) -> Iterator[tuple[Tokens, Tokens]]:
        for encoding in self._encodings(self._library.encode_batch, texts):
            offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int32)
            yield np.array(encoding.ids, np.int32), offsets.reshape(-1, 2)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._library.decode([int(id_) for id_ in ids], skip_special_tokens=False))

    def decode_without_special(self, ids: Iterable[int]) -> str:
        return str(self._library.decode([int(id_) for id_ in ids], skip_special_tokens=True))

    def with_templates(self, templates: Mapping[str, str]) -> Self:
        other = super().with_templates(templates)
        kept = {name: text for name, text in self.files.items() if not _TEMPLATE.fullmatch(name)}
        settings = self.settings(SETTINGS)
        if settings.pop("chat_template", None):
            kept[SETTINGS] = json.dumps(settings)
        other.files = kept | template_files(templates)
        return other

    def named_tokens(self) -> dict[str, str]:
        settings = self.settings(SETTINGS)
        named = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
        if self.end_of_text is not None:
            named["eos_token"] = self._library.id_to_token(self.end_of_text)
        return {key: token for key, token in named.items() if token}

    def find_cut(self, text: str, start: int) -> int | None:
        """Finds a word's end where the text that follows does not change the tokens before."""
        reach = CUT_CONTEXT
        word_ends = (match.start() for match in _WORD_END.finditer(text, start, len(text) - reach))
        for cut in itertools.islice(word_ends, _CUTS_TRIED):
            alone = self.encode(text[cut - reach : cut])
            if np.array_equal(self.encode(text[cut - reach : cut + reach])[: len(alone)], alone):
                return cut
        return None

    def ends_itself(self, text: str, ids: Tokens) -> bool:
        if self.end_of_text is None:
            return False
        marker = self._library.id_to_token(self.end_of_text)
        is_last = len(ids) > 0 and ids[-1] == self.end_of_text
        return bool(is_last or (text.rstrip().endswith(marker) and self.end_of_text in ids))

    def prefix_for(self, text: str, ids: Tokens) -> tuple[int, ...]:
        if not self.prefix or tuple(ids[: len(self.prefix)]) == self.prefix:
            return ()
        marker = "".join(map(self._library.id_to_token, self.prefix))
        return () if text.lstrip().startswith(marker) and self.prefix[0] in ids else self.prefix

    def to_metadata(self) -> dict[str, Any]:
        return {"tokenizer": {"name": self.name, "files": self.files, "origin": self.origin}}

    def transformers_files(self) -> Mapping[str, str]:
        settings = self.settings(SETTINGS)
        for key in ("auto_map", "added_tokens_decoder"):
            settings.pop(key, None)
        # `transformers` would give a new id to a special token that training did not know.
        for key in [key for key in settings if key.endswith("_token")]:
            if (token := _spelling(settings[key])) and token not in self.vocabulary:
                del settings[key]
        # `transformers` 4 fails on a list under the newer name, and 5 reads both names.
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if others := settings.get("additional_special_tokens"):
            known = [token for token in others if _spelling(token) in self.vocabulary]
            settings["additional_special_tokens"] = known
        if "split_special_tokens" in settings:
            settings["split_special_tokens"] = self._library.encode_special_tokens
        if self.end_of_text is not None:
            settings["eos_token"] = self._library.id_to_token(self.end_of_text)
        templates = {name: text for name, text in self.files.items() if _TEMPLATE.fullmatch(name)}
        return templates | {
            DEFINITION: self._library.to_str(),
            SETTINGS: transformers_settings(settings),
        }

    def settings(self, file: str) -> dict[str, Any]:
        """Parses one of its JSON files, or returns an empty dict if it has no such file."""
        return dict(json.loads(self.files.get(file, "{}")))

    def _identity(self) -> object:
        # The file itself would not do, since it differs with each program that saves it.
        probe = self._library.normalizer.normalize_str(_PROBE) if self._library.normalizer else None
        return sorted(self.vocabulary.items()), probe or _PROBE, self.prefix

    def _encodings(self, encode: Callable[..., list[Any]], texts: Sequence[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(f"{self.name} cannot encode this text: {error}.") from None

    def _find_templates(self) -> dict[str, str]:
        """Templates in files of their own take the place of those in the settings."""
        files = {name: text for name, text in self.files.items() if _TEMPLATE.fullmatch(name)}
        if files:
            names = {name: name.partition("/")[2].removesuffix(".jinja") for name in files}
            return {names[name] or DEFAULT_TEMPLATE: text for name, text in files.items()}
        inline = self.settings(SETTINGS).get("chat_template") or {}
        if isinstance(inline, list):
            return {entry["name"]: entry["template"] for entry in inline}
        return {DEFAULT_TEMPLATE: inline} if isinstance(inline, str) else dict(inline)

    def _find_prefix(self) -> tuple[int, ...]:
        """Finds the ids that the tokenizer's post-processor puts before a text."""
        marked = self._library.encode(self._library.id_to_token(0) or "")
        opening = itertools.takewhile(lambda sequence: sequence is None, marked.sequence_ids)
        return tuple(marked.ids[: len(list(opening))])

    def _find_end_of_text(self) -> int | None:
        ids = self.settings("config.json").get("eos_token_id")
        if token := self.settings(SETTINGS).get("eos_token"):
            named = [_spelling(token)]
        else:
            named = [self._library.id_to_token(id_) for id_ in listed_ids(ids)]
        usual = () if self.origin == "transformers" else _USUAL_ENDS
        found = (self._library.token_to_id(name) for name in (*named, *usual) if name)
        return next((int(id_) for id_ in found if id_ is not None), None)


def listed_ids(setting: int | Sequence[int] | None) -> list[int]:
    """Reads a setting such as eos_token_id, which may hold one id, several or none."""
    return [] if setting is None else list(setting) if isinstance(setting, Sequence) else [setting]


def _spelling(setting: object) -> str | None:
    """Gives the token that a setting names, either as text or as a mapping with options."""
    token = setting.get("content") if isinstance(setting, dict) else setting
    return token if isinstance(token, str) else None
