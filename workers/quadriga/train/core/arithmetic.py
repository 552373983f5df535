"""Tells code that runs the model on the host, such as a sampler, how its job computes."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Arithmetic(NamedTuple):
    precision: str | None = None
    deterministic: bool = False


_CURRENT: ContextVar[Arithmetic] = ContextVar("arithmetic")


def job_arithmetic() -> Arithmetic:
    """The job's, inside `on_eval` or data that takes `model`. Elsewhere a job's defaults."""
    return _CURRENT.get(Arithmetic())


@contextlib.contextmanager
def in_job(arithmetic: Arithmetic) -> Iterator[None]:
    token = _CURRENT.set(arithmetic)
    try:
        yield
    finally:
        _CURRENT.reset(token)
