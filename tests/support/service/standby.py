"""Two coordinators on one PostgreSQL database: a leader and its standby."""

import urllib.error

from tests.support.infrastructure.prometheus import fetch
from tests.support.waiting import wait_until


class Coordinator:
    """It keeps its addresses when it is started again."""

    def __init__(self, processes, options, env):
        self._processes, self._options, self._env = processes, options, env
        self.address = self.http = "127.0.0.1:0"
        self.start()

    def start(self):
        addresses = ("--listen", self.address, "--http", self.http)
        self.process = self._processes.serve(
            "coordinator", *addresses, *self._options, env=self._env
        )
        bound = self.process.greeting()
        self.address, self.http = bound["grpc"], bound["http"]

    def leads(self):
        try:
            return bool(fetch(f"http://{self.http}/readyz"))
        except (urllib.error.URLError, ConnectionError):
            return False


class CoordinatorPair:
    def __init__(self, processes, database, checkpoints, *options, env=None):
        options = ("--database", database, "--checkpoints", checkpoints, *options)
        self.both = [Coordinator(processes, options, env) for _ in range(2)]
        self.addresses = ",".join(coordinator.address for coordinator in self.both)

    def leader(self):
        return next((coordinator for coordinator in self.both if coordinator.leads()), None)

    def wait_for_leader(self):
        return wait_until(self.leader, "a coordinator to lead", poll_seconds=0.1)
