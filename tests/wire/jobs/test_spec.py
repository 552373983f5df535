import pytest

from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import most_devices_that_divide, parse_spec, spec_to_dict


def spec_with(**keys):
    return parse_spec({"task": "lm", "steps": 100, "batch_size": 12} | keys)


def test_the_schedule_keeps_its_first_length_when_a_job_is_extended():
    extended = parse_spec(spec_to_dict(spec_with()) | {"steps": 500})
    assert (extended.steps, extended.optimizer.schedule_steps) == (500, 100)


def test_an_error_about_the_batch_offers_sizes_that_work():
    with pytest.raises(InputError) as error:
        spec_with(batch_size=10, microbatch_size=4)
    assert str(error.value) == (
        "batch_size 10 is not a multiple of microbatch_size 4. Use 8 or 12, or a microbatch_size "
        "of 1, 2, 5 or 10."
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": "task.py"}, "task is 'task.py'"),
        ({"parallelism": {"strategy": "fsdp"}, "deterministic": True}, "does not go with fsdp"),
        ({"parallelism": {"strategy": "pmap", "tensor": 2}}, "not pmap"),
        ({"parallelism": {"within_host": True}}, "is for the strategy fsdp"),
        ({"parallelism": {"tensor": 2}, "resources": {"devices": 3}}, "tensor 2. Use 2 or 4"),
        ({"parallelism": {"tensor": 2}, "resources": {"devices": 10}}, "5 groups of 2 devices"),
        ({"name": "two\nlines"}, "name must be one line"),
        ({"name": "x" * 201}, "name must be one line"),
        ({"env": {"A=B": "c"}}, "env has 'A=B'"),
        ({"secrets": ["my token"]}, "secrets has 'my token'"),
        ({"steps": 2**31}, "steps is 2147483648"),
        ({"resources": {"devices": 5}}, "does not divide among 5 devices. Use 10 or 15"),
        ({"resources": {"devices": 2, "max_devices": 4}}, "not both"),
        ({"resources": {"min_devices": 2}}, "needs resources.max_devices"),
        ({"resources": {"min_devices": 4, "max_devices": 2}}, "4 is above max_devices 2"),
        ({"optimizer": {"momentum": 0.9}}, "set optimizer.b1"),
        ({"optimizer": {"adam_learning_rate": 0.1}}, "is for muon"),
        ({"checkpoint": {"best": "loss"}}, "such as 'eval/loss'"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError) as error:
        spec_with(**keys)
    assert message in str(error.value)


def test_a_name_may_be_in_any_script():
    name = "実験\N{IDEOGRAPHIC SPACE}👩\N{ZERO WIDTH JOINER}🔬"
    assert spec_with(name=name).name == name


def test_a_microbatch_size_frees_the_batch_from_dividing_among_the_devices():
    assert spec_with(microbatch_size=3, resources={"devices": 5}).resources.most == 5


@pytest.mark.parametrize(
    ("microbatch_size", "available", "devices"), [(None, 8, 6), (None, 1, 1), (3, 8, 4), (12, 8, 1)]
)
def test_the_most_devices_that_divide_leave_none_idle(microbatch_size, available, devices):
    assert (
        most_devices_that_divide(spec_with(microbatch_size=microbatch_size), available) == devices
    )
