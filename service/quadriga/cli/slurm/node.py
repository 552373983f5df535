"""The task that `srun` starts on each node. It keeps that node's workers going.

Its standard input has a line of JSON that says which workers each node runs. When it closes, they
save and leave: Slurm kills `run` at once if the script's shell has died of SIGTERM. After a line
"end", they end without saving. Standard output has lines of JSON with the key "result", "note",
"signal" or "error". `service.py` is the other end.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from quadriga.cli.children import ChildDiedError
from quadriga.cli.local.service import Server
from quadriga.cli.slurm.file_systems import is_node_local
from quadriga.cli.slurm.signals import WARNINGS
from quadriga.wire.errors import InputError

MAX_RESTARTS = 3
# NFS may go on denying a new file for this long, if this node has looked at its folder before.
_VISIBLE_SECONDS = 60.0
_TICK_SECONDS = 0.05


class Node:
    def __init__(self, name: str) -> None:
        self._name = name
        self._signals: list[int] = []
        self._is_leaving = False
        self._must_end = False
        self._dismissed = threading.Event()
        self._workers: list[Server] = []
        self._catch_signals()

    def serve(self, request: dict[str, Any]) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            for option, (folder, new_file) in request["shared"].items():
                self._check_is_shared(option, Path(folder), Path(new_file))
            own = request["nodes"][self._name]
            if own["hides_gpus"]:  # Slurm has given it none, and may not fence off the others'.
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
                os.environ.setdefault("JAX_PLATFORMS", "cpu")
            self._workers = [self._start(worker) for worker in own["workers"]]
            self._send(result=[worker.wait_until_ready(self._tick) for worker in self._workers])
            self._keep_going(own["workers"])
        except (InputError, ChildDiedError) as error:
            self._tick()
            if not self._is_leaving:
                self._send(error=str(error), is_input=isinstance(error, InputError))
                self._dismissed.wait()  # An exit could reach `run` ahead of the message.
        finally:
            for worker in self._workers:
                worker.hang_up()
            for worker in self._workers:
                worker.close()

    def _keep_going(self, asked: list[dict[str, Any]]) -> None:
        restarts = 0
        while not self._is_leaving or any(worker.poll() is None for worker in self._workers):
            time.sleep(_TICK_SECONDS)
            self._tick()
            for index, worker in enumerate(self._workers):
                try:
                    if not self._is_leaving:
                        worker.check()
                except ChildDiedError as error:
                    if (restarts := restarts + 1) > MAX_RESTARTS:
                        raise
                    self._send(note=f"Starting a worker again. {error}")
                    worker.close()
                    self._workers[index] = self._start(asked[index])
                    self._workers[index].wait_until_ready(self._tick)

    def _tick(self) -> None:
        must_leave = self._dismissed.is_set()
        while self._signals:
            self._send(signal=(number := self._signals.pop()))
            must_leave |= number == signal.SIGTERM
        if self._must_end or (must_leave and not self._workers):
            sys.exit()
        if must_leave and not self._is_leaving:
            self._is_leaving = True
            for worker in self._workers:
                worker.terminate()

    def _start(self, worker: dict[str, Any]) -> Server:
        # Slurm sends its warning to every process. A child inherits that it is ignored.
        for number in WARNINGS:
            signal.signal(number, signal.SIG_IGN)
        try:
            title = f"Worker {worker['id']} on {self._name}"
            return Server(title, worker["arguments"], Path(worker["log"]))
        finally:
            self._catch_signals()

    def _catch_signals(self) -> None:
        for number in (signal.SIGTERM, *WARNINGS):
            signal.signal(number, lambda number, _: self._signals.append(number))

    def _check_is_shared(self, option: str, folder: Path, new_file: Path) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not os.access(new_file, os.R_OK):
            if is_node_local(folder) or time.monotonic() > deadline:
                raise InputError(
                    f"The node {self._name} does not see the files in {folder}. Give a {option} "
                    "on a file system that all nodes share."
                )
            time.sleep(_TICK_SECONDS)
            self._tick()

    def _listen(self) -> None:
        # Unbuffered, since a thread that holds a buffer's lock would abort Python's exit.
        with suppress(OSError):
            self._must_end = bool(os.read(sys.stdin.fileno(), 100))
        self._dismissed.set()

    def _send(self, **message: object) -> None:
        with suppress(OSError):
            print(json.dumps({"node": self._name, **message}), flush=True)


if __name__ == "__main__":
    node = Node(sys.argv[1] if sys.argv[1:] else os.environ["SLURMD_NODENAME"])
    if line := sys.stdin.readline():
        node.serve(json.loads(line))
