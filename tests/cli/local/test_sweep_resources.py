import pytest

from quadriga.cli.local.service import LocalDevices
from quadriga.cli.local.sweep_resources import fit_sweep
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import most_devices, parse_spec

JOB = {"task": "task.py:build", "steps": 100, "batch_size": 24}
FINE_TUNE = {"task": "lm", "args": {"data": "data.txt", "pretrained": "org/model"}}
EIGHT = LocalDevices("cpu", 1, 8, are_chosen=False)


def fitted(keys, trials=16, parameters=None, devices=EIGHT, **sweep):
    """Each trial's devices and microbatch size, and how many may run at once."""
    sweep["parameters"] = parameters or {"seed": list(range(trials))}
    spec = fit_sweep(parse_spec(JOB | keys | {"sweep": sweep}), devices)
    return most_devices(spec), spec.microbatch_size, spec.sweep.max_running


@pytest.mark.parametrize(
    ("keys", "trials", "expected"),
    [
        ({}, 16, (1, 3, None)),
        ({}, 4, (2, 3, None)),
        ({}, 3, (2, 3, None)),
        ({}, 1, (8, None, None)),
        ({"batch_size": 6}, 2, (3, 1, None)),
        ({"batch_size": 11}, 2, (1, None, None)),
        ({"microbatch_size": 12}, 2, (2, 12, None)),
        ({"resources": {"devices": 1}}, 2, (1, None, None)),
        ({"parallelism": {"tensor": 2}}, 16, (2, 6, None)),
        ({"parallelism": {"strategy": "fsdp"}}, 16, (8, None, 1)),
        ({"parallelism": {"strategy": "fsdp"}, "batch_size": 4}, 16, (4, None, 2)),
    ],
)
def test_trials_fill_the_devices_with_the_microbatches_of_the_job_alone(keys, trials, expected):
    assert fitted(keys, trials) == expected


def test_a_sweep_that_runs_few_at_once_gives_each_more_devices():
    assert fitted({}, max_running=2) == (4, 3, 2)


def test_swept_batch_sizes_get_devices_that_divide_them_all():
    assert fitted({}, parameters={"batch_size": [8, 6]}) == (2, None, 4)


def test_swept_batch_sizes_keep_the_devices_that_decide_their_microbatches():
    sizes = {"batch_size": [16, 32], "seed": list(range(8))}
    assert fitted({}, parameters=sizes) == (8, None, 1)
    assert fitted({"microbatch_size": 2}, parameters=sizes) == (1, 2, None)


def test_fine_tunes_on_a_cpu_take_turns_unless_the_user_says_otherwise():
    assert fitted(FINE_TUNE) == (1, None, 1)
    assert fitted(FINE_TUNE, max_running=3) == (1, None, 3)
    assert fitted(FINE_TUNE, devices=LocalDevices("gpu", 1, 8)) == (1, 3, None)


def test_a_sweep_with_a_trial_that_could_never_start_is_refused():
    with pytest.raises(InputError, match="needs 12 devices"):
        fitted({}, parameters={"resources.devices": [1, 12]})
