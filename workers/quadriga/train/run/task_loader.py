"""Finds a job's task function and calls it."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from quadriga.train.core.binding import signature_of
from quadriga.train.core.errors import INSTALL_ADVICE, TaskError, definition_of, explained, place
from quadriga.train.core.task import Task
from quadriga.train.data.seeding import seeded_from_the_start
from quadriga.wire.errors import suggest
from quadriga.wire.jobs.spec import BUILT_IN_TASKS, JobSpec


def load_task(spec: JobSpec) -> Task:
    """Files and modules are looked for in the working directory."""
    source, _, name = BUILT_IN_TASKS.get(spec.task, spec.task).partition(":")
    # So that data made with unseeded generators is the same on each host and after a restart.
    with explained(), seeded_from_the_start(spec.seed):
        build = _function_in(_import(source, "task"), source, name)
        signature = signature_of(build)
        try:
            signature.bind(**spec.args)
        except TypeError as error:
            unknown = [key for key in spec.args if key not in signature.parameters]
            problem = f"has no argument {unknown[0]!r}" if unknown else f"is {error}"
            fix = suggest(unknown[0], signature.parameters) if unknown else "Add it to args."
            raise TaskError(f"The task {spec.task} {problem}. {fix}") from None
        task = build(**spec.args)
    if not isinstance(task, Task):
        raise TaskError(
            f"{definition_of(build)}: {name} returns {type(task).__name__}. "
            "Return a quadriga.train.Task."
        )
    return task


def load_functions(references: Sequence[str], role: str) -> dict[str, Callable[..., Any]]:
    """Finds the user's functions that a built-in task's args name, as in "rewards.py:score".

    Each file runs once. `role` is what errors call a function.
    """
    parts = {reference: reference.rpartition(":")[::2] for reference in references}
    sources = dict.fromkeys(source for source, _ in parts.values())
    with _showing_torch():
        modules = {source: _import(source, role) for source in sources}
    return {key: _function_in(modules[source], source, n) for key, (source, n) in parts.items()}


@contextlib.contextmanager
def hiding_torch(spec: JobSpec) -> Iterator[None]:
    """Keeps `transformers` from importing PyTorch, which costs seconds, for a built-in task.

    It remembers that PyTorch was absent, so this is only for a process that runs nothing else.
    """
    if spec.task not in BUILT_IN_TASKS or "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if _is_torch_hidden():
            del sys.modules["torch"]


@contextlib.contextmanager
def _showing_torch() -> Iterator[None]:
    """Suspends `hiding_torch` for a user's code, and ends it if that code may need PyTorch."""
    if was_hidden := _is_torch_hidden():
        del sys.modules["torch"]
    yield
    if was_hidden and sys.modules.keys().isdisjoint({"torch", "transformers"}):
        sys.modules["torch"] = None  # type: ignore[assignment]


def _is_torch_hidden() -> bool:
    return sys.modules.get("torch", sys) is None


def _function_in(module: ModuleType, source: str, name: str) -> Callable[..., Any]:
    if not callable(function := getattr(module, name, None)):
        functions = [n for n, v in vars(module).items() if inspect.isfunction(v)]
        raise TaskError(f"{source} has no function {name!r}. {suggest(name, functions)}")
    return cast(Callable[..., Any], function)


def _import(source: str, role: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return (_import_file if source.endswith(".py") else _import_by_name)(source, role)
    except SyntaxError as error:
        where = place(error.filename or source, error.lineno)
        line = (error.text or "").strip()
        raise TaskError(f"{where}: {error.msg}.\n    {line}".rstrip()) from None


def _import_file(source: str, role: str) -> ModuleType:
    path = Path(source).absolute()
    if not path.is_file():
        raise TaskError(f"The {role}'s file {source} is not in the job's folder.")
    sys.path.insert(0, str(path.parent))
    # Under its own name, so that its neighbours can import it, unless that name is taken.
    name = path.stem if path.stem not in sys.modules else f"quadriga_task_{path.stem}"
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec and module_spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def _import_by_name(name: str, role: str) -> ModuleType:
    missing = TaskError(
        f"The {role}'s module {name} is neither installed nor in the job's folder. Name a file "
        f"with its ending, as in task.py:build. For a module: {INSTALL_ADVICE}"
    )
    if name.startswith("."):
        raise missing
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # Any other is an import in the task's own code, whose traceback names the line.
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise
