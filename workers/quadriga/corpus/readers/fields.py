"""Chooses which fields of a file's records to read."""

import dataclasses
import reprlib
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, Self

from quadriga.wire.errors import InputError, listed

Kind = Literal["text", "pair", "messages", "alpaca"]

_CHATS: list[tuple[Kind, tuple[str, ...]]] = [
    ("messages", ("messages",)),
    ("messages", ("conversations",)),
    ("messages", ("conversation",)),
    ("alpaca", ("instruction", "output")),
]


class Choice(NamedTuple):
    kind: Kind
    names: list[str]
    """As the file spells them."""


@dataclasses.dataclass(frozen=True)
class FieldNames:
    """The names of the record fields that the user chose to read, if any."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    prefers_chats: bool = dataclasses.field(default=False, compare=False)
    """Whether a record with both a chat and a `text` is a chat, as it is if there is a template."""

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.completion):
            raise InputError("Choose a text field, or prompt and completion fields, but not both.")

    def preferring_chats(self, has_template: bool) -> Self:
        return dataclasses.replace(self, prefers_chats=has_template)

    def choose(self, names: Sequence[str], place: str) -> Choice:
        """Picks from a file's field `names` those to read."""
        for kind, wanted in self._choices():
            if all(found := [find_name(name, names) for name in wanted]):
                return Choice(kind, found)
        sought = ", nor ".join(" with ".join(map(repr, wanted)) for _, wanted in self._choices())
        raise InputError(
            f"{place}: the fields are {reprlib.repr(list(names))}, with no {sought}. Choose "
            "with --text-field, or --prompt-field and --completion-field (in a job, "
            "args.text_field and so on), or name the file .txt if it is plain text."
        )

    def _choices(self) -> list[tuple[Kind, tuple[str, ...]]]:
        pair = (self.prompt or "prompt", self.completion or "completion")
        if self.text:
            return [("text", (self.text,))]
        if self.prompt or self.completion:
            return [("pair", pair)]
        if self.prefers_chats:
            return [("pair", pair), *_CHATS, ("text", ("text",))]
        return [("pair", pair), ("text", ("text",)), *_CHATS]


def required_name(wanted: str, names: Collection[str], key: str) -> str:
    """As `find_name`, but raises InputError. `key` is the setting that names the field."""
    if not (found := find_name(wanted, names)):
        raise InputError(
            f"the fields are {listed(list(map(repr, names))) or 'none'}, with no {wanted!r}. Add "
            f"it, or name the field to read in {key}."
        )
    return found


def find_name(wanted: str, names: Iterable[str]) -> str:
    """Returns the name that is `wanted`, perhaps in another case or with spaces, or else ""."""
    exact = {name: name for name in names}
    known = {name.strip().casefold(): name for name in exact} | exact
    return known.get(wanted) or known.get(wanted.casefold(), "")
