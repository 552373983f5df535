"""A model's loss on a data set. `quadriga evaluate` runs this as a process."""

import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.progress import track

from quadriga.corpus.tokenizers.chat_template import with_chat_template
from quadriga.lm.data import open_eval_data
from quadriga.lm.task import loss
from quadriga.lm.tools.stored import open_model
from quadriga.train import Task
from quadriga.train.step.evaluation import merge_in_order, single_device_evaluator, values_of
from quadriga.train.tools.command import run_command
from quadriga.wire import metric_names as names
from quadriga.wire.errors import InputError

_TOKENS_AT_ONCE = 4096


def evaluate(
    checkpoint: str,
    data: Sequence[str],
    ema: bool | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    base: str | None = None,
    chat_template: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`options` are `held_out` and the names of the records' fields."""
    stored = open_model(checkpoint, ema, base)
    config = stored.config
    context = context or config.context
    if context > config.max_positions:
        raise InputError(f"--context is {context}. The model takes {config.max_positions} at most.")
    options |= {"vocabulary_size": config.vocabulary_size, "eval_tokens": max_tokens or sys.maxsize}
    tokenizer = with_chat_template(stored.tokenizer, chat_template, "--chat-template")
    rows = open_eval_data(data, context, tokenizer, trained_on=stored.trained_on, **options)
    model, size = stored.load(), min(max(_TOKENS_AT_ONCE // context, 1), len(rows))
    evaluator, leaves = single_device_evaluator(Task(lambda _: model, loss, rows), size)
    console, calls = Console(stderr=True), evaluator.run(leaves, step=0)
    total, is_hidden = len(evaluator.batches), not console.is_terminal
    shown = track(calls, "Evaluating", total, console=console, disable=is_hidden)
    metrics = merge_in_order([microbatch for call in shown for microbatch in call.metrics])
    if not (tokens := int(metrics[names.EVAL_LOSS].parts[1])):
        raise InputError(f"{', '.join(data)} has no token to predict. Use more text.")
    values = values_of(metrics)
    return {
        "loss": values[names.EVAL_LOSS],
        "perplexity": values[names.EVAL_PERPLEXITY],
        "tokens": tokens,
        "context": context,
        "ema": stored.is_averaged,
    }


if __name__ == "__main__":
    run_command(evaluate)
