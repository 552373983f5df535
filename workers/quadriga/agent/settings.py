"""The agent's settings. Each is an option of `quadriga worker`; see docs/operator/workers.md."""

import math
import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from quadriga.agent.security import parse_security
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CREDENTIAL_VARIABLES, NO_CREDENTIALS
from quadriga.wire.transport.channels import parse_addresses, split_address

LAUNCHER = (sys.executable, "-P", "-m", "quadriga.agent.processes.launcher")
TRAINER_COMMAND = (*LAUNCHER, "quadriga.train.run.process")
MAX_CPU_DEVICES = 1024


class Settings:
    """Checks and holds the command's options. Raises InputError."""

    def __init__(
        self,
        environ: Mapping[str, str],
        *,
        coordinator: str,
        home: str,
        grace_seconds: float,
        credentials: str | None = None,
        insecure: bool = False,
        id: str | None = None,
        cpu_devices: int | None = None,
        labels: Sequence[str] = (),
        secrets: Sequence[str] = (),
        compile_cache: str | None = None,
        host: str | None = None,
        http: str | None = None,
        unconfined: bool = False,
        readable: Sequence[str] = (),
        writable: Sequence[str] = (),
        hide: Sequence[str] = (),
        keep_spare: bool = True,
        print_json: bool = False,
        trainer_command: Sequence[str] = TRAINER_COMMAND,
    ) -> None:
        if id is not None and not re.fullmatch(r"\w[\w.-]{0,99}", id, re.ASCII):
            raise InputError(f"--id is {id!r}. Use 1 to 100 letters, digits, dots and dashes.")
        if cpu_devices is not None and not 1 <= cpu_devices <= MAX_CPU_DEVICES:
            raise InputError(f"--cpu-devices is {cpu_devices}. Use 1 to {MAX_CPU_DEVICES}.")
        if not 0 <= grace_seconds < math.inf:
            raise InputError(f"--grace-seconds is {grace_seconds}. Use 0 or more.")
        self.coordinators = parse_addresses(coordinator)
        self.home = Path(home).expanduser().resolve()
        self.id = id
        self.cpu_devices = cpu_devices
        self.labels = dict(_parse_label(label) for label in labels)
        self.secrets = {name: _read_secret(name, environ) for name in secrets}
        cache = Path(compile_cache or self.home / "compile-cache")
        self.compile_cache = cache.expanduser().resolve()
        self.host = _check_host(host) if host else None
        self.http = split_address(http) if http else None
        self.keep_spare = keep_spare
        self.grace_seconds = grace_seconds
        self.print_json = print_json
        self.trainer_command = trainer_command
        self.insecure = insecure
        addresses = filter(None, [*self.coordinators, http])
        self.security = parse_security(credentials, insecure, addresses, environ)
        self.credentials = self.security.credentials if self.security else NO_CREDENTIALS
        if (readable or writable or hide) and (unconfined or not self.security):
            raise InputError(
                "--readable, --writable and --hide apply to confined jobs. They need "
                "--credentials, and no --unconfined."
            )
        self.unconfined = unconfined
        self.readable = [_existing("--readable", path) for path in readable]
        self.writable = [_existing("--writable", path) for path in writable]
        self.hidden = [self.home, self.compile_cache, *(_existing("--hide", path) for path in hide)]
        if self.security:
            folder = self.security.certificate.folder
            self.hidden += [folder, *folder.iterdir()]  # Its files may be links to other places.


def _existing(option: str, text: str) -> Path:
    path = Path(text).expanduser()
    if not (text and os.path.exists(path)):  # noqa: PTH110
        raise InputError(f"{option} is {text!r}, which does not exist. Create or mount it first.")
    return path.resolve()


def _parse_label(label: str) -> tuple[str, str]:
    key, equals, value = label.partition("=")
    if not (key and equals and label.isprintable()):
        raise InputError(f"--label is {label!r}. Use KEY=VALUE, as in zone=east.")
    return key, value


def _read_secret(name: str, environ: Mapping[str, str]) -> str:
    if "=" in name:
        variable = name.partition("=")[0]
        raise InputError(f"--secret takes only a name. Export {variable}, then pass its name.")
    if name in CREDENTIAL_VARIABLES:
        raise InputError(f"--secret {name} would let jobs pose as this worker. Drop it.")
    if not environ.get(name):
        raise InputError(f"--secret {name} is not set in this environment. Export it first.")
    return environ[name]


def _check_host(host: str) -> str:
    # A name is not resolved here: a pod's own may appear in DNS only once the pod is ready.
    host = host.strip("[]")
    if host in ("0.0.0.0", "::") or not (re.fullmatch(r"[\w.-]+", host) or _is_ipv6(host)):
        raise InputError(
            f"--host is {host!r}. Give the name or address, without a port, at which other "
            "workers reach this one."
        )
    return host


def _is_ipv6(host: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET6, host)
    except OSError:
        return False
    return True
