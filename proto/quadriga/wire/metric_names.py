"""The names in a job's history. docs/researcher/metrics.md explains each."""

import re
from typing import Literal

# Limits on the metrics of one step.
MAX_NAMES = 5_000
MAX_AUX_NAMES = 1_000
MAX_NAME_CHARS = 256

STEP = "step"
TIME = "time"
LOSS = "loss"
GRAD_NORM = "grad_norm"
LEARNING_RATE = "learning_rate"
GRAD_NOISE_SCALE = "grad_noise_scale"
SKIPPED = "skipped"
CLIPPED = "clipped"
DATA_WAIT_SECONDS = "data_wait_seconds"
PADDED_LENGTH = "padded_length"
PARAM_NORM = "param_norm"
UPDATE_RATIO = "update_ratio"
EVAL = "eval"
EVAL_LOSS = "eval/loss"
EVAL_INITIAL = "eval/initial"

# A task reports these as aux metrics, but they have series of their own in Prometheus.
PERPLEXITY = "perplexity"
EVAL_PERPLEXITY = "eval/perplexity"

# An aux metric that progress lines show, since a policy gradient's loss says little.
REWARD = "reward"

# A step without these was applied, or had no estimate. An earlier value would mislead.
NEVER_CARRIED_OVER = frozenset({SKIPPED, GRAD_NOISE_SCALE})

# Prefixes, as in grad_norm/LAYER and eval/METRIC.
NORMS = (GRAD_NORM, PARAM_NORM, UPDATE_RATIO)
FAMILIES = frozenset({*NORMS, EVAL})

BUILT_IN = FAMILIES | {
    STEP,
    TIME,
    LOSS,
    LEARNING_RATE,
    GRAD_NOISE_SCALE,
    SKIPPED,
    CLIPPED,
    DATA_WAIT_SECONDS,
    PADDED_LENGTH,
}


_LOWER_IS_BETTER = re.compile(
    r"loss|err(or)?|perplexity|ppl|nll|r?mse|mae|mape|kl|[cw]er|fid|bp[bcd]|distance"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy|uracies)?|(roc|pr)?auc|au(roc|prc)|f1|precision|recall|m?ap|m?iou|r2|mcc|bleu"
    r"|rouge\w*|psnr|ssim|ndcg|mrr|rewards?|returns?"
)
_KEEPS_DIRECTION = re.compile(r"(top)?\d*|at|k|macro|micro|weighted|mean|avg|score|rate")
_MAY_REVERSE = re.compile(r"neg(ative)?|minus|inv(erse)?|not?|non")


def usual_mode(name: str) -> Literal["min", "max"] | None:
    """Which way a metric improves, if its name leaves no doubt.

    The last word says what it is: top5_error is an error, and accuracy_gap is no accuracy.
    """
    words = re.split(r"[\W_]+", name.lower())
    last = next((word for word in reversed(words) if not _KEEPS_DIRECTION.fullmatch(word)), "")
    if any(map(_MAY_REVERSE.fullmatch, words)):
        return None
    if _LOWER_IS_BETTER.fullmatch(last):
        return "min"
    return "max" if _HIGHER_IS_BETTER.fullmatch(last) else None


def layer_of(name: str) -> str | None:
    family, _, layer = name.partition("/")
    return layer if layer and family in NORMS else None


def is_aux(name: str) -> bool:
    """Whether `name` is free for a task's own training metric."""
    return name not in BUILT_IN and name.partition("/")[0] not in FAMILIES
