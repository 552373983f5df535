"""Imports a library of the `hf` extra when it is needed, or says how to install it."""

import importlib
from typing import Any

from quadriga.wire.errors import InputError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}. In your clone of Quadriga, run: "
            "pip install '.[hf]'"
        ) from None
