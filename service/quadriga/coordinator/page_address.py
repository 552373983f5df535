"""Works out the URL at which a browser finds the web page."""

from quadriga.wire.transport.channels import is_loopback, join_address


def page_url(host: str, port: int, *, has_tls: bool) -> str:
    return f"{'https' if has_tls else 'http'}://{join_address(host, port)}/"


def clients_reach(http_host: str, grpc_host: str) -> bool:
    """Tells whether `http_host` names this machine for everyone who can call `grpc_host`."""
    if is_loopback(http_host):
        return is_loopback(grpc_host)
    return http_host not in ("0.0.0.0", "::")


def job_url(page: str, job_id: str) -> str:
    """Returns the URL of a job's page, or "" if the coordinator's own is unknown."""
    return page and f"{page}#/jobs/{job_id}"
