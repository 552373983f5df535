import pytest

from quadriga.train import fit
from quadriga.wire.errors import InputError
from tests.support.training import tiny_task


def test_fit_refuses_a_sweep_rather_than_train_one_job_of_it():
    with pytest.raises(InputError, match="fit trains one job"):
        fit(tiny_task.build(), steps=1, batch_size=4, sweep={"parameters": {"seed": [1, 2]}})
