"""Runs a secured coordinator here, and workers on an allocation's nodes, for one command."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from quadriga.cli.children import PYTHON_MODULE, ChildDiedError
from quadriga.cli.local.home import Home
from quadriga.cli.local.secured_run import SecuredRun
from quadriga.cli.local.service import ANY_PORT, LocalDevices, Server, worker_arguments
from quadriga.cli.slurm import controller
from quadriga.cli.slurm.allocation import Allocation, srun_commands, srun_environment
from quadriga.cli.slurm.signals import shielding_children
from quadriga.cli.terminal.output import note
from quadriga.coordinator.access import folders
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import join_address

_NODE_PROGRAM = (*PYTHON_MODULE, "quadriga.cli.slurm.node")
_TICK_SECONDS = 0.02
_EXIT_SECONDS = 15.0
# Slurm sets the true limit, with SIGKILL.
_GRACE_SECONDS = 3600


class _Step(subprocess.Popen[bytes]):
    """Runs `node.py` on some nodes, and collects what it sends."""

    def __init__(
        self, command: Sequence[str], env: dict[str, str], log: Path, inbox: queue.Queue[Any]
    ) -> None:
        self._log = log
        with log.open("ab") as log_file:
            self._log_start, pipe = log_file.tell(), subprocess.PIPE
            super().__init__(
                command, env=env, stdin=pipe, stdout=pipe, stderr=log_file, start_new_session=True
            )
        self._reader = threading.Thread(target=self._read, args=[inbox], daemon=True)
        self._reader.start()

    @property
    def has_ended(self) -> bool:
        """Once this is true, all its messages are in the inbox."""
        return self.poll() is not None and not self._reader.is_alive()

    def send(self, line: str) -> None:
        assert self.stdin
        with contextlib.suppress(OSError, ValueError):  # It has ended, which `check` explains.
            self.stdin.write(f"{line}\n".encode())
            self.stdin.flush()

    def hang_up(self) -> None:
        assert self.stdin
        with contextlib.suppress(OSError):
            self.stdin.close()

    def explain_exit(self) -> ChildDiedError:
        lines = self._log.read_bytes()[self._log_start :].decode(errors="replace").splitlines()
        said = "".join(f"\n  {line}" for line in lines[-5:])
        return ChildDiedError(
            f"The workers' Slurm step ended with status {self.returncode}. "
            f"Its log: {self._log}{said}"
        )

    def _read(self, inbox: queue.Queue[Any]) -> None:
        assert self.stdout
        with self.stdout as lines:
            for line in lines:
                if line.startswith(b'{"node"') and line.endswith(b"\n"):  # A prolog may print too.
                    inbox.put(json.loads(line))


class SlurmService:
    """Has the methods of `LocalService`. `on_signal` hears of the signals that the nodes get."""

    def __init__(
        self,
        home: Home,
        allocation: Allocation,
        http: str,
        checkpoints: str | None,
        on_signal: Callable[[int], None],
    ) -> None:
        self._home, self._allocation = home, allocation
        self._http, self._on_signal = http, on_signal
        self._nodes = controller.find_nodes(allocation)
        self._gpus = {node.name: node.gpus or 0 for node in self._nodes}
        self._steps: list[_Step] = []
        self._inbox: queue.Queue[dict[str, Any]] = queue.Queue()
        self._ready: dict[str, list[dict[str, Any]]] = {}
        self._are_devices_chosen = self._is_leaving = False
        self.address = ""
        host = controller.own_address(self._nodes)
        with contextlib.ExitStack() as stack:
            self._run = stack.enter_context(SecuredRun.claiming(home.path, allocation.id))
            folders.secure(self._run.folder, [host], datetime.now(UTC))
            self.credentials = self._run.credentials()
            # For each option, a folder that the nodes must share, and a new file in it.
            self._shared = {"--home": (str(home.path), str(self._run.folder))}
            if checkpoints and "://" not in checkpoints:
                folder = Path(checkpoints).expanduser().resolve()
                self._shared["--checkpoints"] = (str(folder), stack.enter_context(_probe(folder)))
            any_port = join_address(host, 0)  # Other users' programs hold some of the ports.
            arguments = ["coordinator", "--listen", any_port, "--http", any_port, "--personal"]
            arguments += ["--home", str(home.path)]
            arguments += ["--credentials", str(self._run.folder / folders.COORDINATOR)]
            arguments += ["--checkpoints", checkpoints] if checkpoints else []
            with shielding_children():  # It must outlast the saving, and ends with its channel.
                self._servers = [Server("The coordinator", arguments, home.log("coordinator"))]
            self._claim = stack.pop_all()

    def close(self) -> None:
        with self._claim:
            self.end_workers()
            for server in reversed(self._servers):
                server.close()

    def wait_for_coordinator(self, tick: Callable[[], None] = lambda: None) -> None:
        if self.address:
            return
        addresses = self._servers[0].wait_until_ready(tick)
        self.address = addresses["grpc"]
        dataclasses.replace(self._run, grpc=self.address, http=addresses["http"]).publish()
        if self._http == ANY_PORT:
            note(f"For the web page, here or on a login node: {self._home.command('ui')}")
            return
        arguments = ["ui", "--home", str(self._home.path), "--http", self._http]
        with shielding_children():
            self._servers.append(Server("The web page", arguments, self._home.log("ui")))
        note(f"Web page: {self._servers[-1].wait_until_ready(tick)['url']}")

    def start_workers(
        self, count: int | None, cpu_devices: int | None, secrets: Sequence[str]
    ) -> None:
        """Deals the workers out to the nodes in turn."""
        self.wait_for_coordinator()
        count = count or len(self._nodes)
        self._nodes = self._nodes[:count]
        self._are_devices_chosen = bool(cpu_devices) or count > 1
        credentials = self._run.folder / "worker"
        shared = ["--credentials", credentials, "--unconfined", "--grace-seconds", _GRACE_SECONDS]

        def worker(index: int) -> dict[str, Any]:
            id = f"slurm-{index}"  # Not the node's name: a later run's worker must replace it.
            own = worker_arguments(self._home, id, index, self.address, cpu_devices, secrets)
            arguments = [str(word) for word in (*own, *shared)]
            return {"id": id, "arguments": arguments, "log": str(self._home.log(id))}

        nodes = {
            node.name: {
                "hides_gpus": node.gpus == 0,
                "workers": [worker(index) for index in range(first, count, len(self._nodes))],
            }
            for first, node in enumerate(self._nodes)
        }
        request = {"shared": self._shared, "nodes": nodes}
        for command, env in self._step_commands():
            self._steps.append(_Step(command, env, self._home.log("srun"), self._inbox))
            self._steps[-1].send(json.dumps(request))

    def wait_for_workers(self, tick: Callable[[], None]) -> LocalDevices:
        while len(self._ready) < len(self._nodes):
            tick()
            self.check()
            time.sleep(_TICK_SECONDS)
        found = {node.name: self._ready[node.name] for node in self._nodes}
        for name, workers in found.items():
            offers = (f"{one['id']} has {one['devices']} x {one['kind']}" for one in workers)
            note(f"On {name}, {', '.join(offers)}.")
        return devices_of(found, are_chosen=self._are_devices_chosen)

    def check(self) -> None:
        for server in self._servers:
            server.check()
        ended = [step for step in self._steps if step.has_ended]
        while not self._inbox.empty():
            self._accept(self._inbox.get())
        if ended and not self._is_leaving:
            raise ended[0].explain_exit()

    def end_workers(self) -> None:
        """Ends the workers at once, which kills their trainers."""
        self._is_leaving = True
        for step in self._steps:
            step.send("end")
            step.hang_up()
        for step in self._steps:
            for end in (step.terminate, step.kill):  # At SIGTERM, srun has its tasks killed.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    step.wait(_EXIT_SECONDS)
                end()
            step.wait()

    def stop_workers(self, give_up: Callable[[], bool]) -> None:
        """Ends the workers once their trainers have saved."""
        self._is_leaving = True
        for step in self._steps:
            step.hang_up()
        while not (give_up() or all(step.has_ended for step in self._steps)):
            time.sleep(_TICK_SECONDS)

    def _step_commands(self) -> Iterator[tuple[list[str], dict[str, str]]]:
        if self._allocation.keeps_to_node:
            yield [*_NODE_PROGRAM, self._nodes[0].name], dict(os.environ)
            return
        # With --workers it may leave nodes out, which still decide how Slurm must be asked.
        for command in srun_commands(self._gpus, [node.name for node in self._nodes]):
            yield [*command, *_NODE_PROGRAM], srun_environment(os.environ)

    def _accept(self, message: dict[str, Any]) -> None:
        if "error" in message:
            raise (InputError if message["is_input"] else ChildDiedError)(message["error"])
        if "result" in message:
            self._ready[message["node"]] = message["result"]
        elif "note" in message:
            note(message["note"])
        else:
            self._is_leaving |= message["signal"] == signal.SIGTERM
            self._on_signal(message["signal"])


@contextlib.contextmanager
def _probe(folder: Path) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-"))
        except OSError as error:
            raise InputError(
                f"Cannot write in {folder}: {error.strerror}. Give another --checkpoints."
            ) from None
        yield file.name


def devices_of(nodes: dict[str, list[dict[str, Any]]], *, are_chosen: bool) -> LocalDevices:
    """Sums up what each node's workers have found. Raises InputError."""
    platforms = {workers[0]["platform"]: name for name, workers in nodes.items()}
    if len(platforms) > 1:
        found = ", ".join(f"{name} has {platform} devices" for platform, name in platforms.items())
        raise InputError(f"The nodes differ: {found}. Ask Slurm for GPUs with --gpus-per-node.")
    kinds: dict[str, list[int]] = {}
    for workers in nodes.values():
        for worker in workers:
            kinds.setdefault(worker["kind"], []).append(worker["devices"])
    counts = [count for of_kind in kinds.values() for count in of_kind]
    by_kind = tuple(map(tuple, kinds.values()))
    (platform,) = platforms
    return LocalDevices(platform, len(counts), max(counts), are_chosen, len(nodes), by_kind)
