"""Puts an agent together and runs it. `quadriga worker` passes its options as one JSON object."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import time

from quadriga.agent.agent import Agent
from quadriga.agent.attempts.attempt import WorkerContext
from quadriga.agent.attempts.bundles import BundleCache
from quadriga.agent.attempts.environment import base_environment
from quadriga.agent.attempts.spare import SpareTrainer
from quadriga.agent.confinement.support import TURNED_OFF, Support, find_support
from quadriga.agent.coordinator_client import CoordinatorClient, ReplacedError
from quadriga.agent.host.addresses import reachable_host
from quadriga.agent.host.devices import Devices, find_devices, jax_version, tpu_slice
from quadriga.agent.host.health import HostHealth
from quadriga.agent.host.home import WorkerHome, open_home
from quadriga.agent.monitoring.exporter import start_exporter
from quadriga.agent.processes.spawner import Spawner
from quadriga.agent.settings import Settings
from quadriga.v1.worker_pb2 import WorkerInfo
from quadriga.wire.errors import InputError
from quadriga.wire.parent import Parent
from quadriga.wire.security.credentials import TOKEN_VARIABLE
from quadriga.wire.security.scrubbing import Scrubber
from quadriga.wire.transport.channels import join_address

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger("quadriga.agent")


def main(options_json: str) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))  # No trainer runs yet, so none must save.
    parent, status = Parent(), 0
    try:
        settings = Settings(os.environ, **json.loads(options_json))
        with open_home(settings.home, settings.id) as home:
            devices = find_devices(settings.cpu_devices, os.environ)
            asyncio.run(_serve(settings, home, devices, parent))
    except* InputError as errors:
        print(errors.exceptions[0], file=sys.stderr)
        parent.send(error=str(errors.exceptions[0]))
        status = 2
    except* ReplacedError:
        print(
            "A newer agent has taken this worker's id, so this one killed its trainers and left. "
            "Give each worker its own --id and --home.",
            file=sys.stderr,
        )
        status = 1
    return status


async def _serve(settings: Settings, home: WorkerHome, devices: Devices, parent: Parent) -> None:
    support = _confinement(settings)
    info = WorkerInfo(
        id=home.worker_id,
        incarnation=time.time_ns() // 1000,
        hostname=socket.gethostname(),
        platform=devices.platform,
        device_kind=devices.kind,
        device_count=devices.count,
        jax_version=jax_version(),
        labels=settings.labels,
        secrets=sorted(settings.secrets),
        slice=tpu_slice(os.environ) if devices.platform == "tpu" else None,
        confines=bool(support.abi),
        confinement_gap=support.gap,
    )
    environ = base_environment(os.environ, settings.secrets, devices.platform)
    credentials = settings.credentials
    client = CoordinatorClient(settings.coordinators, credentials, insecure=settings.insecure)
    spawner = Spawner(settings.trainer_command, environ, confines=info.confines)
    health = HostHealth(settings.home, spawner, lambda: client.report_soon(is_urgent=True))
    worker = WorkerContext(
        settings=settings,
        devices=devices,
        environ=environ,
        scratch=home.scratch,
        bundles=BundleCache(home.bundles, lambda: client.address, credentials),
        spare=SpareTrainer(spawner, health),
        health=health,
        confinement=support,
        coordinator=lambda: client.address,
    )
    secrets = [*settings.secrets.values(), credentials.token, os.environ.get(TOKEN_VARIABLE, "")]
    agent = Agent(info, worker, client, Scrubber(secrets))
    try:
        if settings.http:
            port = start_exporter(agent, *settings.http)
            name = await reachable_host(settings.http[0], settings.host, settings.coordinators)
            info.http_address = join_address(name, port)
        _stop_when_asked(agent, parent)
        _report_ready(info, settings, parent)
        await agent.run()
    finally:
        await spawner.close()
        await client.close()


def _confinement(settings: Settings) -> Support:
    if not settings.security:
        return Support()
    if settings.unconfined:
        log.info("%s", TURNED_OFF.gap)
        return TURNED_OFF
    used = [settings.home, settings.compile_cache, *settings.readable, *settings.writable]
    support = find_support(used)
    if support.gap:
        log.warning("%s See the trust model in docs/operator/security.md.", support.gap)
    return support


def _stop_when_asked(agent: Agent, parent: Parent) -> None:
    loop = asyncio.get_running_loop()

    def on_signal(number: int) -> None:
        if not agent.is_draining:
            log.info("Leaving once the trainers have saved. A second signal kills them.")
            agent.drain()
        # Slurm repeats SIGTERM at a time limit, and sends SIGKILL when it means that.
        elif number != signal.SIGTERM or "SLURM_JOB_ID" not in os.environ:
            agent.abort()

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal, number)
    parent.watch(lambda: loop.call_soon_threadsafe(agent.abort))


def _report_ready(info: WorkerInfo, settings: Settings, parent: Parent) -> None:
    log.info("Worker %s offers %d x %s", info.id, info.device_count, info.device_kind)
    summary = {"id": info.id, "platform": info.platform, "devices": info.device_count}
    summary["http"] = info.http_address or None
    parent.send(result=summary | {"kind": info.device_kind})
    if settings.print_json:
        print(json.dumps(summary), flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
