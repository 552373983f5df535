"""Runs a chat template as `transformers` does, and notes which text each message became.

A template is code from a stranger, so it runs in Jinja's sandbox and sees only JSON values.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from quadriga.corpus.optional_imports import require
from quadriga.corpus.tokenizers.base import DEFAULT_TEMPLATE, Tokenizer
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.wire.errors import InputError

Message = dict[str, Any]
Range = tuple[int, int]

TODAY = datetime.datetime(2024, 7, 26)
"""What `strftime_now` tells a template. The real date would change the data between restarts."""

_JINJA = re.compile(r"\{[{%]")
# Neither can be spelled in a template, so only the calls that `_compile` adds reach them.
_TRACE, _VISIT = "the trace", "visit the item"


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Range]
    """By a message's index, what the template's loop over the messages printed for it."""
    tagged: list[Range]
    """What `{% generation %}` tags enclosed."""


def with_chat_template(
    tokenizer: Tokenizer, source: str | None, key: str = "args.chat_template"
) -> Tokenizer:
    """Gives the tokenizer the template that `source` names, if it names one."""
    templates = read_templates(source, key)
    return tokenizer.with_templates(templates) if templates else tokenizer


def read_templates(source: str | None, key: str) -> Mapping[str, str]:
    """`source` is Jinja text, a file of it, or a model or folder of shards that has a template."""
    if source is None:
        return {}
    advice = "Give a .jinja file, a template's text, or a model that has a template."
    if _JINJA.search(source):
        text = source
    elif _is_template_file(path := Path(source).expanduser()):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise InputError(f"{key}: {source} cannot be read ({cause}). {advice}") from None
    else:
        try:
            templates = load_tokenizer(source, key=key).chat_templates
        except InputError as error:
            raise InputError(f"{key} is {source!r}. {advice} {error}") from None
        return _required(templates, f"{key}: {source}", advice)
    try:
        _compile(text)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    return _required({DEFAULT_TEMPLATE: text} if _JINJA.search(text) else {}, key, advice)


def _is_template_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".jinja", ".jinja2", ".j2", ".txt") or (suffix != ".json" and path.is_file())


def _required(templates: Mapping[str, str], owner: str, advice: str) -> Mapping[str, str]:
    if not templates:
        raise InputError(f"{owner} has no chat template in it. {advice}")
    return templates


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendering:
    """`variables` are the template's others, such as `tools` and `add_generation_prompt`."""
    compiled, own = _compile(template), [dict(message) for message in messages]
    trace, parts = _Trace(own), []
    context = {"tools": None, "documents": None, **variables, "messages": own, _TRACE: trace}
    try:
        for part in compiled.generate(context):
            parts.append(part)
            trace.position += len(part)
    except InputError:
        raise
    except Exception as error:  # A template's expressions may raise anything.
        raise InputError(
            f"the chat template fails on this chat ({type(error).__name__}: {error}). Change the "
            "chat, or name another template (in a job, args.chat_template)."
        ) from None
    text = "".join(parts)
    turns: dict[int, Range] = {}
    # A template may loop over the messages several times, and print little or nothing in most.
    for index, begin, end in sorted(trace.visits, key=lambda visit: visit[2] - visit[1]):
        if text[begin:end].strip():
            turns[index] = begin, end
    # Inside a macro, a block is printed some way after the position at which it was noted.
    found = [(text.find(block, position), len(block)) for position, block in trace.tagged]
    return Rendering(text, turns, [(begin, begin + size) for begin, size in found if begin >= 0])


class _Trace:
    """Follows one run of a template."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.position = 0
        self.visits: list[tuple[int, int, int]] = []
        self.tagged: list[tuple[int, str]] = []
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self._open: dict[int, tuple[int, int]] = {}

    def visit(self, loop: int, item: object) -> None:
        """Notes that a loop goes on to `item`, or with None that it has ended."""
        if loop in self._open:
            self.visits.append((*self._open.pop(loop), self.position))
        if id(item) in self._indices:
            self._open[loop] = self._indices[id(item)], self.position


@functools.lru_cache(16)
def _compile(template: str) -> Any:
    jinja = require("jinja2", "A chat template")
    nodes, environment = jinja.nodes, _environment()

    def visit(loop: Any, item: Any) -> Any:
        call = nodes.Filter(item, _VISIT, [nodes.Const(id(loop))], [], None, None)
        return nodes.ExprStmt(call).set_lineno(loop.lineno)

    class TraceLoops(require("jinja2.visitor", "A chat template").NodeTransformer):  # type: ignore[misc]
        def visit_For(self, loop: Any) -> list[Any]:
            self.generic_visit(loop)
            if not isinstance(loop.target, nodes.Name):
                return [loop]
            loop.body.insert(0, visit(loop, nodes.Name(loop.target.name, "load")))
            return [loop, visit(loop, nodes.Const(None))]

    try:
        tree = TraceLoops().visit(environment.parse(template))
        return environment.from_string(tree.set_environment(environment))
    except (jinja.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f" at line {error.lineno}" if isinstance(error, jinja.TemplateSyntaxError) else ""
        raise InputError(
            f"the chat template is not valid Jinja{line} ({str(error).rstrip('.')}). Mend it."
        ) from None


@functools.cache
def _environment() -> Any:
    """Has the settings, tags and functions that templates written for `transformers` count on."""
    jinja, extensions, sandbox = (
        require(name, "A chat template") for name in ("jinja2", "jinja2.ext", "jinja2.sandbox")
    )

    class GenerationTag(extensions.Extension):  # type: ignore[misc,name-defined]
        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            call = self.call_method("note", [jinja.nodes.ContextReference()])
            return jinja.nodes.CallBlock(call, [], [], body, lineno=line)

        def note(self, context: Any, caller: Callable[[], str]) -> str:
            trace = context[_TRACE]
            trace.tagged.append((trace.position, block := caller()))
            return block

    class PublicNamespace(jinja.utils.Namespace):  # type: ignore[misc,name-defined]
        """Hides names like `__html__`, by which a template could pose as another kind of object."""

        def __getattribute__(self, name: str) -> Any:
            if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
                raise AttributeError(name)
            return super().__getattribute__(name)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, extensions.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.filters[_VISIT] = jinja.pass_context(
        lambda context, item, loop: context[_TRACE].visit(loop, item)
    )
    # Both draw random numbers, which would change the data between restarts.
    del environment.filters["random"], environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: TODAY.strftime(pattern),
        # Functions, since a class would lend the template its methods.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
        namespace=lambda *args, **kwargs: PublicNamespace(*args, **kwargs),
    )
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    known = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)


def _refuse(message: object) -> NoReturn:
    raise InputError(
        f"the chat template refuses this chat: {str(message).rstrip('.')}. Change the chat, or "
        "name another template (in a job, args.chat_template)."
    )
