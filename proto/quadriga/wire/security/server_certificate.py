"""The certificate with which a coordinator or a worker serves TLS."""

import logging
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
from cryptography import x509

from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CERTIFICATE_FILE, KEY_FILE, read_text

# Workers come and go, so they share one name. The URI marks a certificate as a worker's.
WORKER_NAME = "quadriga-worker"
WORKER_URI = "spiffe://quadriga/worker/trainer"
WARN_BEFORE_EXPIRY = timedelta(days=30)

_RENEW = "Renew it with `quadriga secure DIR --renew`."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerCertificate:
    folder: Path
    names: tuple[str, ...]
    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCredentials
    key: bytes = field(repr=False)


def load_server_certificate(folder: Path) -> ServerCertificate:
    """Loads a folder's certificate and key. Raises InputError if no client would accept them."""
    file, key_file = folder / CERTIFICATE_FILE, folder / KEY_FILE
    if not file.exists():
        raise InputError(
            f"{folder} has no {CERTIFICATE_FILE}, so it is a client's folder. Give the coordinator "
            "and the workers the folders of those names."
        )
    chain, key = read_text(file).encode(), read_text(key_file).encode()
    certificate = read_certificate(file)
    now, end = datetime.now(UTC), certificate.not_valid_after_utc
    if now > end:
        raise InputError(f"{file} expired on {end:%Y-%m-%d}. {_RENEW}")
    if now > end - WARN_BEFORE_EXPIRY:
        log.warning("%s expires on %s. %s", file, f"{end:%Y-%m-%d}", _RENEW)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would wait at a prompt for that of an encrypted key.
        context.load_cert_chain(file, key_file, password="")
    except ssl.SSLError:
        raise InputError(
            f"{key_file} is not the unencrypted key of {file}. Copy both from the same folder."
        ) from None
    for_grpc = grpc.ssl_server_credentials([(key, chain)])
    return ServerCertificate(folder, names_in(certificate), context, for_grpc, key)


def read_certificate(file: Path) -> x509.Certificate:
    """Reads the first certificate in a PEM file. Raises InputError."""
    text = read_text(file)
    try:
        return x509.load_pem_x509_certificate(text.encode())
    except ValueError:
        raise InputError(f"{file} is no certificate in PEM form. Copy it again.") from None


def names_in(certificate: x509.Certificate) -> tuple[str, ...]:
    """Returns the host names, addresses and URIs for which the certificate is valid."""
    return tuple(
        str(name.value)
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    )
