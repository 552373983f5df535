"""Writes scored completions as plain text, for the web page and `quadriga check`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from quadriga.lm.grpo.prompts import Prompt
from quadriga.lm.grpo.rewards import Completion

MOST_PROMPTS = 2
_MOST_COMPLETIONS = 8
_MOST_BYTES = 3000
"""Of one prompt or completion, so that all of them fit in one `Text`."""


class Scored(NamedTuple):
    prompt: Prompt
    completions: Sequence[Completion]
    scores: np.ndarray
    """[completion, function]"""
    rewards: np.ndarray


def describe(groups: Iterable[Scored], names: Sequence[str]) -> str:
    return "\n\n".join(_group(group, names) for group in groups)


def describe_reward(reward: float, scores: Iterable[float], names: Sequence[str]) -> str:
    parts = ", ".join(f"{name} {_number(score)}" for name, score in zip(names, scores, strict=True))
    return f"reward {_number(reward)}" + (f" ({_clipped(parts, 300)})" if len(names) > 1 else "")


def _group(group: Scored, names: Sequence[str]) -> str:
    prompt = group.prompt.content
    if not isinstance(prompt, str):
        turns = zip(prompt, group.prompt.texts, strict=True)
        prompt = "\n".join(f"{message['role']}: {text}" for message, text in turns)
    lines = [f"Prompt ({_clipped(group.prompt.place, 300)})", _indented(prompt)]
    for index, completion in enumerate(group.completions[:_MOST_COMPLETIONS]):
        reward = describe_reward(group.rewards[index], group.scores[index], names)
        lines += [f"Completion {index + 1}: {reward}", _indented(completion.text)]
    return "\n".join(lines)


def _indented(text: str) -> str:
    return _clipped("    " + text.replace("\n", "\n    "), _MOST_BYTES)


def _clipped(text: str, most_bytes: int) -> str:
    """Drops the middle, since an answer usually comes last."""
    if len(encoded := text.encode(errors="replace")) <= most_bytes:
        return text
    ends = encoded[: most_bytes // 2], encoded[-most_bytes // 2 :]
    return " [...] ".join(end.decode(errors="ignore") for end in ends)


def _number(value: float) -> str:
    return "None" if np.isnan(value) else f"{value:.4g}"
