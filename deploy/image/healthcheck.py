"""An image's health check: python healthcheck.py HOST:PORT"""

import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

TIMEOUT_SECONDS = 6


def status_of_healthz(connection: HTTPConnection) -> int:
    connection.request("GET", "/healthz")
    return connection.getresponse().status


def main(address: str) -> str | None:
    """Says what is wrong, if anything. The server's options are unknown, so TLS is tried first."""
    # The server is in this container and is sent no secret, so any certificate will do.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    try:
        try:
            secure = HTTPSConnection(address, timeout=TIMEOUT_SECONDS, context=trusting)
            status = status_of_healthz(secure)
        except (ssl.SSLError, ConnectionResetError, TimeoutError):
            status = status_of_healthz(HTTPConnection(address, timeout=TIMEOUT_SECONDS))
    except OSError as error:
        return f"{address} does not answer: {error}"
    return None if status == 200 else f"{address}/healthz answers {status}."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
