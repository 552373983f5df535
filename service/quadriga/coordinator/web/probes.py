"""Pages for programs: health checks and Prometheus."""

import asyncio
import json
import time
from http import HTTPStatus

from prometheus_client import generate_latest

from quadriga.coordinator.monitoring.discovery import target_groups
from quadriga.coordinator.monitoring.exporter import scrape
from quadriga.coordinator.web.site import Site
from quadriga.wire.transport.http_server import PROMETHEUS_TEXT, Request, Response, text_response


def alive(site: Site, request: Request) -> Response:
    site.on_loop(asyncio.sleep(0))
    return text_response(HTTPStatus.OK, "ok")


def leading(site: Site, request: Request) -> Response:
    site.election.require_leader()
    return text_response(HTTPStatus.OK, "leading")


def metrics(site: Site, request: Request) -> Response:
    leader = site.election.leader
    samples = site.on_loop(scrape(leader.cluster if leader else None, time.time()))
    body = samples + generate_latest(site.timings.registry)
    return Response(HTTPStatus.OK, body, PROMETHEUS_TEXT)


def worker_targets(site: Site, request: Request) -> Response:
    """A standby gives the leader's list. After an error, Prometheus would keep its old one."""
    groups = target_groups(site.election.stored_workers())
    return Response(HTTPStatus.OK, json.dumps(groups).encode(), "application/json")
