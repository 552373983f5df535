"""Explains a failed TLS handshake, which gRPC reports like a coordinator that is down."""

import socket
import ssl
from collections.abc import Iterable

from quadriga.wire.security.credentials import Credentials
from quadriga.wire.transport.channels import split_address, uses_tls

_HANDSHAKE_SECONDS = 2.0
# OpenSSL's X509_V_ERR_* codes.
_NOT_YET_VALID, _EXPIRED, _OTHER_HOST, _OTHER_ADDRESS = 9, 10, 62, 64


def find_tls_fault(addresses: Iterable[str], credentials: Credentials) -> str | None:
    """Returns what is wrong with TLS, or None. It sends a handshake and nothing else."""
    return next(filter(None, (_fault_at(address, credentials) for address in addresses)), None)


def _fault_at(address: str, credentials: Credentials) -> str | None:
    host, port = split_address(address)
    expects_tls = uses_tls(address, credentials)
    try:
        with socket.create_connection((host, port), _HANDSHAKE_SECONDS) as connection:
            context = ssl.create_default_context(cadata=credentials.ca or None)
            context.set_alpn_protocols(["h2"])
            context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if expects_tls:
            fault = _certificate_fault(error, host, credentials)
            return f"The certificate of the coordinator at {address} {fault}"
    except ssl.SSLError as error:
        if expects_tls and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return (
                f"The coordinator at {address} does not use TLS, so it was sent no token. Start "
                "it with --credentials, or call it without --credentials, --token, --ca and "
                "their QUADRIGA_ variables."
            )
        return None
    except (OSError, UnicodeError):
        return None
    if expects_tls:
        return None
    return (
        f"The coordinator at {address} uses TLS. Pass --credentials FOLDER or set "
        "QUADRIGA_CREDENTIALS, with a folder from its operator."
    )


def _certificate_fault(
    error: ssl.SSLCertVerificationError, host: str, credentials: Credentials
) -> str:
    if error.verify_code == _EXPIRED:
        return "has expired. Its operator renews it with `quadriga secure DIR --renew`."
    if error.verify_code == _NOT_YET_VALID:
        return "is not valid yet. Check this machine's clock."
    if error.verify_code in (_OTHER_HOST, _OTHER_ADDRESS):
        return (
            f"is not for the name {host}. Use a name that it has, or add this one with "
            f"`quadriga secure DIR --renew --host {host}`."
        )
    trusted = "the CA that you gave" if credentials.ca else "a public CA"
    return (
        f"is not signed by {trusted} ({error.verify_message}). Give that cluster's ca.crt, with "
        "--credentials or --ca."
    )
