"""A real coordinator with TLS and tokens, and ways to call it as anyone."""

import contextlib
import http.client
import ssl
from datetime import UTC, datetime
from types import SimpleNamespace

from quadriga.client import Client
from quadriga.coordinator.access.folders import secure
from quadriga.wire.security.credentials import Credentials
from quadriga.wire.transport.channels import open_channel, split_address
from tests.support.service.coordinator_process import CoordinatorProcess, PlayedAgent

JOB = {"task": "lm", "steps": 10, "batch_size": 4}


def make_credentials(folder, *hosts):
    secure(folder, hosts, datetime.now(UTC))
    return folder


def https_get(address, path, ca, token="", name=None):
    """The status and the body. The certificate must be for `name`, or else for the address."""
    context = ssl.create_default_context(cadata=ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    host, port = split_address(address)
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.connect()
        connection.sock = context.wrap_socket(connection.sock, server_hostname=name or host)
        connection.request(
            "GET", path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


class SecuredCoordinator(contextlib.ExitStack):
    def __init__(self, credentials, home, *flags):
        super().__init__()
        self.credentials, self.ca = credentials, (credentials / "user/ca.crt").read_text()
        self.process = CoordinatorProcess(
            home, "--credentials", credentials / "coordinator", *flags
        )
        self.callback(self.process.kill)
        self.address, self.http_address = self.process.address, self.process.http_address
        self.admin = self.client(self.first_token("admin"))

    def first_token(self, role):
        return (self.credentials / role / "token").read_text()

    def new_token(self, name, role="user"):
        return self.admin.create_token(name, role)[0]

    def revoke(self, token):
        self.admin.revoke_token(self.client(token).whoami().id)

    def client(self, token):
        ca = self.credentials / "user/ca.crt"
        return self.enter_context(Client(self.address, token=token, ca=ca))

    def channel(self, token):
        return self.enter_context(open_channel(self.address, Credentials(token, self.ca)))

    def played_agent(self, worker_id, token):
        return PlayedAgent(SimpleNamespace(channel=self.channel(token)), worker_id)

    def get(self, path, token=""):
        return https_get(self.http_address, path, self.ca, token)
