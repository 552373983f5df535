"""Fuses the output layer with its loss, so that a large batch's logits are never all in memory.

It can also leave out the slots that have no loss, such as a prompt's. Shapes are static, so it
sorts those last, and each chunk takes the shortest of a few lengths that holds all the others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from quadriga.lm.model.kernels import Arrays, matmul
from quadriga.train.parallel.footprint import accelerator_bytes
from quadriga.train.parallel.mesh import TENSOR_AXIS

_LOGITS_AT_ONCE = {"cpu": 2**25, "gpu": 2**29, "tpu": 2**28}
"""Each chunk reads and writes the kernel's whole gradient, so accelerators want few chunks."""
_DEVICE_BYTES_PER_LOGIT = 256
"""A logit and its gradient take up to 16 bytes, so a chunk gets a sixteenth of a small device."""
_MOST_LENGTHS = {"cpu": 4, "gpu": 8, "tpu": 8}
"""Each is compiled. With four, an eighth of one chunk is computed in vain, on average."""
_WORTH_A_BRANCH = {"cpu": 2**28, "gpu": 2**35, "tpu": 2**34}
"""The fewest multiplications of the forward pass by which two lengths differ."""


class _Chunking(NamedTuple):
    lengths: tuple[int, ...]
    """How many of a chunk's first slots may be computed, in rising order. The last is all."""
    tied: bool


def cross_entropy(
    x: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    chunks: int = 0,
    *,
    tied: bool = False,
    sparse: bool = False,
) -> jax.Array:
    """Sums weight · nll for the logits `x @ kernel`. By default, their size sets `chunks`.

    The other options change only the speed. `tied` says that `kernel` is a transposed embedding,
    and `sparse` that many weights may be 0.
    """
    weights = jax.lax.stop_gradient(jnp.float32(weights))
    chunks, lengths = _chunks_and_lengths(len(x), kernel, chunks, sparse)
    if lengths == (len(x),):
        return _total(matmul(x, kernel), targets, weights)
    if len(lengths) > 1:
        order = jnp.argsort(weights == 0, stable=True)
        x, targets, weights = _permuted(x, order), targets[order], weights[order]
    x, targets, weights = (_cut(array, chunks) for array in (x, targets, weights))
    # A product reads a transposed operand in place, but a loop or a branch would take a copy.
    return _chunked(_Chunking(lengths, tied), x, kernel.T if tied else kernel, targets, weights)


def token_log_probs(
    x: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    mask: jax.Array,
    *,
    temperature: float = 1.0,
    tied: bool = False,
) -> jax.Array:
    """Gives each target's log-probability under `x @ kernel / temperature`, or 0 outside `mask`."""
    x = x if temperature == 1 else x / temperature
    return _log_probs(tied, x, kernel.T if tied else kernel, targets, mask != 0)


def _chunks_and_lengths(
    tokens: int, kernel: jax.Array, chunks: int, sparse: bool
) -> tuple[int, tuple[int, ...]]:
    affordable = (accelerator_bytes() or math.inf) / _DEVICE_BYTES_PER_LOGIT
    at_once = min(_LOGITS_AT_ONCE[jax.default_backend()], affordable)
    chunks = chunks or math.ceil(tokens * kernel.shape[1] / at_once)
    # A power of two divides the usual batch, and leaves chunks of a size that multiplies fast.
    chunks = min(2 ** math.ceil(math.log2(chunks)), tokens)
    slots = math.ceil(tokens / chunks)
    return chunks, _lengths(slots, kernel.size) if sparse else (slots,)


def _cut(array: jax.Array, chunks: int) -> jax.Array:
    return _padded(array, len(array) + -len(array) % chunks).reshape(chunks, -1, *array.shape[1:])


def _padded(array: jax.Array, length: int) -> jax.Array:
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def _lengths(slots: int, kernel_size: int) -> tuple[int, ...]:
    affordable = slots * kernel_size // _WORTH_A_BRANCH[jax.default_backend()]
    if affordable < 2:
        return (slots,)
    count = min(2 ** int(math.log2(affordable)), _MOST_LENGTHS[jax.default_backend()])
    return (*range(0, slots, math.ceil(slots / count)), slots)


@jax.custom_vjp
def _permuted(x: jax.Array, order: jax.Array) -> jax.Array:
    """Gives `x[order]`. Its gradient is a gather too, since a scatter can be slow on a GPU."""
    return x[order]


_permuted.defvjp(
    lambda x, order: (x[order], order), lambda order, grad: (grad[jnp.argsort(order)], None)
)


@jax.custom_vjp
def _total(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    return _total_forward(logits, targets, weights)[0]


def _total_forward(
    logits: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, Arrays]:
    normalizer = jax.nn.logsumexp(jnp.float32(logits), axis=-1)
    nll = normalizer - jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    return jnp.where(weights != 0, nll * weights, 0).sum(), (logits, normalizer, targets, weights)


def _total_backward(saved: Arrays, grad: jax.Array) -> tuple[jax.Array, None, None]:
    logits, normalizer, targets, weights = saved
    error = jnp.exp(logits - normalizer[:, None]) - jax.nn.one_hot(targets, logits.shape[1])
    return (error * (grad * weights)[:, None]).astype(logits.dtype), None, None


_total.defvjp(_total_forward, _total_backward)


def _chunk_total(
    tied: bool, length: int, stored: jax.Array, x: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    if not length:
        return jnp.zeros((), jnp.float32)
    logits = matmul(x[:length], stored.T if tied else stored)
    return _total(logits, targets[:length], weights[:length])


def _at_shortest_length(
    lengths: tuple[int, ...], weights: jax.Array, function: Callable[[int], Any]
) -> Any:
    """Calls `function` with the first of `lengths` that holds the chunk's slots with a loss."""
    if len(lengths) == 1:
        return function(lengths[0])
    index = jnp.sum(jnp.array(lengths) < jnp.count_nonzero(weights))
    mesh = jax.sharding.get_abstract_mesh()
    if TENSOR_AXIS in mesh.auto_axes and mesh.manual_axes:
        # XLA puts collectives into these branches, so all devices must take the same one.
        index = jax.lax.pmax(index, mesh.manual_axes)
    return jax.lax.switch(index, [functools.partial(function, length) for length in lengths])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    how: _Chunking, x: jax.Array, stored: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    def total(chunk: Arrays) -> Any:
        return _at_shortest_length(
            how.lengths, chunk[-1], lambda length: _chunk_total(how.tied, length, stored, *chunk)
        )

    return jnp.sum(jax.lax.map(total, (x, targets, weights)))


def _chunked_forward(how: _Chunking, x: Any, stored: Any, *labels: Any) -> tuple[jax.Array, Any]:
    """The result is a scalar, so each chunk's gradients can be taken while its logits exist."""
    is_trained, stored = stored.perturbed, stored.value

    def differentiate(chunk: Arrays, length: int) -> Any:
        def total(x: jax.Array, trained: jax.Array | None) -> jax.Array:
            kernel = stored if trained is None else trained
            return _chunk_total(how.tied, length, kernel, x, *chunk[1:])

        found = jax.value_and_grad(total, (0, 1))(chunk[0], stored if is_trained else None)
        value, (x_grad, kernel_grad) = found
        return jax.tree.map(jnp.float32, kernel_grad), (value, x_grad)

    def add_chunk(kernel_grad: Any, chunk: Arrays) -> tuple[Any, Any]:
        at_length = functools.partial(differentiate, chunk)
        part, results = _at_shortest_length(how.lengths, chunk[-1], at_length)
        return jax.tree.map(jnp.add, kernel_grad, part), results

    zeros = jnp.zeros(stored.shape, jnp.float32) if is_trained else None
    chunks = tuple(array.value for array in (x, *labels))
    kernel_grad, (totals, x_grad) = jax.lax.scan(add_chunk, zeros, chunks)
    return totals.sum(), (x_grad, None if kernel_grad is None else kernel_grad.astype(stored.dtype))


def _chunked_backward(_: _Chunking, saved: Any, grad: jax.Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda part: (grad * part).astype(part.dtype), saved), None, None


_chunked.defvjp(_chunked_forward, _chunked_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(
    tied: bool, x: jax.Array, stored: jax.Array, targets: jax.Array, mask: jax.Array
) -> jax.Array:
    return _by_token(tied, x, stored, targets, mask, with_slopes=False)[0]


def _by_token(
    tied: bool, x: jax.Array, stored: jax.Array, *labels: jax.Array, with_slopes: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Gives the log-probabilities, and `with_slopes` the gradient of each by its own row of `x`."""
    chunks, lengths = _chunks_and_lengths(len(x), stored.T if tied else stored, 0, sparse=True)

    def at_length(chunk: Arrays, length: int) -> Any:
        slots, (rows, targets, mask) = len(chunk[0]), (array[:length] for array in chunk)
        values, slopes = jnp.zeros(0, jnp.float32), rows if with_slopes else None
        if length:
            kernel = stored.T if tied else stored
            logits, pull_back = jax.vjp(lambda rows: matmul(rows, kernel), rows)
            saved = _total_forward(logits, targets, jnp.float32(mask))[1]
            picked = jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
            values = jnp.where(mask, picked - saved[1], 0)
            if with_slopes:
                (slopes,) = pull_back(_total_backward(saved, jnp.float32(-1))[0])
        return jax.tree.map(lambda array: _padded(array, slots), (values, slopes))

    def of_chunk(chunk: Arrays) -> Any:
        return _at_shortest_length(lengths, chunk[-1], functools.partial(at_length, chunk))

    order = jnp.argsort(~labels[-1], stable=True)
    found = jax.lax.map(of_chunk, tuple(_cut(array[order], chunks) for array in (x, *labels)))
    places = jnp.argsort(order)
    values, slopes = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[places], found)
    return values, slopes


def _log_probs_forward(tied: bool, *primals: Any) -> tuple[jax.Array, Any]:
    """A trained kernel's gradient needs the logits again. With a frozen one, the slopes suffice."""
    is_trained, given = primals[1].perturbed, tuple(primal.value for primal in primals)
    values, slopes = _by_token(tied, *given, with_slopes=not is_trained)
    return values, (given if is_trained else None, slopes)


def _log_probs_backward(tied: bool, saved: Any, grad: Any) -> tuple[Any, ...]:
    given, slopes = saved
    if isinstance(grad, SymbolicZero):
        return None, None, None, None
    if given is None:
        return (grad[:, None] * slopes).astype(slopes.dtype), None, None, None
    x, stored, targets, mask = given

    def total(x: jax.Array, stored: jax.Array) -> jax.Array:
        kernel, weights = stored.T if tied else stored, jnp.where(mask, -grad, 0)
        return cross_entropy(x, kernel, targets, weights, tied=tied, sparse=True)

    return *jax.grad(total, (0, 1))(x, stored), None, None


_log_probs.defvjp(_log_probs_forward, _log_probs_backward, symbolic_zeros=True)
