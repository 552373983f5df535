"""Reads YAML 1.2 within limits, with one-line errors.

ruamel.yaml parses, and the values are built here from its nodes. Its own loader does not limit what
aliases expand to, and strays from the core schema: 2024_ and 0b11 are numbers, and .5e3 is text.
"""

import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag

from quadriga.wire.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_CHARS = 256 * 2**10

KeyPath = tuple[str, ...]
# Gives an unquoted scalar its value, knowing the keys that lead to it.
ScalarReader = Callable[[str, KeyPath], object]

_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep."
_UNQUOTED = "unquoted"
_CORE_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_CORE_RULES: tuple[tuple[str, Callable[[str], object]], ...] = (
    ("|~|null|Null|NULL", lambda _: None),
    ("true|True|TRUE", lambda _: True),
    ("false|False|FALSE", lambda _: False),
    (f"[-+]?{_DIGITS}", int),
    ("0x[0-9a-fA-F]+|0o[0-7]+", lambda text: int(text, 0)),
    (rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
)


def core_scalar(text: str) -> object:
    """Reads unquoted text by YAML 1.2's core schema, and takes 1_000 for a number too."""
    return next((read(text) for rule, read in _CORE_RULES if re.fullmatch(rule, text)), text)


def read_yaml(source: bytes | str, read_scalar: ScalarReader, path: KeyPath = ()) -> object:
    """Reads one document, as if it stood under the keys `path`. Raises InputError."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Resolver, yaml.max_depth = _Scanner, _Resolver, MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        root = yaml.compose(source)
    except MaxDepthExceededError as error:
        raise InputError(f"line {error.problem_mark.line + 1}: {_TOO_DEEP}") from None
    except ReaderError as error:
        raise InputError(
            f"This is not UTF-8 text: see position {error.position}. Save it as UTF-8."
        ) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except (AssertionError, OverflowError, ValueError) as error:
        # The parser raises these for `%YAML 1.3`, and for an escape beyond Unicode.
        raise InputError(f"This is not YAML 1.2: {error}.") from None
    return None if root is None else _Builder(read_scalar).build(root, path)


class _Scanner(Scanner):
    """Ends a key at the colon in {a:}, [a:] and {a:[1]}, as YAML 1.2 does and ruamel.yaml not."""

    def check_value(self) -> Any:
        return self.flow_level or super().check_value()

    def scan_plain(self) -> Any:
        token, reader = super().scan_plain(), self.reader
        if self.flow_level and token.value.endswith(":") and reader.peek() in ",[]{}":
            token.value = token.value.removesuffix(":").rstrip(" ")
            reader.pointer -= 1
        return token


class _Resolver(VersionedResolver):
    """Only marks unquoted scalars, since their type depends on the key that they stand under."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_unquoted = kind is ScalarNode and implicit[0]
        return Tag(suffix=_UNQUOTED) if is_unquoted else super().resolve(kind, value, implicit)


class _Builder:
    """Builds values from nodes. Each use of an alias is a copy, and counts against the limits."""

    def __init__(self, read_scalar: ScalarReader) -> None:
        self._read_scalar = read_scalar
        self._values = self._chars = 0

    def build(self, node: Node, path: KeyPath, depth: int = 0) -> object:
        self._count(node)
        if depth > MAX_DEPTH:
            raise _error_at(node, _TOO_DEEP)
        tag = str(node.tag).removeprefix(_CORE_TAG)
        if tag == "map" and isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        if tag == "seq" and isinstance(node, SequenceNode):
            return [self.build(item, path, depth + 1) for item in node.value]
        if not isinstance(node, ScalarNode) or tag not in (_UNQUOTED, "str", "int", "float"):
            raise _error_at(node, f"the tag {node.tag!r} is not supported. Write a plain value.")
        try:
            if tag == _UNQUOTED:
                return self._read_scalar(node.value, path)
            return {"str": str, "int": int, "float": float}[tag](node.value)
        except ValueError:
            raise _error_at(node, f"{node.value[:20]!r} cannot be read as a number.") from None

    def _count(self, node: Node) -> None:
        self._values += 1
        self._chars += len(node.value) if isinstance(node, ScalarNode) else 0
        if self._values > MAX_VALUES or self._chars > MAX_CHARS:
            is_values = self._values > MAX_VALUES
            limit = f"{MAX_VALUES:,} values" if is_values else f"{MAX_CHARS:,} characters"
            raise InputError(
                f"There are more than {limit}, counting each use of an alias. "
                "Put large data in a file of its own."
            )

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[object, object]:
        own: dict[object, object] = {}
        merged: dict[object, object] = {}
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise _error_at(key_node, "a key must be text. Quote a value that starts with {.")
            key = key_node.value
            if key in first_lines:
                raise _error_at(
                    key_node, f"the key {key!r} is on line {first_lines[key]} too. Keep one."
                )
            first_lines[key] = key_node.start_mark.line + 1
            if key != "<<":
                own[self.build(key_node, (), depth)] = self.build(value_node, (*path, key), depth)
                continue
            bases = self.build(value_node, path, depth)
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise _error_at(key_node, "<< takes a mapping, or a list of mappings.")
                merged = base | merged
        return merged | own


def _syntax_error(error: MarkedYAMLError) -> InputError:
    # The error for a blank line with too few spaces at the top of a block has only a context.
    problem, mark = error.problem or error.context, error.problem_mark or error.context_mark
    opened = error.problem_mark and error.context_mark
    line = mark.line + 1
    if mark.buffer[mark.pointer] == "\t":
        return InputError(f"line {line}: YAML does not allow a tab here. Use spaces.")
    before, found, _ = mark.buffer.partition("\N{NO-BREAK SPACE}")
    if found and (pasted_line := before.count("\n") + 1) <= line:
        return InputError(
            f"line {line}: {problem}. Line {pasted_line} has a no-break space, as text copied "
            "from a web page does. Use plain spaces."
        )
    context = f" ({error.context}, from line {opened.line + 1})" if opened else ""
    return InputError(f"line {line}: {problem}{context}. Check the indentation and the quotes.")


def _error_at(node: Node, message: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {message}")
