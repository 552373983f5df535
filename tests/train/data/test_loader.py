import time

import numpy as np
import pytest

from quadriga.train import TaskError
from quadriga.train.data.loader import lay_out
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.prefetch import prefetch
from tests.support.training.small_tasks import column, offset_task, train


def test_the_wait_for_a_slow_read_is_reported_at_its_step():
    # Taking the model turns prefetching off, so the devices wait for all of the read.
    def data(step, indices, model):
        time.sleep(0.2 * (step == 3))
        return {"x": np.ones(len(indices))}

    assert column(train(offset_task(data)), "data_wait_seconds")[3] >= 0.2


def test_a_read_that_fails_ahead_of_time_raises_the_users_own_error():
    def data(step, indices):
        if step == 4:
            raise LookupError("no such shard")
        return {"x": np.ones(len(indices))}

    with pytest.raises(LookupError, match="no such shard"):
        train(offset_task(data), steps=6)


def test_prefetching_is_bounded():
    items = iter(range(1000))
    futures = prefetch(lambda item: item, items, threads=4)
    assert next(futures).result() == 0
    futures.close()
    assert next(items) <= 8


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (np.zeros((2, 3), np.int32), np.zeros((2, 4), np.int32)),
        (np.zeros(2, np.int32), np.full(2, 0.5, np.float32)),
        (np.zeros(2, np.int8), np.full(2, 300, np.int32)),
        (np.zeros(2, np.float32), np.full(2, 2**24 + 1, np.int32)),
        (np.zeros(2, np.float16), np.full(2, 1e5, np.float32)),
    ],
    ids=["longer", "fractions", "wider", "rounded ids", "overflow"],
)
def test_a_batch_that_does_not_fit_the_compiled_step_is_refused_and_not_cut(first, later):
    with pytest.raises(TaskError, match="The field 'x' of step 9 is"):
        lay_out([{"x": later}], {"x": first}, 1, 1, "step 9")


def test_whole_numbers_may_turn_up_in_a_field_of_floats():
    rows = lay_out([{"x": np.int32([1, 2])}], {"x": np.zeros(2, np.float32)}, 1, 1, "step 9")
    np.testing.assert_array_equal(rows["x"], np.float32([[[1, 2]]]), strict=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_hosts_take_equal_shares_and_each_microbatch_once(deterministic):
    for microbatches in range(1, 20):
        microbatching = Microbatching(2, microbatches, 6, deterministic)
        hosts = [microbatching.on_devices(range(first, first + 2)) for first in (0, 2, 4)]
        assert len({len(host) for host in hosts}) == 1
        assert [i for host in hosts for i in host if i < microbatches] == list(range(microbatches))
