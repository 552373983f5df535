"""What every tokenizer does, and the two that are built in: `char` and `byte`."""

import abc
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadriga.corpus.extra import require
from quadriga.wire.errors import InputError

Tokens = NDArray[np.int32]

CUT_CONTEXT_CHARACTERS = 256
"""How far on each side of a place the text may affect the tokens there."""

_SAMPLED_TOKENS = 512


class Tokenizer(abc.ABC):
    name: str
    vocabulary_size: int

    prefix: tuple[int, ...] = ()
    """The ids that open every document and prompt, such as Llama's beginning-of-text."""

    end_of_text: int | None = None

    @property
    @abc.abstractmethod
    def vocabulary(self) -> Mapping[str, int]:
        """Each token's id, by its spelling in a tokenizer.json."""

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset()

    @abc.abstractmethod
    def encode(self, text: str) -> Tokens:
        """All of the text and nothing else: no prefix, end-of-text, padding or truncation."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abc.abstractmethod
    def to_metadata(self) -> dict[str, Any]:
        """JSON from which `tokenizer_from_metadata` rebuilds it, with no file or network."""

    @abc.abstractmethod
    def transformers_files(self) -> Mapping[str, str]:
        """The texts of the files that `transformers` reads, by name."""

    def encode_batch(self, texts: Sequence[str]) -> Iterator[Tokens]:
        return map(self.encode, texts)

    def prefix_for(self, text: str, ids: Tokens) -> tuple[int, ...]:
        """What to put before a text with these ids: nothing if it spells out the prefix."""
        return ()

    def ends_itself(self, text: str, ids: Tokens) -> bool:
        """Whether a text with these ids spells out the end-of-text, with only space after it."""
        return False

    def encodes_like(self, other: "Tokenizer") -> bool:
        """The digest covers the vocabulary, and the samples how a text is split into it."""
        return self.digest == other.digest and all(
            self.try_encode(text) == other.try_encode(text) for text in self.sample_texts()
        )

    def suits(self, other: "Tokenizer") -> bool:
        """Whether a model with the one can learn from the tokens of the other."""
        return self.encodes_like(other)

    def sample_texts(self) -> list[str]:
        """A long one of tokens from all over the vocabulary, and some of those tokens alone."""
        ids = range(0, self.vocabulary_size, max(self.vocabulary_size // _SAMPLED_TOKENS, 1))
        alone = (self.decode([id_]) for id_ in ids[::16])
        return [self.decode([*ids, *sorted(self.special_ids)]), *alone]

    def try_encode(self, text: str) -> list[int] | None:
        """None if it cannot: one without an unknown token may fail on its own decoded text."""
        try:
            return list(self.encode(text).tolist())
        except InputError:
            return None

    def first_conflict(self, other: "Tokenizer") -> tuple[int, str, str] | None:
        """The lowest id that stands for different tokens in the two, with both spellings."""
        theirs = {id_: token for token, id_ in other.vocabulary.items()}
        pairs = ((id_, token, theirs.get(id_, token)) for token, id_ in self.vocabulary.items())
        return min((pair for pair in pairs if pair[1] != pair[2]), default=None)

    def find_cut(self, text: str, start: int) -> int | None:
        """A place from `start` on that no token spans, if there is one near."""
        return start

    @functools.cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give the same ids, whatever their names."""
        return hashlib.sha256(json.dumps(self._identity()).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Writes it so that `transformers.AutoTokenizer.from_pretrained(folder)` loads it."""
        for name, text in self.transformers_files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")

    def _identity(self) -> object:
        return self.to_metadata()


class Characters(Tokenizer):
    name = "char"

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.vocabulary_size = len(characters)
        points = _code_points(characters)
        # The last entry stands for every higher code point.
        self._ids = np.full(points.max(initial=0) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))

    @staticmethod
    def of(texts: Iterable[str]) -> "Characters":
        """With the characters of these texts as its vocabulary."""
        seen = np.zeros(0x110000, bool)
        for text in texts:
            seen[_code_points(text)] = True
        return Characters("".join(map(chr, np.flatnonzero(seen))))

    @property
    def vocabulary(self) -> Mapping[str, int]:
        return {character: id_ for id_, character in enumerate(self.characters)}

    def encode(self, text: str) -> Tokens:
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            position = int(ids.argmin())
            raise InputError(
                f"{text[position]!r} at position {position} is not in the model's vocabulary, "
                "which has only the characters of its training text."
            )
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.characters[id_] for id_ in ids)

    def to_metadata(self) -> dict[str, Any]:
        return {"characters": self.characters}

    def transformers_files(self) -> Mapping[str, str]:
        return _one_token_each(self.vocabulary, byte_level=False)


class Bytes(Tokenizer):
    name = "byte"
    vocabulary_size = 256

    @property
    def vocabulary(self) -> Mapping[str, int]:
        # GPT-2's alphabet: visible bytes stand for themselves, and the others follow from 256.
        spare = map(chr, range(256, 512))
        symbols = [c if c.isprintable() and c != " " else next(spare) for c in map(chr, range(256))]
        return {symbol: id_ for id_, symbol in enumerate(symbols)}

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode(errors="replace")

    def to_metadata(self) -> dict[str, Any]:
        return {"characters": None}

    def transformers_files(self) -> Mapping[str, str]:
        return _one_token_each(self.vocabulary, byte_level=True)


def transformers_settings(settings: Mapping[str, Any]) -> str:
    """A tokenizer_config.json. Any other class would rebuild tokenizer.json by its own rules."""
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        # `transformers` 4 would add token types, which GPT-2 embeds and Llama's generate refuses.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return json.dumps({**settings, **fixed}, indent=2)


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


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
