"""What each weight is to the optimizer: a matrix, an embedding, or a scale or bias."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from quadriga.train.analysis.weight_uses import MatrixAxes, UseKind, WeightUse

_SCALE_OR_BIAS = re.compile(
    r"(^|[/_])(bias(es|_\w)?|scales?|gain|gamma|beta|offset|(?<!lora_)b)_?\d*$"
    r"|(norm|(^|[/_])ln)(_?\d+|_f)?(/weight)?$",
    re.IGNORECASE,
)
_BIAS = re.compile(r"(^|[/_])(bias(es|_\w)?|beta|offset|b)_?\d*$", re.IGNORECASE)
_TABLE = re.compile(r"embed|(^|[/_])(wte|wpe|pos(?!t))", re.IGNORECASE)
_INPUT_OR_OUTPUT = re.compile(r"embed|(^|/)(wte|wpe|(lm_)?head)(/|$)", re.IGNORECASE)


class WeightRole(NamedTuple):
    can_decay: bool
    hidden_matrix: MatrixAxes | None = None
    """The weight's axes, if it is a hidden layer's matrix, which Muon would take."""
    is_guess: bool = False
    """Whether its shape and name had to decide, as its use in the loss did not."""


SCALE_OR_BIAS = WeightRole(can_decay=False)
EMBEDDING = WeightRole(can_decay=True)


def role_of(name: str, shape: tuple[int, ...], uses: Sequence[WeightUse]) -> WeightRole:
    """Judges a weight by its uses in the loss. Its name only tells apart those used alike."""

    def first(*kinds: UseKind) -> WeightUse | None:
        return next((use for use in uses if use.kind in kinds), None)

    if len(shape) < 2:
        return SCALE_OR_BIAS
    if first(UseKind.LOOKUP) and not first(UseKind.PICKED_PRODUCT):
        # Experts' biases and scales are looked up as an embedding is.
        return SCALE_OR_BIAS if _SCALE_OR_BIAS.search(name) else EMBEDDING
    product = first(UseKind.PICKED_PRODUCT, UseKind.PRODUCT, UseKind.OPAQUE)
    if not product and not _SCALE_OR_BIAS.search(name):  # An ensemble's scales are used alike.
        product = first(UseKind.SCALED_PRODUCT)
    elementwise = first(UseKind.ADDED, UseKind.MULTIPLIED)
    if not (product or elementwise):  # Tried last: spectral norm does this to a bias too.
        product = first(UseKind.WEIGHT_PRODUCT)
    if product and product.matrix:
        # A single row, such as the bias of one head's only query, may as well be a vector.
        is_row = any(math.prod(shape[axis] for axis in side) == 1 for side in product.matrix)
        is_vector = is_row and _SCALE_OR_BIAS.search(name)
        return SCALE_OR_BIAS if is_vector else _matrix(name, product.matrix)
    if elementwise and not product:
        # A table of positions is added as a bias is.
        is_table = _TABLE.search(name) and not _BIAS.search(name)
        return EMBEDDING if is_table and elementwise.kind is UseKind.ADDED else SCALE_OR_BIAS
    return _guess(name, len(shape))


def _matrix(name: str, axes: MatrixAxes) -> WeightRole:
    return WeightRole(True, None if _INPUT_OR_OUTPUT.search(name) else axes)


def _guess(name: str, rank: int) -> WeightRole:
    """Three axes are taken for a stack of matrices, and more for a convolution's kernel."""
    inputs = (1,) if rank == 3 else tuple(range(rank - 1))
    is_matrix = not _SCALE_OR_BIAS.search(name)
    role = _matrix(name, MatrixAxes(inputs, (rank - 1,))) if is_matrix else SCALE_OR_BIAS
    return role._replace(is_guess=True)
