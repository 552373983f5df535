"""Homes that are copied or moved, with their checkpoints inside them or elsewhere."""

import asyncio
import shutil
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from quadriga.client import Client, StateError
from quadriga.coordinator import relocation
from quadriga.coordinator.api import checkpoints, validation
from quadriga.coordinator.model.training import Checkpoint
from quadriga.coordinator.store.engine import create_engine, database_url
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.store.write_batch import batch_of
from quadriga.coordinator.store.writer import StoreWriter
from quadriga.v1 import job_pb2
from quadriga.v1.job_service_pb2 import SubmitJobRequest
from tests.support.files import write_files
from tests.support.infrastructure.s3 import running_s3
from tests.support.released_home import contents
from tests.support.service.coordinator_process import CoordinatorProcess
from tests.support.service.sweep_story import SweepStory
from tests.support.service.trainer_events import exited, started, steps
from tests.support.waiting import wait_until

NEWEST, BEST = "step-00000009-attempt-0001", "step-00000003-attempt-0001"


@contextmanager
def opened(home):
    engine = create_engine(database_url(None, home))
    with closing(StoreWriter.acquire(engine)) as writer:
        yield StoreReader(engine), writer
    engine.dispose()


def jobs_in(home):
    """Oldest first, as a coordinator that starts there finds them."""
    settings = SimpleNamespace(
        home=home, database=database_url(None, home), checkpoint_root=f"{home}/checkpoints"
    )
    with opened(home) as (reader, writer):
        relocation.adopt_home(settings, reader, writer)
        return sorted(reader.snapshot(0).jobs, key=lambda job: job.number)


@pytest.fixture(params=["this version", "the first release"])
def make_home(request, story, tmp_path):
    """One with a job that was killed in its second attempt, and one queued to start from that."""

    def make_home(root):
        home = tmp_path / "home"
        with opened(home) as (_, writer):
            writer.migrate()
            story.now = time.time()
            story.join("a")
            source = story.submit(2)
            story.train(source, 9)
            location = source.checkpoint_location = f"{root}/{source.id}"
            source.training.checkpoint = Checkpoint(9, f"{location}/{NEWEST}", story.now)
            source.training.best_checkpoint = Checkpoint(3, f"{location}/{BEST}", story.now)
            story.exit(source, "CRASHED")
            files = [f"{NEWEST}/quadriga.json", f"{BEST}/quadriga.json", "attempts/1", "attempts/2"]
            write_files(Path(location), dict.fromkeys(files, "1"))
            tuning = story.submit(2, init_from=f"{location}/{BEST}")
            tuning.checkpoint_location = f"{root}/{tuning.id}"
            for job in (source, tuning):
                job.home = str(home) if request.param == "this version" else ""
            writer.commit(batch_of(story.cluster.changes))

        def is_later():  # The clock that dates files moves in ticks of some milliseconds.
            (tmp_path / "probe").touch()
            return (tmp_path / "probe").stat().st_mtime > story.now

        wait_until(is_later, "the next tick")
        return home

    return make_home


def copied(home, name="copy"):
    return Path(shutil.copytree(home, home.with_name(name), symlinks=True))


def moved(home):
    return home.rename(home.with_name("moved"))


@pytest.mark.parametrize(("folder", "relocated"), [("checkpoints", moved), ("saved/here", copied)])
def test_every_path_follows_the_home(make_home, tmp_path, folder, relocated):
    home = relocated(make_home(tmp_path / "home" / folder))
    for _ in range(2):
        source, tuning = jobs_in(home)
        location = f"{home}/{folder}/{source.id}"
        assert (source.checkpoint_location, source.shares_checkpoints) == (location, False)
        assert source.training.checkpoint.path == f"{location}/{NEWEST}"
        assert source.attempt.checkpoint.path == f"{location}/{NEWEST}"
        assert source.training.best_checkpoint.path == tuning.spec.init_from == f"{location}/{BEST}"
        assert tuning.checkpoint_location == f"{home}/{folder}/{tuning.id}"
        assert source.state == tuning.state == job_pb2.JOB_STATE_QUEUED


@pytest.mark.parametrize(("root", "is_cancelled"), [("home/checkpoints", False), ("disk", True)])
def test_a_copied_sweep_goes_on_unless_its_checkpoints_are_the_originals(
    tmp_path, root, is_cancelled
):
    story, home = SweepStory(), tmp_path / "home"
    story.join("a", devices=1)
    source = f"{tmp_path}/{root}/source"
    sweep = story.sweep({"args.x": [1, 2, 3]}, job={"init_from": source})
    write_files(Path(source), {"index": ""})
    for job in story.cluster.jobs.values():
        job.home, job.checkpoint_location = str(home), f"{tmp_path}/{root}/{job.id}"
    with opened(home) as (_, writer):
        writer.migrate()
        writer.commit(batch_of(story.cluster.changes))

    jobs_in(copy := copied(home))
    with opened(copy) as (reader, _):
        (found,) = reader.sweeps_with_ids([sweep.id])
    assert found.cancel_requested == is_cancelled
    assert story.trial_states(found) == ["cancelled" if is_cancelled else "queued"] * 2
    assert found.spec.init_from == (source if is_cancelled else f"{copy}/checkpoints/source")


@pytest.mark.parametrize("root", ["home/checkpoints", "disk/checkpoints"])
def test_a_home_that_has_stayed_goes_on_undisturbed(make_home, tmp_path, root):
    source, _ = jobs_in(make_home(tmp_path / root))
    assert (source.state, source.shares_checkpoints) == (job_pb2.JOB_STATE_RUNNING, False)
    assert source.checkpoint_location == f"{tmp_path}/{root}/{source.id}"


def test_checkpoints_elsewhere_go_with_a_move_but_not_with_a_copy(make_home, tmp_path):
    home = make_home(tmp_path / "disk")
    in_copy, in_moved = jobs_in(copied(home))[0], jobs_in(moved(home))[0]
    assert (in_copy.shares_checkpoints, in_copy.state) == (True, job_pb2.JOB_STATE_CANCELLED)
    assert not in_moved.shares_checkpoints


def test_a_link_to_another_disk_is_not_part_of_the_copy(make_home, tmp_path):
    home = make_home(tmp_path / "disk")
    (home / "checkpoints").symlink_to(tmp_path / "disk")
    assert jobs_in(copied(home))[0].shares_checkpoints


def test_checkpoints_that_are_away_at_first_are_found_once_they_are_back(make_home, tmp_path):
    home = moved(make_home(tmp_path / "home/checkpoints"))
    (home / "checkpoints").rename(tmp_path / "away")
    jobs_in(home)
    (tmp_path / "away").rename(home / "checkpoints")
    assert Path(jobs_in(home)[0].training.checkpoint.path).is_dir()


@pytest.mark.parametrize("make_home", ["this version"], indirect=True)
def test_a_copy_never_writes_to_the_folder_that_it_shares(make_home, tmp_path):
    home = make_home(disk := tmp_path / "disk")
    copy = copied(home)
    later = ["step-00000020-attempt-0003/quadriga.json", "attempts/3"]
    folder = write_files(disk / "job-1", dict.fromkeys(later, "the original went on"))
    before = contents(disk)
    with ExitStack() as stack:
        stack.callback((coordinator := CoordinatorProcess(copy)).kill)
        job = stack.enter_context(Client(coordinator.address)).job("job-1")
        with pytest.raises(StateError, match="This home is a copy"):
            job.delete(checkpoints=True)
        disk.rename(tmp_path / "unmounted")
        with pytest.raises(StateError, match="their storage is away"):
            job.resume()
        (tmp_path / "unmounted").rename(disk)

        own = Path(job.resume().checkpoint_location)
        assert own.parent == copy / "checkpoints"
        assert {path.relative_to(own) for path in contents(own)} == {
            path.relative_to(folder) for path in before if before[path] == b"1"
        }
        assert job.status().checkpoint == f"{own}/{NEWEST}"
    assert contents(disk) == before


@pytest.mark.slow
def test_shared_checkpoints_are_copied_out_of_a_bucket(story, tmp_path):
    story.join("a")
    job = story.submit()
    story.train(job, 9, save=True)
    with running_s3(tmp_path) as s3:
        job.checkpoint_location = f"{s3.url}/{job.id}"
        for name in (f"{NEWEST}/quadriga.json", "attempts/2"):
            s3.files.pipe(f"{job.checkpoint_location}/{name}", b"1")
        own = Path(asyncio.run(checkpoints.copy(job, f"{tmp_path}/checkpoints")))
    assert contents(own) == {own / NEWEST / "quadriga.json": b"1"}


def test_what_the_first_release_did_not_record_is_worked_out(story, tmp_path):
    story.join("a")
    skipping, standing = story.submit(), story.submit(checkpoint={"allow_changed_data": True})
    for job in (skipping, standing):
        job.request_digest = validation.request_digest(SubmitJobRequest(spec=job.spec))
    skipping.spec.checkpoint.allow_changed_data = True
    skipped = {"values": lambda _: {"skipped": 1}}
    story.say(skipping, started(), steps(1, 5, **skipped), exited("CRASHED"))
    story.say(skipping, started(2), steps(3, 4, **skipped))
    skipping.training.voided_skipped_steps = 0
    with opened(tmp_path) as (_, writer):
        writer.migrate()
        writer.commit(batch_of(story.cluster.changes))
    skipping, standing = jobs_in(tmp_path)
    assert (skipping.training.skipped_steps, skipping.training.skipped_in_history) == (7, 4)
    assert (skipping.spec.checkpoint.allow_changed_data, skipping.allows_changed_data) == (
        False,
        True,
    )
    assert standing.spec.checkpoint.allow_changed_data
