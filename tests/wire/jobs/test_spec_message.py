import dataclasses
from pathlib import Path

import pytest

from quadriga.v1 import spec_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import EarlyStoppingSpec, JobSpec, parse_spec
from quadriga.wire.jobs.spec_message import spec_from_message, spec_to_message
from quadriga.wire.jobs.sweep_spec import SweepSpec

REQUIRED = {"task": "lm", "steps": 10, "batch_size": 4}


def over_the_wire(spec):
    sent = spec_to_message(spec).SerializeToString()
    return spec_from_message(spec_pb2.JobSpec.FromString(sent))


def test_args_keep_their_types():
    args = {"layers": 4, "rate": 4.0, "big": 2**70, "on": True, "none": None, "deep": [{"a": "é"}]}
    assert repr(over_the_wire(parse_spec(REQUIRED | {"args": args})).args) == repr(args)


def test_a_zero_is_not_mistaken_for_a_default():
    zeros = {"diagnostics_every": 0, "retries": {"failures": 0}, "optimizer": {"b1": 0}}
    others = {"env": {"A": ""}, "freeze": ["a/*"], "resources": {"labels": {"zone": "b"}}}
    spec = parse_spec(REQUIRED | zeros | others)
    assert over_the_wire(spec) == spec


def test_the_message_has_exactly_the_keys_of_a_job_file():
    def keys(spec):
        return {
            name: keys(value) if dataclasses.is_dataclass(value) else None
            for name, value in vars(spec).items()
        }

    def fields(descriptor):
        return {
            field.name.removesuffix("_json"): fields(field.message_type)
            if field.message_type and not field.message_type.GetOptions().map_entry
            else None
            for field in descriptor.fields
        }

    assert fields(spec_pb2.JobSpec.DESCRIPTOR) == {"true_float32": None} | keys(
        JobSpec(**REQUIRED, early_stopping=EarlyStoppingSpec(), sweep=SweepSpec(parameters={}))
    )


def test_float32_travels_apart_from_the_unset_precision_that_the_first_release_called_so():
    for precision in (None, "float32", "bfloat16"):
        assert over_the_wire(parse_spec(REQUIRED | {"precision": precision})).precision == precision
    assert spec_from_message(spec_pb2.JobSpec(**REQUIRED, precision="float32")).precision is None


def test_a_bare_message_gets_the_defaults_and_the_rules_of_a_job_file():
    assert spec_from_message(spec_pb2.JobSpec(**REQUIRED)) == parse_spec(REQUIRED)
    with pytest.raises(InputError, match="'steps' is required"):
        spec_from_message(spec_pb2.JobSpec(task="lm", batch_size=4))


@pytest.mark.parametrize(
    ("args_json", "message"),
    [
        ("{layers: 4}", "args_json is not JSON"),
        ("[1]", "args must be a mapping"),
        ('{"a": ' + "[" * 500 + "]" * 500 + "}", "nested more than 32 deep"),
    ],
    ids=["not JSON", "no object", "too deep"],
)
def test_args_json_must_be_a_json_object(args_json, message):
    with pytest.raises(InputError, match=message):
        spec_from_message(spec_pb2.JobSpec(**REQUIRED, args_json=args_json))


def test_args_that_would_not_arrive_unchanged_are_refused():
    with pytest.raises(InputError, match=r"args\.data\[0\] is a \w*Path"):
        spec_to_message(parse_spec(REQUIRED | {"args": {"data": [Path("a")]}}))
