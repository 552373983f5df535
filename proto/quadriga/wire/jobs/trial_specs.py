"""Makes a trial's job from its sweep's, and checks beforehand that the trials will be valid."""

import dataclasses
import itertools
import json
from collections.abc import Iterator

from quadriga.wire.errors import InputError
from quadriga.wire.jobs.schema import with_value
from quadriga.wire.jobs.spec import JobSpec, parse_spec, spec_to_dict
from quadriga.wire.jobs.sweep_spec import Parameters, SweepSpec

# With more combinations than this, each value is checked once, and not with every other.
MAX_COMBINATIONS = 256


def trial_spec(spec: JobSpec, parameters: Parameters) -> JobSpec:
    """Returns the job with these parameters, and without its sweep. Raises InputError."""
    return _varied(spec_to_dict(dataclasses.replace(spec, sweep=None)), parameters)


def probes(sweep: SweepSpec) -> list[Parameters]:
    """Returns few settings that between them have every choice and both ends of each range."""
    samples = {key: dimension.samples for key, dimension in sweep.space.items()}
    return [
        {key: values[min(index, len(values) - 1)] for key, values in samples.items()}
        for index in range(max(map(len, samples.values())))
    ]


def check_trials(spec: JobSpec) -> None:
    """Raises InputError if a choice, or a corner of the ranges, does not make a valid job."""
    if not spec.sweep:
        return
    # No rule looks into `args`, which may be large.
    keys = spec_to_dict(dataclasses.replace(spec, sweep=None, args={}))
    for key in spec.sweep.parameters:
        if key.startswith("args."):
            with_value({"args": spec.args}, tuple(key.split(".")), None)
    for parameters in _corners(spec.sweep):
        try:
            _varied(keys, parameters)
        except InputError as error:
            values = ", ".join(f"{key}={json.dumps(value)}" for key, value in parameters.items())
            raise InputError(f"sweep.parameters gives a trial {values}: {error}") from None


def _corners(sweep: SweepSpec) -> Iterator[Parameters]:
    ruled = {key: raw for key, raw in sweep.parameters.items() if not key.startswith("args.")}
    if not ruled:
        return
    sweep = dataclasses.replace(sweep, parameters=ruled)
    yield from probes(sweep)
    combinations = itertools.product(*(dimension.samples for dimension in sweep.space.values()))
    for values in itertools.islice(combinations, MAX_COMBINATIONS):
        yield dict(zip(ruled, values, strict=True))


def _varied(keys: object, parameters: Parameters) -> JobSpec:
    for key, value in parameters.items():
        keys = with_value(keys, tuple(key.split(".")), value)
    return parse_spec(keys)
