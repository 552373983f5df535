"""All that the storm can break: a database, two coordinators, three hosts and a disk."""

import contextlib
import signal
import threading
import uuid

import psutil

from quadriga.client import Client
from tests.chaos.disk import small_disk
from tests.chaos.relay import Relay
from tests.support.infrastructure.postgres import running_postgres
from tests.support.service.cluster import Processes, is_alive
from tests.support.service.standby import CoordinatorPair

HOSTS = ("a", "b", "c")
DEVICES_PER_HOST = 2
WORKER_TIMEOUT_SECONDS = 6
MARK_VARIABLE = "STORM_MARK"


class Host:
    """A worker that reaches the coordinators through relays of its own."""

    def __init__(self, site, id):
        self.id, self.home, self._site = id, site.folder / id, site
        self.network = threading.Event()
        self.network.set()
        self._relays = [
            site.enter_context(contextlib.closing(Relay(coordinator.address, self.network)))
            for coordinator in site.coordinators.both
        ]
        self._trainers, self._lock = {}, threading.Lock()
        self.agent = None
        self.start_agent()

    def start_agent(self):
        self.live_trainers()  # Those of the last agent must stay known.
        self.agent = self._site.serve(
            "worker",
            *("--coordinator", ",".join(relay.address for relay in self._relays)),
            *("--id", self.id, "--label", f"host={self.id}", "--home", self.home),
            *("--cpu-devices", DEVICES_PER_HOST, "--compile-cache", self._site.folder / "cache"),
            env=self._site.env,
        )
        self.agent.greeting()

    def live_trainers(self):
        """The process of each trainer that holds devices, whichever agent started it."""
        with self._lock:
            for launched in self.agent.launched() if self.agent else ():
                key = launched.job_id, launched.attempt
                if key not in self._trainers:
                    self._trainers[key] = launched, _process_or_none(launched.pid)
            return [pair for pair in self._trainers.values() if pair[1] and is_alive(pair[1])]

    def trainer(self, job_id, attempt):
        """Its process, if that is alive."""
        for launched, process in self.live_trainers():
            if (launched.job_id, launched.attempt) == (job_id, attempt):
                return process
        return None


class Site(Processes):
    def __enter__(self):
        # Every process inherits this, so that none can be overlooked in the end.
        self.env = {MARK_VARIABLE: uuid.uuid4().hex}
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def shut_down(self):
        """As an operator would."""
        agents = [host.agent for host in self.hosts.values()]
        for processes in (agents, [one.process for one in self.coordinators.both]):
            for process in processes:
                process.popen.send_signal(signal.SIGTERM)
            for process in processes:
                process.finish()

    def marked_processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if self.env.items() <= (process.info["environ"] or {}).items()
        ]

    def _build(self):
        self.database = self.enter_context(running_postgres())
        checkpoints = self.folder / "checkpoints"
        self.full_disk = self.enter_context(small_disk(checkpoints))
        timeout = ("--worker-timeout", WORKER_TIMEOUT_SECONDS)
        self.coordinators = CoordinatorPair(
            self, self.database.url, checkpoints, *timeout, env=self.env
        )
        self.client = self.enter_context(Client(self.coordinators.addresses))
        self.hosts = {id: Host(self, id) for id in HOSTS}


def _process_or_none(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
