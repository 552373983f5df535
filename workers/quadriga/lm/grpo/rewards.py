"""Calls the user's reward functions, which have TRL's form, and checks what they return."""

import asyncio
import copy
import functools
import inspect
import logging
import numbers
import reprlib
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from quadriga.lm.grpo.prompts import Prompt
from quadriga.train.core.binding import parameter_names, signature_of, unfilled
from quadriga.train.core.errors import TaskError, definition_of, user_traceback
from quadriga.train.run.task_loader import load_functions
from quadriga.wire.errors import InputError, suggest

RewardFunction = Callable[..., Any]

_SAMPLED = ("completions", "completion_ids")
_STATE = "trainer_state"
_LARGEST = 1e15
"""The step's metrics add up the rewards' squares in float32."""
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200

_log = logging.getLogger(__name__)


class Completion(NamedTuple):
    text: str
    tokens: list[int]
    """With the stop token, if it has one."""


def load_rewards(given: object) -> dict[str, RewardFunction]:
    """Opens `args.reward`, and names each function as its metrics do."""
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not items or not all(callable(item) or _is_name(item) for item in items):
        raise InputError(
            f"args.reward is {_BRIEF.repr(given)}. Name a function in a file beside the job file, "
            "as in rewards.py:is_correct, or give a list of such names. To use a reward model, "
            "call it from such a function."
        )
    functions: dict[str, RewardFunction] = {}
    loaded = load_functions([item for item in items if not callable(item)], "reward")
    for item in items:
        function = item if callable(item) else loaded[item]
        name = _name_of(function) if callable(item) else item.rpartition(":")[2]
        functions[f"{name}_{len(functions) + 1}" if name in functions else name] = function
    return functions


class Rewards:
    def __init__(self, functions: Mapping[str, RewardFunction], fields: Collection[str]) -> None:
        """`fields` are those of all records. A record that lacks one gives None."""
        self.names, self._functions, self._fields = tuple(functions), functions, fields
        for hidden in (name for name in _SAMPLED if name in fields):
            _log.warning(
                f"The records have a field {hidden!r}, but a reward gets what the model has "
                "sampled under that name. Rename the field if a reward needs it."
            )
        offered = ["prompts", *_SAMPLED, *fields]
        for name, function in functions.items():
            for parameter in unfilled(function, [*offered, _STATE]):
                raise TaskError(
                    f"{definition_of(function)}: the reward {name} has a parameter {parameter!r}, "
                    f"but no record has that field. {suggest(parameter, offered)}"
                )

    def score(
        self, prompt: Prompt, completions: Sequence[Completion], steps_taken: int
    ) -> np.ndarray:
        """Gives [completion, function], with NaN for None."""
        return np.array([self._call(n, prompt, completions, steps_taken) for n in self.names]).T

    def _call(
        self, name: str, prompt: Prompt, completions: Sequence[Completion], steps_taken: int
    ) -> list[float]:
        function = self._functions[name]
        subject = f"{definition_of(function)}: the reward {name}"
        case = f"the prompt {_BRIEF.repr(prompt.texts[-1])} ({prompt.place})"
        arguments = _taken_by(function, self._arguments(prompt, completions), steps_taken)
        try:
            returned = function(**arguments)
            if inspect.iscoroutine(returned):
                returned = asyncio.run_coroutine_threadsafe(returned, _event_loop()).result()
            values = _items_of(returned)
        except (Exception, SystemExit) as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            texts = _BRIEF.repr([completion.text for completion in completions])
            raise TaskError(
                f"{subject} raises {type(error).__name__} for {case}, with the completions "
                f"{texts}.\n{user_traceback(error)}"
            ) from None
        if values is None or len(values) != len(completions):
            found = _BRIEF.repr(returned) if values is None else f"{len(values)} values"
            raise TaskError(
                f"{subject} returns {found} for the {len(completions)} completions of {case}. "
                "Return a list with a number or None for each."
            )
        for value, completion in zip(values, completions, strict=True):
            if value is not None and not _is_usable(value):
                raise TaskError(
                    f"{subject} gives {_BRIEF.repr(value)} to the completion "
                    f"{_BRIEF.repr(completion.text)} of {case}. Give a finite number between "
                    f"{-_LARGEST:g} and {_LARGEST:g}, or None if the reward does not apply."
                )
        return [np.nan if value is None else float(value) for value in values]

    def _arguments(self, prompt: Prompt, completions: Sequence[Completion]) -> dict[str, list[Any]]:
        record = {name: prompt.fields.get(name) for name in self._fields}
        record["prompts"] = prompt.content
        is_chat = not isinstance(prompt.content, str)
        return {name: [value] * len(completions) for name, value in record.items()} | {
            "completions": [
                [{"role": "assistant", "content": text}] if is_chat else text
                for text, _ in completions
            ],
            "completion_ids": [list(tokens) for _, tokens in completions],
        }


def _taken_by(
    function: RewardFunction, offered: Mapping[str, list[Any]], steps_taken: int
) -> dict[str, Any]:
    """Copies the values, since a change to a record would be lost when the job is resumed."""
    names, parameters = parameter_names(function), signature_of(function).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    taken: dict[str, Any] = {
        name: [copy.deepcopy(value) for value in values]
        for name, values in offered.items()
        if takes_all or name in names
    }
    if _STATE in names:
        taken[_STATE] = SimpleNamespace(global_step=steps_taken)
    return taken


def _items_of(returned: Any) -> list[Any] | None:
    """Lists what a reward returned, with NumPy's, JAX's and PyTorch's numbers as Python's."""
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(returned, str | bytes | Mapping | Set) or not isinstance(returned, Iterable):
        return None
    return [item.tolist() if hasattr(item, "tolist") else item for item in returned]


def _is_usable(value: Any) -> bool:
    return isinstance(value, numbers.Real) and -_LARGEST < cast(float, value) < _LARGEST


def _is_name(item: object) -> bool:
    source, _, name = item.rpartition(":") if isinstance(item, str) else ("", "", "")
    return bool(source) and name.isidentifier()


def _name_of(function: RewardFunction) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves every call, since a client's connections are bound to theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
