"""Loads a worker's credentials, and keeps a worker without any on loopback."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quadriga.wire.errors import InputError
from quadriga.wire.security import credentials as files
from quadriga.wire.security.credentials import Credentials, credentials_folder, find_credentials
from quadriga.wire.security.server_certificate import (
    WORKER_URI,
    ServerCertificate,
    load_server_certificate,
)
from quadriga.wire.transport.channels import is_loopback, split_address


@dataclass(frozen=True)
class Security:
    credentials: Credentials
    certificate: ServerCertificate


def parse_security(
    folder: str | None, insecure: bool, addresses: Iterable[str], environ: Mapping[str, str]
) -> Security | None:
    """Loads `folder`, or checks the addresses that the worker uses. Raises InputError."""
    if folder and insecure:
        raise InputError(
            "--insecure and --credentials (or QUADRIGA_CREDENTIALS) contradict each other. "
            "Give one of them."
        )
    for address in addresses:
        if not (folder or insecure or is_loopback(split_address(address)[0])):
            raise InputError(
                f"{address} is beyond loopback, and this worker has no credentials. Pass "
                "--credentials (see `quadriga secure`), or --insecure on a network that you trust."
            )
    if not folder:
        return None
    path = credentials_folder(folder)
    certificate = load_server_certificate(path)
    if WORKER_URI not in certificate.names:
        raise InputError(
            f"{path / files.CERTIFICATE_FILE} is not a worker's certificate: it lacks the URI "
            f"{WORKER_URI}. Give the folder named worker, from `quadriga secure`."
        )
    credentials = find_credentials(path, ca=path / files.CA_FILE, environ=environ)
    if not credentials.token:
        raise InputError(f"{path} has no file named token. Add it, or set QUADRIGA_TOKEN.")
    return Security(credentials, certificate)
