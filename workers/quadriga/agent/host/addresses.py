"""Chooses the addresses at which others reach this worker: its gang, and Prometheus."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Sequence

from quadriga.wire.transport.channels import join_address, split_address

RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


def choose_rendezvous(host: str | None, coordinator: str) -> str:
    """Picks a free port on `host`, or else on the interface that leads to the coordinator."""
    host = host or _local_address_towards(coordinator)
    family, address = _resolve(host, 0)
    with socket.socket(family) as placeholder:
        placeholder.bind(address)
        return join_address(host, placeholder.getsockname()[1])


async def reachable_host(bound: str, host: str | None, coordinators: Sequence[str]) -> str:
    """Returns the address at which other machines reach a server that is bound to `bound`.

    They cannot resolve a container's own name, so the default is the interface that leads to a
    coordinator. It waits for a route to one, since the worker has no work until then anyway.
    """
    if bound not in ("0.0.0.0", "::"):
        return bound
    tries = enumerate(itertools.cycle(coordinators))
    while not host:
        count, coordinator = next(tries)
        try:
            host = await asyncio.to_thread(_local_address_towards, coordinator)
        except OSError as error:
            if count < len(coordinators):
                log.warning("No route to %s (%s). Trying until there is one.", coordinator, error)
            await asyncio.sleep(RETRY_SECONDS)
    return host


def _local_address_towards(peer: str) -> str:
    family, address = _resolve(*split_address(peer))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # Only looks up the route; nothing is sent.
        return str(probe.getsockname()[0])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    # IPv4 first: "localhost" also resolves to ::1 in containers that have no IPv6.
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address
