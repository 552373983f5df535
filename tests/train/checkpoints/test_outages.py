"""Storage that comes and goes. Nothing is lost to it, and no job starts over."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest

from quadriga.train import load_params
from quadriga.train.checkpoints import claims, parts, saver
from quadriga.train.checkpoints.format import MANIFEST
from quadriga.train.checkpoints.index import INDEX
from quadriga.train.checkpoints.loading import open_weights
from quadriga.train.checkpoints.parts import UnreadableCheckpointError
from quadriga.train.checkpoints.policy import CheckpointId
from quadriga.train.checkpoints.reading import read_whole
from quadriga.train.checkpoints.store import StorageError
from quadriga.train.core.errors import TrainingError
from quadriga.wire import mounts
from quadriga.wire.errors import InputError
from quadriga.wire.storage import files_in
from tests.support.infrastructure.mount import Mount
from tests.support.training.checkpoints import begin, placed, save, steps_in
from tests.support.training.small_tasks import offset_task, train

KEYS = {"keep": 2, "best": "eval/loss"}
NEWEST = CheckpointId(attempt=1, step=3)


@pytest.fixture(scope="module")
def three_saves(tmp_path_factory):
    """Of which the first is the best."""
    folder = tmp_path_factory.mktemp("job")
    store, _, _ = begin(folder, 1, **KEYS)
    for step in (1, 2, 3):
        save(store, step, loss=step)
    return folder


@pytest.fixture
def job(three_saves, tmp_path):
    return shutil.copytree(three_saves, tmp_path / "job")


def stored_bytes(job):
    files = files_in(job).items()
    return {name: path.read_bytes() for name, path in files if not name.startswith("attempts/")}


@contextlib.contextmanager
def away(paths):
    contents = {path: path.read_bytes() for path in paths}
    assert contents
    for path in contents:
        path.unlink()
    yield
    for path, data in contents.items():
        path.write_bytes(data)


def test_any_file_of_the_newest_that_is_away_is_waited_for_and_nothing_is_changed(job):
    before, attempts = stored_bytes(job), itertools.count(2)
    for file in files_in(job / NEWEST.name).values():
        with away([file]):
            with pytest.raises(UnreadableCheckpointError, match=file.name):
                begin(job, next(attempts))
            with pytest.raises(InputError, match="is missing"):
                load_params(job)
        assert stored_bytes(job) == before
    assert begin(job, next(attempts))[1:] == (3, [])


@pytest.mark.parametrize("has_index", [True, False])
def test_a_job_whose_manifests_are_all_away_does_not_start_over(job, has_index):
    if not has_index:
        (job / INDEX).unlink()
    with away(job.glob(f"*/{MANIFEST}")):
        with pytest.raises(UnreadableCheckpointError):
            begin(job, 2, NEWEST)
        with pytest.raises(StorageError, match="is missing"):
            train(offset_task({"x": np.ones(8)}), checkpoints=job)
    assert begin(job, 4)[1:] == (3, [])


def test_a_job_whose_checkpoints_are_all_damaged_fails_until_a_copy_is_back(job, three_saves):
    for manifest in job.glob(f"*/{MANIFEST}"):
        manifest.write_text("{")
    before = stored_bytes(job)
    with pytest.raises(TrainingError, match=r"No checkpoint .* is sound.*--start-over"):
        begin(job, 2)
    assert stored_bytes(job) == before
    shutil.copy(three_saves / NEWEST.name / MANIFEST, job / NEWEST.name)
    assert begin(job, 3)[1] == 3


def test_removing_the_newest_goes_back_to_the_one_before_but_never_to_the_start(job):
    shutil.rmtree(job / NEWEST.name)
    with pytest.raises(InputError, match="give its own path"):
        load_params(job)
    assert begin(job, 2, NEWEST)[1:] == (2, [3])
    for folder in job.glob("step-*"):
        shutil.rmtree(folder)
    with pytest.raises(StorageError, match="had checkpoints"):
        begin(job, 3)


def test_an_older_checkpoint_is_pruned_only_once_it_can_be_read(job):
    with away(job.glob(f"step-00000001-*/{MANIFEST}")):
        with pytest.raises(UnreadableCheckpointError):  # It may be the best.
            begin(job, 2, **KEYS)
        store, _, _ = begin(job, 3, keep=1)
        save(store, 4)
        assert steps_in(job) == [1, 4]
    save(store, 5)
    assert steps_in(job) == [5]


def test_a_report_of_a_checkpoint_that_has_since_been_pruned_is_no_loss(job):
    save(begin(job, 2, keep=1)[0], 4)
    (job / NEWEST.name).mkdir()  # As a removal that was killed leaves it.
    store, step, damaged = begin(job, 3, NEWEST, **KEYS)
    save(store, 5)
    assert (step, damaged, steps_in(job)) == (4, [], [4, 5])


def outlive(outage, three_saves, folder):
    """An attempt restores, saves and prunes. Returns how many file operations it made."""
    mount = Mount(folder)
    shutil.copytree(three_saves, mount.storage / "job")
    job, saved = mount.path / "job", 3
    with mount.away_during(outage) as seen, contextlib.suppress(OSError, StorageError):
        store, step, damaged = begin(job, 2, NEWEST, **KEYS)
        assert (step, damaged) == (3, []), outage
        save(store, 4, loss=4, prunes=False)
        saved = 4
        store.prune()
    store, step, damaged = begin(job, 3, NEWEST, **KEYS)
    assert step >= saved and not damaged, outage
    assert read_whole(open_weights(store.best.folder.url)["w"])[0] == 1, outage
    assert read_whole(open_weights(job / NEWEST.name)["w"])[0] == 3, outage
    assert not list(mount.beneath.rglob(MANIFEST)), outage
    return len(seen)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 7, 1000])
def test_the_mount_may_leave_at_any_moment_of_restoring_saving_and_pruning(
    three_saves, tmp_path, length
):
    for start in itertools.count():
        if outlive(range(start, start + length), three_saves, tmp_path / str(start)) <= start:
            break
    assert start > 50


def test_a_write_that_loses_its_data_files_to_the_disk_beneath_is_no_checkpoint(job, monkeypatch):
    save_part = parts.ocp.Checkpointer.save

    def losing(checkpointer, path, tree):
        save_part(checkpointer, path, tree)
        max(files_in(path).values(), key=lambda file: file.stat().st_size).unlink()

    monkeypatch.setattr(parts.ocp.Checkpointer, "save", losing)
    with pytest.raises(OSError):
        save(begin(job, 2)[0], 4, model={"w": placed(np.arange(10_000.0, dtype=np.float32))})
    assert steps_in(job) == [1, 2, 3]


def test_storage_that_leaves_in_the_middle_of_a_read_gives_an_error_and_no_zeros(tmp_path):
    mount = Mount(tmp_path)
    model = {"zeros": placed(np.zeros(10_000, "f")), "ones": placed(np.ones(10_000, "f"))}
    weights = open_weights(save(begin(mount.path, 1)[0], 1, model=model))
    assert not read_whole(weights["zeros"]).any()
    mount.unmount()
    with pytest.raises(OSError) as raised:
        read_whole(weights["ones"])
    assert "[tensorstore_spec=" in str(raised.value.__cause__)
    assert "[tensorstore_spec=" not in str(raised.value)


def test_a_job_whose_mount_leaves_during_training_does_not_succeed(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "LAST_SAVE_PAUSES_SECONDS", ())
    mount = Mount(tmp_path)

    def data(step, indices, model):
        if step == 3:
            mount.unmount()
        return {"x": np.ones(len(indices))}

    with pytest.raises(StorageError, match="still mounted"):
        train(offset_task(data), checkpoints=mount.path / "job", checkpoint={"every": 3})
    assert not list(mount.beneath.iterdir())


def test_an_attempt_that_began_beneath_the_mount_leaves_the_real_checkpoints_alone(job, tmp_path):
    mount = Mount(tmp_path / "site")
    shutil.copytree(job, mount.storage / "job")
    mount.unmount()
    store, _, _ = begin(mount.path / "job", 1, keep=1)
    mount.mount()
    with pytest.raises(claims.StorageAwayError):
        save(store, 3)
    assert stored_bytes(mount.storage / "job") == stored_bytes(job)


def test_a_new_job_does_not_begin_on_a_mount_point_that_is_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    mounts.FSTAB.write_text(
        f"# disks\n/dev/a / ext4 defaults 0 1\n/dev/b none swap sw\n"
        f"nas:/runs {tmp_path}/nas nfs rw 0 0\n/dev/c {tmp_path}/stick vfat user,noauto\n"
    )
    mounts.check_mounted(tmp_path / "stick/job")
    with pytest.raises(OSError, match="nothing is mounted"):
        begin(tmp_path / "nas/job", 1)
    assert not (tmp_path / "nas").exists()
