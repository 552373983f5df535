"""Turns chats as data sets store them into the messages that chat templates take."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from quadriga.corpus.tokenizers.chat_template import Message as Message
from quadriga.wire.errors import InputError

ASSISTANT = "assistant"
ROLES = ("system", "user", ASSISTANT, "tool")
OPTIONAL_FIELDS = ("system", "input", "history", "tools", "chat_template_kwargs")
"""The fields of a record that belong to its chat, beside those that make it one."""

NOTHING_TO_LEARN = (
    "there is nothing to learn, since no chat has a turn in which the assistant says something. "
    'Give its turns the role "assistant", or in ShareGPT "from": "gpt".'
)

_ROLES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_EXAMPLE = '{"role": "user", "content": "..."}'


class Chat(NamedTuple):
    messages: list[Message]
    variables: Mapping[str, Any] = {}
    """What else the template is given, such as `tools`."""
    given: int = 0
    """This many messages are a prompt, of which nothing is learned."""

    @property
    def texts(self) -> Iterator[str]:
        """Yields every string in it."""
        return _strings([self.messages, self.variables])

    @property
    def has_other_roles(self) -> bool:
        return any(message["role"] not in ROLES for message in self.messages)

    @property
    def learned(self) -> list[int]:
        """Lists the assistant's turns after the prompt, except blank ones and any of weight 0."""
        return [
            index
            for index, message in enumerate(self.messages[self.given :], self.given)
            if message["role"] == ASSISTANT and message.get("weight") != 0
            if message.get("tool_calls") or message.get("reasoning_content") or _says(message)
        ]


def pair_chat(prompt: object, completion: object, variables: Mapping[str, Any]) -> Chat:
    """Joins two lists of messages. A text stands for one turn of the user or of the assistant."""
    before = _turns(prompt, "prompt", "user")
    return Chat(before + _turns(completion, "completion", ASSISTANT), variables, len(before))


def messages_chat(value: object, name: str, fields: Mapping[str, Any]) -> Chat:
    """Reads `messages` or ShareGPT's `conversations`, which may have a `system` field beside it."""
    messages = [] if value in (None, "") else read_messages(value, name)
    if messages and messages[0]["role"] != "system":
        messages = _system_turn(fields) + messages
    return Chat(messages, template_variables(fields))


def alpaca_chat(instruction: object, output: object, fields: Mapping[str, Any]) -> Chat:
    """Reads an `instruction` with any `input` after a blank line, and the `output` as the reply."""
    parts = _text(instruction, "instruction"), _text(fields.get("input"), "input")
    texts = []
    for pair in _list(fields.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise _unlike("an entry of history", pair, "a list of an instruction and an output")
        texts += [_text(text, "history") for text in pair]
    texts += ["\n\n".join(part for part in parts if part.strip()), _text(output, "output")]
    turns = [{"role": ("user", ASSISTANT)[n % 2], "content": text} for n, text in enumerate(texts)]
    return Chat(_system_turn(fields) + turns, template_variables(fields))


def read_text_or_messages(
    value: object, name: str, *, may_be_written_out: bool = True
) -> str | list[Message]:
    if not isinstance(value, str | list | dict):
        raise InputError(f"{name} is {reprlib.repr(value)}. Make it a text, or a list of messages.")
    if isinstance(value, str) and not (may_be_written_out and is_written_out(value)):
        return value
    return read_messages(value, name)


def is_written_out(value: object) -> bool:
    """Whether this text spells a list of messages, as a CSV cell does."""
    return isinstance(value, str) and bool(_WRITTEN_MESSAGES.match(value))


def read_messages(value: object, name: str = "messages") -> list[Message]:
    """Checks a list of messages, and gives each in the form that `transformers` documents."""
    items = _list([value] if isinstance(value, dict) else value, name)
    return [_message(item, f"message {number} of {name}") for number, item in enumerate(items, 1)]


def template_variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a record's `tools` and `chat_template_kwargs`."""
    variables = _object(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if tools := _list(fields.get("tools") or [], "tools"):
        variables["tools"] = [_object(tool, "an entry of tools") for tool in tools]
    return variables


def text_of(content: object) -> str:
    """Joins a content that is a list of parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else ""


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value if isinstance(value, list) else (*value, *value.values()):
            yield from _strings(item)


def _says(message: Message) -> bool:
    return bool(text_of(message.get("content")).strip())


def _turns(value: object, name: str, role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [] if value is None else read_messages(value, name)


def _system_turn(fields: Mapping[str, Any]) -> list[Message]:
    text = _text(fields.get("system"), "system")
    return [{"role": "system", "content": text}] if text.strip() else []


def _message(item: object, name: str) -> Message:
    message = _object(item, name, f"an object like {_EXAMPLE}")
    # Of a null content, Parquet leaves only the role.
    is_null = len(message) == 1 or bool({"content", "value"} & {*message})
    message = {key: value for key, value in message.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(role := message.get("role"), str) or not role.strip():
        raise InputError(f"{name} has no role: {reprlib.repr(item)}. Write it like {_EXAMPLE}.")
    message["role"] = _ROLES.get(role.strip().casefold(), role)
    if role == "function_call":  # ShareGPT's turn with nothing but calls.
        calls = _parsed(message.pop("content", None))
        message |= {"role": ASSISTANT, "content": "", "tool_calls": _wrapped(calls)}
    elif "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = _wrapped(message.pop("function_call"))
    if calls := _list(message.pop("tool_calls", None) or [], f"tool_calls in {name}"):
        message["tool_calls"] = [_tool_call(call, f"a tool call in {name}") for call in calls]
    names = ("reasoning_content", "thinking", "reasoning")
    if found := [message[key] for key in names if key in message]:
        message = {"thinking": found[0], **message, "reasoning_content": found[0]}
    if "content" in message:
        message["content"] = _content(message["content"], name, message["role"])
    elif not (calls or found or is_null):
        raise InputError(f"{name} has no content: {reprlib.repr(item)}. Write it like {_EXAMPLE}.")
    elif not calls:
        message["content"] = ""
    return message


def _content(content: object, name: str, role: str) -> object:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    if content == parts and all(map(_is_text_part, parts)) and (parts or role != "tool"):
        return [{"type": "text", "text": part["text"]} for part in parts]
    if role == "tool":
        return content  # A tool may return any JSON.
    raise _unlike(f"the content of {name}", content, "text, or a list of parts of the type text")


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type", "text") == "text"
        and isinstance(part.get("text"), str)
    )


def _wrapped(calls: object) -> list[dict[str, Any]]:
    listed = calls if isinstance(calls, list) else [calls]
    return [{"type": "function", "function": call} for call in listed]


def _tool_call(item: object, name: str) -> dict[str, Any]:
    """Parses arguments that are JSON text, which most templates would put in quotes again."""
    call = {key: value for key, value in _object(item, name).items() if value is not None}
    function = _object(call.get("function", call), name)
    if not isinstance(function.get("name"), str):
        raise _unlike(name, item, "an object with a function's name and arguments")
    function["arguments"] = _object(function.get("arguments") or {}, f"the arguments of {name}")
    return call | {"function": function} if "function" in call else function


def _parsed(value: object) -> object:
    """CSV, and Parquet where the objects' keys vary, hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _list(value: object, name: str) -> list[Any]:
    if not isinstance(parsed := _parsed(value), list):
        raise _unlike(name, value, "a JSON list")
    return parsed


def _object(value: object, name: str, wanted: str = "a JSON object") -> dict[str, Any]:
    if not isinstance(parsed := _parsed(value), dict):
        raise _unlike(name, value, wanted)
    return dict(parsed)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str | None):
        raise _unlike(name, value, "text")
    return value or ""


def _unlike(name: str, value: object, wanted: str) -> InputError:
    return InputError(f"{name} is {reprlib.repr(value)}. Make it {wanted}, or remove the record.")
