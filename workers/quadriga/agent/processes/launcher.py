"""Runs a module that needs JAX, or says in one line why its libraries cannot be imported.

`python -m MODULE` would import the module's package, and with it JAX and Flax, before any line of
the module could catch their failure. This one imports none of them.
"""

import faulthandler
import gc
import importlib
import importlib.metadata
import os
import platform
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator

from quadriga.agent.confinement import gate, request
from quadriga.agent.processes import fork_server
from quadriga.wire.errors import IMPORT_FAILURE

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
MAX_EXCEPTION_CHARS = 300
# The exit statuses of compiled code that does not fit the processor or the libraries beside it.
NATIVE_CRASHES = (-signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGSEGV)


def main() -> None:
    # Before the imports, so that a crash or a hang in one of them shows its stack too.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    module, began_ns = sys.argv.pop(1), time.time_ns()
    gc.disable()  # Imports make many objects and little garbage.
    package, is_server = module.rpartition(".")[0], sys.argv[1:2] == [fork_server.FLAG]
    import_or_exit(package)
    for name in getattr(sys.modules[package], "PRELOADED", ()) if is_server else ():
        import_or_exit(name)
    gc.freeze()
    gc.enable()
    if is_server:
        sys.argv[1:] = [str(fork_server.serve(int(sys.argv[2]), began_ns))]
    if request.VARIABLE in os.environ:
        _confine(module, int(sys.argv[1]))
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _confine(module: str, descriptor: int) -> None:
    """Landlock binds one thread. A job could take over any other, so those must end first."""
    if fork_server.has_lasting_threads():
        launcher = [sys.executable, "-P", "-m", __spec__.name, module, str(descriptor)]
        os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [*gate.COMMAND, *launcher])
    gate.enter(descriptor)


def import_or_exit(module: str) -> None:
    """Imports the module, or prints why not and exits. Mismatched libraries raise any error."""
    try:
        importlib.import_module(module)
    except Exception as error:
        print(_describe(error), file=sys.stderr, flush=True)
        os._exit(os.EX_CONFIG)


def import_failure(status: int, last_lines: Iterable[str]) -> str:
    """Returns the line that `import_or_exit` printed, or "" if the process ended otherwise.

    A process that cannot import protobuf can send no event, so this has to read its output.
    """
    if status != os.EX_CONFIG:
        return ""
    return next(
        (line[line.index(IMPORT_FAILURE) :] for line in last_lines if IMPORT_FAILURE in line), ""
    )


def import_crash(status: int, lines: Iterable[str]) -> str:
    """Describes the native crash of a process that only imported, or returns ""."""
    if status not in NATIVE_CRASHES:
        return ""
    frames = (line.strip() for line in lines if line.startswith('  File "/'))
    return _sentences(f"killed by {signal.Signals(-status).name} ({next(frames, 'no stack')})")


def _describe(error: Exception) -> str:
    exception = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_EXCEPTION_CHARS]
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(frame for frame in reversed(frames) if not frame.filename.startswith("<"))
    return _sentences(f"{exception} (at {frame.filename}:{frame.lineno})")


def _sentences(cause: str) -> str:
    return (
        f"{IMPORT_FAILURE}{cause}. Installed: {', '.join(_versions())}. "
        "Install Quadriga again with pip, which picks versions that work together."
    )


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for library in LIBRARIES:
        try:
            yield f"{library} {importlib.metadata.version(library)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {library}"


if __name__ == "__main__":
    main()
