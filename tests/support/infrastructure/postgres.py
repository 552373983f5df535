"""A PostgreSQL server of the test's own, on a free loopback port."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.waiting import wait_until


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._data = programs, folder / "data"
        self._psycopg = pytest.importorskip("psycopg", reason="needs quadriga[postgres]")
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        options = ["--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync"]
        assert self._spawn("initdb", *options, "--locale=C").wait() == 0
        self._process = None

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        settings.append("log_min_messages=panic")
        self._process = self._spawn("postgres", f"-p{self.port}", *(f"-c{s}" for s in settings))
        wait_until(self._is_up, "PostgreSQL to start")

    def stop(self):
        """Drops every connection."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def empty_database(self):
        """The URL of the one database, emptied. A new one each time is thousands of files."""
        self.drop_lock_holders()
        self.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self.url

    def execute(self, statement):
        with self._psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def add_user_with_database(self, name, password):
        """Unlike postgres, this user must give its password."""
        self.execute(f"CREATE USER {name} PASSWORD '{password}'")
        self.execute(f"CREATE DATABASE {name} OWNER {name}")
        rules = self._data / "pg_hba.conf"
        rules.write_text(f"host all {name} all scram-sha-256\n{rules.read_text()}")
        self.execute("SELECT pg_reload_conf()")

    def drop_lock_holders(self):
        self.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype='advisory'"
        )

    def _is_up(self):
        assert self._process.poll() is None, "PostgreSQL has exited."
        try:
            self.execute("SELECT 1")
        except self._psycopg.OperationalError:
            return False
        return True

    def _spawn(self, program, *arguments):
        command = [self._programs / program, "-D", self._data, *arguments]
        if self._user:
            # Popen's own `user` would fork, and gRPC's fork handlers can abort that child.
            command = ["setpriv", "--reuid", self._user, "--", *command]
        return subprocess.Popen(command, cwd="/", stdout=subprocess.DEVNULL)


@contextmanager
def running_postgres():
    """Skips the test where PostgreSQL is not installed."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        pytest.skip("PostgreSQL is not installed: initdb was not found")
    # Not pytest's folder, which the user postgres may not enter.
    with tempfile.TemporaryDirectory(prefix="quadriga-postgres-") as folder:
        server = Postgres(Path(initdb).parent, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
