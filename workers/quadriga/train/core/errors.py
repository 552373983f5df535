"""Reports errors in a task by the user's own lines, without the libraries' frames."""

import contextlib
import functools
import inspect
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jax import errors

from quadriga.wire.errors import InputError

INSTALL_ADVICE = (
    "Install its package where the job runs. If workers are containers, add it to their image, "
    "start them with --label image=NAME, and give the job resources: {labels: {image: NAME}}."
)

_BARE_ARRAY_IN_NNX = re.compile(r"static attribute|unexpected (Arrays|data)")
_LIBRARY = re.compile(r"[/\\](jax|jaxlib|flax|optax|orbax|numpy|quadriga[/\\]train)[/\\]")


class TaskError(InputError):
    """The task breaks the contract. The message names the place and the fix."""


class TrainingError(RuntimeError):
    """Training cannot go on. The message says why, and needs no traceback."""


def place(filename: str, line: int | None) -> str:
    path = Path(filename)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def definition_of(function: Callable[..., Any]) -> str:
    """Where a function starts, as "task.py:12"."""
    code = _code_of(function)
    return place(code.co_filename, code.co_firstlineno) if code else repr(function)


def last_line_of(function: Callable[..., Any]) -> str:
    """Where a function's last statement, usually its return, starts."""
    code = _code_of(function)
    if code is None:
        return repr(function)
    spans = [(end, -start) for start, end, _, _ in code.co_positions() if start and end]
    return place(code.co_filename, -max(spans)[1])


def user_traceback(error: BaseException) -> str:
    """The error as Python prints it, without the frames of JAX, Flax and the trainer."""
    if isinstance(error, InputError | TrainingError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    if isinstance(error, ModuleNotFoundError):
        report.__notes__ = [*(report.__notes__ or []), INSTALL_ADVICE]
    if not _user_frames(report.stack):
        return "".join(report.format()).rstrip()
    link: traceback.TracebackException | None = report
    while link:
        link.stack = _user_frames(link.stack)
        link.__notes__ = [n for n in link.__notes__ or [] if "JAX has removed" not in n]
        link = link.__cause__ or link.__context__
    # The path of a worker's copy of the job's folder means nothing to the job's author.
    return "".join(report.format()).rstrip().replace(f'File "{Path.cwd()}{os.sep}', 'File "')


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the errors that JAX and Flax users meet most into a line and a fix."""
    try:
        yield
    except Exception as error:
        advice = _advice(error)
        frames = _user_frames(traceback.extract_tb(error.__traceback__))
        if not advice or not frames:
            raise
        where = place(frames[-1].filename, frames[-1].lineno)
        raise TaskError(f"{where}: {advice}\n    {frames[-1].line}".rstrip()) from None


class MissingFieldError(KeyError):
    """A KeyError whose argument is the advice."""


def _advice(error: Exception) -> str | None:
    if isinstance(error, MissingFieldError):
        return str(error.args[0])
    if isinstance(error, errors.TracerBoolConversionError):
        return (
            "a Python `if`, `while`, `and` or `or` tests an array, whose value is not known "
            "while the step is compiled. Use jnp.where(condition, a, b) or jax.lax.cond."
        )
    if isinstance(error, errors.TracerArrayConversionError):
        return "NumPy cannot read an array while the step is compiled. Use jax.numpy here."
    if isinstance(error, errors.NonConcreteBooleanIndexError):
        return (
            "indexing with a mask gives a shape that depends on the data. "
            "Keep the shape, and use Mean(values, weight=mask) or jnp.where."
        )
    if isinstance(error, errors.ConcretizationTypeError | errors.TracerIntegerConversionError):
        return (
            "this needs an array's value as a Python number, which is not known while the step "
            "is compiled. Drop float(), int() or .item() and return the array in aux; take "
            "shapes and loop counts from .shape or from constants."
        )
    # Flax has no error type of its own for this.
    if isinstance(error, ValueError) and _BARE_ARRAY_IN_NNX.search(str(error)):
        return (
            "an NNX module or container was given a value with a bare array inside. Wrap that "
            "value in nnx.data(...), as in nnx.data(Partial(f, array)); use nnx.List for a list "
            "of layers and nnx.Param(array) for an array that should train."
        )
    return None


def _user_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    return traceback.StackSummary(frame for frame in stack if _is_users(frame.filename))


def _is_users(filename: str) -> bool:
    _, installed, package_path = filename.rpartition("-packages")
    if installed:
        return not _LIBRARY.match(package_path)
    trainer = f"{Path(__file__).parents[1]}{os.sep}"
    return not filename.startswith(("<frozen", trainer, sysconfig.get_path("stdlib")))


def _code_of(function: Callable[..., Any]) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
