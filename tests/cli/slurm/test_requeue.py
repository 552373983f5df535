import math

import pytest

from quadriga.cli.local.home import Home
from quadriga.cli.slurm.allocation import Allocation, SlurmJob
from quadriga.cli.slurm.requeue import (
    SAVE_VARIABLE,
    Next,
    Record,
    decide,
    is_plain_kill,
    record_file,
    save_seconds,
    seconds_until_stop,
)
from quadriga.wire.errors import InputError


@pytest.mark.parametrize(
    ("job", "stalls", "is_home_lost", "expected"),
    [
        (SlurmJob(is_running=True), 0, False, Next.REQUEUE),
        (SlurmJob(is_running=True), 1, False, Next.REQUEUE),
        (SlurmJob(is_running=True), 2, False, Next.STALLED),
        (SlurmJob(is_running=True), 0, True, Next.HOME_LOST),
        (SlurmJob(is_running=True, is_preempted=True), 2, False, Next.REQUEUE),
        (SlurmJob(is_running=True, can_requeue=False), 0, False, Next.FORBIDDEN),
        (SlurmJob(is_running=False, has_timed_out=True), 0, False, Next.REQUEUE),
        (SlurmJob(is_running=False), 0, False, Next.ENDED),
        (SlurmJob(is_running=False, is_preempted=True), 0, False, Next.ENDED),
        (SlurmJob(is_running=False, restarts=1), 0, False, Next.REQUEUED),
    ],
)
def test_what_follows_a_stop(job, stalls, is_home_lost, expected):
    assert decide(Allocation("7"), job, stalls, is_home_lost=is_home_lost) is expected


@pytest.mark.parametrize(
    ("limit", "asked", "expected"),
    [(3600, None, 3470), (240, None, 170), (3600, 600, 2990), (None, 600, math.inf)],
)
def test_a_run_stops_in_time_to_save(limit, asked, expected):
    job = SlurmJob(is_running=True, limit_seconds=limit, used_seconds=10)
    assert seconds_until_stop(job, asked) == expected


@pytest.mark.parametrize(
    ("used", "is_preempted", "expected"),
    [(60, False, True), (60, True, False), (7000, False, False)],
)
def test_sigterm_is_slurms_only_near_the_limit_or_at_a_preemption(used, is_preempted, expected):
    job = SlurmJob(
        is_running=True, is_preempted=is_preempted, limit_seconds=7200, used_seconds=used
    )
    assert is_plain_kill(job) is expected


def test_each_turn_of_a_loop_finds_its_own_job_after_a_requeue(tmp_path):
    def start(restarts, new_job):
        file = record_file(Home(tmp_path), Allocation("7", restarts), ["run", "job.yaml"])
        id = (Record.read(file) or Record(new_job)).job_id
        Record(id, restarts=restarts).write(file)
        return id

    assert [start(0, new_job) for new_job in "ab"] == ["a", "b"]
    assert [start(1, new_job) for new_job in "xyz"] == ["a", "b", "z"]


@pytest.mark.parametrize("text", ["5m", "-1", "nan"])
def test_a_time_for_saving_that_is_no_number_of_seconds_is_refused(text):
    with pytest.raises(InputError, match=f"{SAVE_VARIABLE} is '{text}'"):
        save_seconds({SAVE_VARIABLE: text})
