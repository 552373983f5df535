"""The reward of the GRPO benchmark, for Quadriga and TRL alike."""

from typing import Any


def short_words(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """It costs nothing, and differs within a group, so that every step has a gradient."""
    replies = [completion[0]["content"] for completion in completions]
    return [len(reply.split()) / (len(reply) + 1) for reply in replies]
