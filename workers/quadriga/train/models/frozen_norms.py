"""Makes a BatchNorm whose statistics are frozen normalize by them in training too.

Otherwise the layers after it would learn from batch statistics that evaluation does not use.
A model may pass the mode with each call, so setting the layer's flag is not enough.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from flax import linen, nnx

from quadriga.train.core.tree_paths import Keys, is_under
from quadriga.train.models.equinox_trees import loaded_equinox
from quadriga.train.models.modes import EQUINOX_FLAG

FLAX_FLAG = "use_running_average"
LINEN_COLLECTION = "batch_stats"

# A loss under jax.jit must be traced anew when other statistics are frozen.
_FROZEN = jax.make_user_context()


def hold_statistics(layers: Mapping[Keys, Any], is_frozen: Collection[tuple[Keys, bool]]) -> None:
    """Freezes NNX or Equinox layers in place. `is_frozen` has each statistic's layer path."""
    for path, layer in layers.items():
        is_nnx = isinstance(layer, nnx.Module)
        flag = FLAX_FLAG if is_nnx else EQUINOX_FLAG
        if flag not in vars(layer):
            continue
        stock = nnx.BatchNorm if is_nnx else loaded_equinox().nn.BatchNorm
        own = [frozen for keys, frozen in is_frozen if is_under(keys, path)]
        if isinstance(layer, stock) and any(own):
            cls: Any = type(layer)
            object.__setattr__(layer, "__class__", _always_on(cls, stock, flag))
        elif own and all(own):
            object.__setattr__(layer, flag, True)


@contextlib.contextmanager
def holding_linen_statistics(
    statistics: Mapping[Keys, Any], frozen: frozenset[Keys]
) -> Iterator[None]:
    """Freezes Linen's layers by intercepting their calls, as they are made inside the loss."""

    def is_frozen(layer: linen.Module, name: str) -> bool:
        # A model may be applied to a part of the variables, so a layer's path may be a suffix.
        # The array's identity decides better, but under a lifted transform it is another object.
        value: Any = layer.get_variable(LINEN_COLLECTION, name)
        ending = (*layer.path, name)
        same = [keys for keys, leaf in statistics.items() if leaf is value]
        found = [k for k in statistics if _in_collection(k)[-len(ending) :] == ending]
        exact = [keys for keys in found if _in_collection(keys) == ending]
        meant = [keys for keys in found if keys in same] or same or exact or found
        return bool(meant) and frozen.issuperset(meant)

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, method = context.module, context.orig_method
        is_stock = inspect.unwrap(method.func) is inspect.unwrap(linen.BatchNorm.__call__)
        if not is_stock or not (is_frozen(layer, "mean") or is_frozen(layer, "var")):
            return call(*args, **kwargs)
        # Linen refuses a mode that is given both to the constructor and to the call.
        constructed = layer.use_running_average
        object.__setattr__(layer, FLAX_FLAG, None)
        try:
            bound = _with_flag_set(method, FLAX_FLAG, args, kwargs)
            return call(*bound.args, **bound.kwargs)
        finally:
            object.__setattr__(layer, FLAX_FLAG, constructed)

    with _FROZEN(frozen), linen.intercept_methods(intercept):
        yield


def _in_collection(keys: Keys) -> Keys:
    return keys[keys.index(LINEN_COLLECTION) + 1 :]


@functools.cache
def _always_on(cls: Any, stock: Any, flag: str) -> Any:
    """A subclass of `cls`, in which every call that reaches `stock`'s has the flag set."""

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = _with_flag_set(stock.__call__, flag, args, kwargs)
        return stock.__call__(*bound.args, **bound.kwargs)

    if cls is stock:
        return type(cls)(cls.__name__, (stock,), {"__call__": call, "__module__": __name__})
    bases = (cls, _always_on(stock, stock, flag))
    return type(cls)(cls.__name__, bases, {"__module__": __name__})


def _with_flag_set(function: Any, flag: str, args: Any, kwargs: Any) -> inspect.BoundArguments:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.arguments[flag] = True
    return bound
