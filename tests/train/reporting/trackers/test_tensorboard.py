import shutil
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from quadriga.train.core.storage import Folder
from quadriga.train.reporting.history import StepRecord
from quadriga.train.reporting.trackers.tensorboard import TensorBoardWriter
from tests.support.training.small_tasks import column, offset_task, train


def scalars_in(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def assert_shows_the_history(folder, result):
    names = result.metrics.keys() - {"step", "time"}
    history = {n: [(step, np.float32(v)) for step, v in column(result, n).items()] for n in names}
    assert scalars_in(folder / "tensorboard") == history


def test_tensorboard_reads_the_history_also_after_a_rollback(tmp_path):
    checkpoint = {"every": 4, "allow_changed_data": True}
    keys = {"tensorboard": True, "checkpoints": tmp_path, "checkpoint": checkpoint}
    ones, twos = {"x": np.ones(8)}, {"x": np.full(8, 2.0)}
    first = train(offset_task(ones, eval_data=ones), steps=7, eval_every=2, **keys)
    assert_shows_the_history(tmp_path, first)

    shutil.rmtree(first.checkpoint)
    second = train(offset_task(twos, eval_data=ones), steps=6, eval_every=2, **keys)
    assert list(column(second, "grad_norm").values()) == pytest.approx([1, 1, 1, 1, 2, 2])
    assert_shows_the_history(tmp_path, second)


def test_attempts_within_one_second_do_not_overwrite_each_other(tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    for step in (1, 2, 3):
        writer = TensorBoardWriter(Folder.at(tmp_path), attempt=step + 7, restored_step=step - 1)
        writer.on_steps([StepRecord(step, now, {"loss": step})])
        writer.close()
    assert scalars_in(tmp_path) == {"loss": [(1, 1), (2, 2), (3, 3)]}


def test_steps_that_could_not_be_written_follow_when_the_storage_is_back(tmp_path):
    writer = TensorBoardWriter(Folder.at(tmp_path / "job") / "board", attempt=1, restored_step=0)
    writer.on_steps([StepRecord(1, 10.0, {"loss": 1})])
    assert not (tmp_path / "job").exists()
    (tmp_path / "job").mkdir()
    writer.on_steps([StepRecord(2, 20.0, {"loss": 2})])
    writer.close()
    assert scalars_in(tmp_path / "job/board") == {"loss": [(1, 1), (2, 2)]}
