"""A model's loss on a data set. `quadriga evaluate` runs this as a process."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import track

from quadriga.lm.data import open_eval_data
from quadriga.lm.task import loss
from quadriga.lm.tools.stored import open_model
from quadriga.train.tools.command import run_command
from quadriga.wire.errors import InputError

_TOKENS_AT_ONCE = 4096


def evaluate(
    checkpoint: str,
    data: Sequence[str],
    ema: bool | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`options` are `held_out` and the names of the records' fields."""
    stored = open_model(checkpoint, ema)
    config = stored.config
    context = context or config.context
    if context > config.max_positions:
        raise InputError(f"--context is {context}. The model takes {config.max_positions} at most.")
    options |= {"vocabulary_size": config.vocabulary_size, "eval_tokens": max_tokens or sys.maxsize}
    rows = open_eval_data(data, context, stored.tokenizer, trained_on=stored.trained_on, **options)
    model, measure = stored.load(), jax.jit(loss)
    at_once = min(max(_TOKENS_AT_ONCE // context, 1), len(rows))
    total, tokens, console = 0.0, 0, Console(stderr=True)
    starts = range(0, len(rows), at_once)
    for start in track(starts, "Evaluating", console=console, disable=not console.is_terminal):
        # The last batch repeats a row without weight, and so needs no compilation of its own.
        indices = np.arange(start, start + at_once)
        batch = rows.__getitems__(indices.clip(max=len(rows) - 1))
        batch["mask"] &= (indices < len(rows))[:, None]
        mean, _ = measure(model, batch)
        total, tokens = total + float(mean.total), tokens + int(mean.weight)
    if not tokens:
        raise InputError(f"{', '.join(data)} has no token to predict. Use more text.")
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(total / tokens))
    return {
        "loss": total / tokens,
        "perplexity": perplexity,
        "tokens": tokens,
        "context": context,
        "ema": stored.is_averaged,
    }


if __name__ == "__main__":
    run_command(evaluate)
