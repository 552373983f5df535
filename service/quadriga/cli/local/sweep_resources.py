"""Shares the local devices among a sweep's trials."""

import dataclasses
import math
import re
import uuid
from collections.abc import Collection
from operator import attrgetter

from quadriga.cli.local.resources import fit, takes_one
from quadriga.cli.local.service import LocalDevices
from quadriga.client import SweepSummary
from quadriga.wire.jobs.spec import JobSpec
from quadriga.wire.jobs.trial_specs import probes, trial_spec

# A sweep's request id has a letter for each group of keys that `run` chose, and not the user.
_CHOSEN_KEYS = {
    "d": ("resources.min_devices", "resources.max_devices"),
    "m": ("microbatch_size",),
    "r": ("sweep.max_running",),
    "w": ("resources.devices",),
}
_REQUEST_ID = re.compile(r"run\+sweep([dmrw]*)-\w+")


def fit_sweep(spec: JobSpec, devices: LocalDevices, *, accumulates: bool = True) -> JobSpec:
    """Sizes the trials so that they fill the devices. Raises InputError if one could never run.

    A trial has the microbatches that `run` would give the same job alone, and accumulates them
    on its fewer devices. So it has that job's result, and needs no more memory on a device.
    Unless it `accumulates`, it has that job's devices.
    """
    sweep = spec.sweep
    assert sweep
    trials = [trial_spec(spec, parameters) for parameters in probes(sweep)]
    alone = math.gcd(*(fit(trial, devices).most for trial in trials))
    total, tensor = devices.total, spec.parallelism.tensor
    at_once = sweep.max_running
    if any(takes_one(trial, devices) for trial in trials):
        at_once = at_once or 1
    if not spec.resources.is_sized and not _varies(
        sweep.parameters, "resources", "parallelism.tensor"
    ):
        share = total // min(sweep.total, at_once or total)
        may_not_fit = any(trial.parallelism.strategy == "fsdp" for trial in trials)
        # One microbatch size cannot serve several batch sizes, so it has to follow the devices.
        follows_devices = _varies(sweep.parameters, "batch_size") and not all(
            trial.microbatch_size for trial in trials
        )
        if may_not_fit or follows_devices or not accumulates:
            share, at_once = alone, at_once or total // alone
        each = max(n for n in range(tensor, max(share, tensor) + 1, tensor) if alone % n == 0)
        if not accumulates:
            spec = dataclasses.replace(
                spec, resources=dataclasses.replace(spec.resources, devices=each)
            )
        elif each > tensor:
            # A range, so that the sweep can be continued on a smaller machine.
            resources = dataclasses.replace(spec.resources, min_devices=tensor, max_devices=each)
            spec = dataclasses.replace(spec, resources=resources)
        if each < alone and not _varies(sweep.parameters, "batch_size", "microbatch_size"):
            size = spec.microbatch_size or spec.batch_size // (alone // tensor)
            spec = dataclasses.replace(spec, microbatch_size=size)
    return dataclasses.replace(spec, sweep=dataclasses.replace(sweep, max_running=at_once))


def cannot_accumulate(sweep: SweepSummary) -> bool:
    """Whether a trial's loss has refused the microbatches or the range of devices from `run`."""
    chosen = {*(chosen_keys(sweep.request_id) or ())}
    has_refused = any("calls a collective" in (trial.reason or "") for trial in sweep.trials)
    return has_refused and bool(chosen & {"microbatch_size", "resources.max_devices"})


def microbatch_size_alone(spec: JobSpec, devices: LocalDevices) -> int:
    """That which `run` gives a job that is no trial."""
    replicas = fit(spec, devices).most // spec.parallelism.tensor
    return spec.microbatch_size or spec.batch_size // max(replicas, 1)


def new_request_id(asked: JobSpec, fitted: JobSpec) -> str:
    def differs(key: str) -> bool:
        return bool(attrgetter(key)(asked) != attrgetter(key)(fitted))

    letters = (letter for letter, keys in _CHOSEN_KEYS.items() if any(map(differs, keys)))
    return f"run+sweep{''.join(letters)}-{uuid.uuid4().hex}"


def chosen_keys(request_id: str) -> list[str] | None:
    """Returns the keys that `run` chose for a sweep, or None if `run` did not start it."""
    found = _REQUEST_ID.fullmatch(request_id)
    return [key for letter in found[1] for key in _CHOSEN_KEYS[letter]] if found else None


def _varies(swept: Collection[str], *keys: str) -> bool:
    """A swept key may also be a section that holds one of `keys`, or lie within one."""
    pairs = ((f"{one}.", f"{other}.") for one in swept for other in keys)
    return any(one.startswith(other) or other.startswith(one) for one, other in pairs)
