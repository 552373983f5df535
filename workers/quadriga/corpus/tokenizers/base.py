"""The interface of all tokenizers, and the two that are built in: `char` and `byte`."""

import abc
import copy
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quadriga.corpus.optional_imports import require
from quadriga.wire.errors import InputError

Tokens = NDArray[np.int32]
Encode = Callable[[str], Iterable[int]]

CUT_CONTEXT = 256
"""This many characters on each side of an offset may affect the tokens there."""

DEFAULT_TEMPLATE = "default"

_SAMPLED_TOKENS = 512


class Tokenizer(abc.ABC):
    name: str
    vocabulary_size: int
    vocabulary: Mapping[str, int]
    """Each token's id, by its spelling in a tokenizer.json."""

    prefix: tuple[int, ...] = ()
    """The ids that open every document and prompt, such as Llama's beginning-of-text."""

    end_of_text: int | None = None
    special_ids: frozenset[int] = frozenset()
    chat_templates: Mapping[str, str] = {}
    """By name. Most models have only a `default`, and some also a `tool_use`."""

    @abc.abstractmethod
    def encode(self, text: str) -> Tokens:
        """Encodes exactly the text, with no prefix, end-of-text, padding or truncation."""

    @abc.abstractmethod
    def encode_located(self, texts: Sequence[str]) -> Iterator[tuple[Tokens, Tokens]]:
        """Also gives a row for each token, with the offsets at which its text begins and ends."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abc.abstractmethod
    def to_metadata(self) -> dict[str, Any]:
        """Returns JSON from which `tokenizer_from_metadata` rebuilds it without any file."""

    @abc.abstractmethod
    def transformers_files(self) -> Mapping[str, str]:
        """Returns the contents of the files that `transformers` reads, by name."""

    def encode_batch(self, texts: Sequence[str]) -> Iterator[Tokens]:
        return map(self.encode, texts)

    def decode_without_special(self, ids: Iterable[int]) -> str:
        """Decodes as `transformers` does with `skip_special_tokens`."""
        return self.decode(ids)

    def with_templates(self, templates: Mapping[str, str]) -> Self:
        """Returns a copy with these chat templates in place of its own."""
        other = copy.copy(self)
        other.chat_templates = dict(templates)
        return other

    def named_tokens(self) -> dict[str, str]:
        """Spells the special tokens that a chat template knows by name, such as `bos_token`."""
        return {}

    def prefix_for(self, text: str, ids: Tokens) -> tuple[int, ...]:
        """Gives the ids to put before a text: none if the text spells out the prefix itself."""
        return ()

    def ends_itself(self, text: str, ids: Tokens) -> bool:
        """Tells whether a text ends by spelling out the end-of-text, apart from white space."""
        return False

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Compares the vocabularies by their digests, and the splitting rules on sample texts."""
        return self.digest == other.digest and self.agrees_with(other.encode)

    def agrees_with(self, encode: Encode) -> bool:
        """Compares a long text of tokens from all over the vocabulary, and some single tokens."""
        ids = range(0, self.vocabulary_size, max(self.vocabulary_size // _SAMPLED_TOKENS, 1))
        samples = [[*ids, *sorted(self.special_ids)], *([id_] for id_ in ids[::16])]
        texts = map(self.decode, samples)
        return all(_try_encode(self.encode, text) == _try_encode(encode, text) for text in texts)

    def first_conflict(self, other: "Tokenizer") -> tuple[int, str, str] | None:
        """Finds the lowest id that stands for different tokens in the two, and both spellings."""
        theirs = {id_: token for token, id_ in other.vocabulary.items()}
        pairs = ((id_, token, theirs.get(id_, token)) for token, id_ in self.vocabulary.items())
        return min((pair for pair in pairs if pair[1] != pair[2]), default=None)

    def find_cut(self, text: str, start: int) -> int | None:
        """Finds an offset at or soon after `start` that no token spans, if there is one."""
        return start

    @functools.cached_property
    def digest(self) -> str:
        """This is equal for tokenizers that give the same ids, whatever their names."""
        return hashlib.sha256(json.dumps(self._identity()).encode()).hexdigest()

    @property
    def template_digest(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.chat_templates.items())).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Writes it so that `transformers.AutoTokenizer.from_pretrained(folder)` loads it."""
        for name, text in self.transformers_files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")

    def _identity(self) -> object:
        return {"characters": self.to_metadata()["characters"]}

    def _template_metadata(self) -> dict[str, Any]:
        return {"chat_templates": dict(self.chat_templates)} if self.chat_templates else {}


class Characters(Tokenizer):
    name = "char"

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.vocabulary_size = len(characters)
        self.vocabulary = {character: id_ for id_, character in enumerate(characters)}
        points = _code_points(characters)
        # The last entry stands for every higher code point.
        self._ids = np.full(points.max(initial=0) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))

    @staticmethod
    def of(texts: Iterable[str]) -> "Characters":
        """Makes the tokenizer whose vocabulary is the characters of these texts."""
        seen = np.zeros(0x110000, bool)
        for text in texts:
            seen[_code_points(text)] = True
        return Characters("".join(map(chr, np.flatnonzero(seen))))

    def encode(self, text: str) -> Tokens:
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            position = int(ids.argmin())
            raise InputError(
                f"{text[position]!r} at position {position} is not in the model's vocabulary, "
                "which has only the characters of its training text."
            )
        return ids

    def encode_located(self, texts: Sequence[str]) -> Iterator[tuple[Tokens, Tokens]]:
        return ((self.encode(text), _located(np.arange(len(text)))) for text in texts)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.characters[id_] for id_ in ids)

    def to_metadata(self) -> dict[str, Any]:
        return {"characters": self.characters, **self._template_metadata()}

    def transformers_files(self) -> Mapping[str, str]:
        return _one_token_each(self.vocabulary, byte_level=False) | template_files(
            self.chat_templates
        )


class Bytes(Tokenizer):
    name = "byte"
    vocabulary_size = 256

    def __init__(self) -> None:
        # GPT-2's alphabet: visible bytes stand for themselves, and the others follow from 256.
        spare = map(chr, range(256, 512))
        symbols = [c if c.isprintable() and c != " " else next(spare) for c in map(chr, range(256))]
        self.vocabulary = {symbol: id_ for id_, symbol in enumerate(symbols)}

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def encode_located(self, texts: Sequence[str]) -> Iterator[tuple[Tokens, Tokens]]:
        for ids in map(self.encode, texts):
            opens_character = ids & 0xC0 != 0x80
            yield ids, _located(opens_character.cumsum() - 1)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode(errors="replace")

    def to_metadata(self) -> dict[str, Any]:
        return {"characters": None, **self._template_metadata()}

    def transformers_files(self) -> Mapping[str, str]:
        return _one_token_each(self.vocabulary, byte_level=True) | template_files(
            self.chat_templates
        )


def transformers_settings(settings: Mapping[str, Any]) -> str:
    """Makes a tokenizer_config.json that has `transformers` use tokenizer.json as it is."""
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        # `transformers` 4 would add token types, which GPT-2 embeds and Llama's generate refuses.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return json.dumps({**settings, **fixed}, indent=2)


def template_files(templates: Mapping[str, str]) -> dict[str, str]:
    """Names the files in which `transformers` looks for chat templates."""
    stems = {name: f"additional_chat_templates/{name}" for name in templates}
    stems[DEFAULT_TEMPLATE] = "chat_template"
    return {f"{stems[name]}.jinja": text for name, text in templates.items()}


def _located(characters: NDArray[Any]) -> Tokens:
    return np.stack([characters, characters + 1], axis=1).astype(np.int32)


def _one_token_each(vocabulary: Mapping[str, int], *, byte_level: bool) -> dict[str, str]:
    library = require("tokenizers", "Saving a tokenizer")
    # Without this stand-in, which has no id and so fails, an unknown character is dropped.
    unknown = None if byte_level else "<a character that the training text lacks>"
    tokenizer = library.Tokenizer(library.models.BPE(vocabulary, merges=[], unk_token=unknown))
    tokenizer.decoder = library.decoders.ByteLevel() if byte_level else library.decoders.Fuse()
    if byte_level:
        tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": transformers_settings({}),
    }


def _try_encode(encode: Encode, text: str) -> list[int] | None:
    """Returns None on failure, as a tokenizer with no unknown token may fail on a sample."""
    try:
        return list(encode(text))
    except Exception:  # The `tokenizers` library raises nothing narrower.
        return None


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
