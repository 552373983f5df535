"""How the sections of `make bench` start Quadriga and its baselines."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.baselines.common import SIZES

if TYPE_CHECKING:
    from quadriga.client import Client

RECIPES = Path("examples/shakespeare")
# The baselines get the allocator settings of a trainer.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}

History = list[dict[str, float]]


@dataclass(frozen=True)
class Bench:
    data: Path
    devices: int
    """How many CPU devices. 0 means the accelerators that JAX finds."""
    scratch: Path
    rehearses: bool = False
    """Whether the sections of post-training take a tiny random model."""

    @property
    def data_override(self) -> str:
        return f"args.data={json.dumps(str(self.data))}"

    @property
    def device_options(self) -> tuple[object, ...]:
        return ("--cpu-devices", self.devices) if self.devices else ()

    def quadriga(self, recipe: str, *overrides: str, home: str = "run") -> History:
        """The history of one `quadriga run`."""
        history = self.scratch / "history.jsonl"
        settings = [word for text in (self.data_override, *overrides) for word in ("--set", text)]
        options = (*self.device_options, "--home", self.scratch / home, "--history", history)
        python("quadriga.cli", "run", RECIPES / f"{recipe}.yaml", *options, *settings, "--json")
        return read_lines(history.read_text())

    def bare_jax(self, *options: object) -> tuple[object, ...]:
        cache = ("--compile-cache", self.scratch / "bare-cache")
        return ("benchmarks.baselines.bare_jax", self.data, *self.device_options, *cache, *options)

    def pytorch(self, *options: object) -> tuple[object, ...]:
        return ("benchmarks.baselines.pytorch", self.data, *options)


def size_overrides(size: str) -> list[str]:
    settings = SIZES[size]._asdict()
    return [f"batch_size={settings.pop('batch')}", *(f"args.{k}={v}" for k, v in settings.items())]


def start_python(*arguments: object, **options: Any) -> "subprocess.Popen[str]":
    is_baseline = ".baselines." in str(arguments[0])
    options.setdefault("env", {**os.environ, **(ALLOCATOR if is_baseline else {})})
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, text=True, **options)


def python(*arguments: object) -> list[Any]:
    """The lines of JSON that a module prints."""
    with start_python(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate()
    if process.returncode:
        sys.exit(f"{arguments[0]} failed:\n{errors}")
    return read_lines(output)


def read_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.splitlines()]


@contextlib.contextmanager
def service(bench: Bench) -> Iterator[tuple["Client", int]]:
    """A coordinator and one worker. Gives a client and the worker's process id."""
    # Imported here, since `bench-gpu --fit` runs without their libraries.
    from quadriga.cli.children import PYTHON_MODULE, Child
    from quadriga.client import Client

    with contextlib.ExitStack() as stack:

        def serve(*arguments: object) -> tuple[Any, int]:
            child = Child([*PYTHON_MODULE, "quadriga.cli", *arguments], stderr=subprocess.DEVNULL)
            stack.callback(child.close)
            return next(child.messages())["result"], child.pid

        ports = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
        address = serve("coordinator", *ports, "--home", bench.scratch / "coordinator")[0]["grpc"]
        os.environ["QUADRIGA_COORDINATOR"] = address
        _, worker = serve("worker", *bench.device_options, "--home", bench.scratch / "worker")
        yield stack.enter_context(Client(address)), worker
