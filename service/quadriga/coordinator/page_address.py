"""Where a browser finds the page."""

from quadriga.wire.transport.channels import is_loopback, join_address


def page_url(host: str, port: int, *, has_tls: bool) -> str:
    return f"{'https' if has_tls else 'http'}://{join_address(host, port)}/"


def clients_reach(http_host: str, grpc_host: str) -> bool:
    """Whether `http_host` means this machine to everyone who can call `grpc_host`."""
    if is_loopback(http_host):
        return is_loopback(grpc_host)
    return http_host not in ("0.0.0.0", "::")


def job_url(page: str, job_id: str) -> str:
    """Empty if `page` is."""
    return page and f"{page}#/jobs/{job_id}"
