"""Version 0.1.0 saved, and trained, the Python floats of an Equinox module."""

import shutil
from pathlib import Path

import pytest

from quadriga.train import TaskError, fit, load_params
from quadriga.train.checkpoints.loading import open_weights
from quadriga.train.models.layout import ModelLayout
from tests.released.equinox_checkpoint import make

NEXT_LOSS_IN_THE_RELEASE = 0.07459315657615662


@pytest.fixture
def folder(tmp_path):
    archive = Path(make.__file__).with_name("checkpoint.tar.gz")
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return tmp_path


def test_the_job_goes_on_as_it_would_have(folder):
    result = fit(make.TASK, steps=make.STEPS + 1, checkpoints=folder, **make.JOB)
    assert result.metrics["loss"] == pytest.approx(NEXT_LOSS_IN_THE_RELEASE, rel=1e-5)


def test_a_new_job_takes_its_weights_once_the_model_has_the_trained_number(folder):
    with pytest.raises(TaskError, match=r"trained with 0/temperature = 1\.8.* Python number 2\.0"):
        fit(make.TASK, steps=1, init_from=str(folder), **make.JOB)

    trained = float(load_params(folder)["0"]["temperature"])
    layout = ModelLayout(make.init(None, trained))
    assert layout.arrays_among(open_weights(folder), "").keys() == layout.dtypes.keys()
