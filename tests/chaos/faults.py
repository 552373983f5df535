"""Each function lands one fault on a live target, checks the response, and repairs the site."""

import contextlib
import signal
import time

from tests.chaos.outages import flickering, moved_aside, unmounted
from tests.chaos.target import MissedError, manifest_of
from tests.chaos.workload import has_stepped, until
from tests.support.service.cluster import is_alive, wait_until_gone

FLICKERED_STEPS = 25


def kill_trainer(storm):
    target = storm.aim()
    target.trainer.kill()
    target.ends_as("CRASHED")


def kill_starting_trainer(storm):
    target = storm.aim()
    target.trainer.kill()
    number = target.ends_as("CRASHED").number + 1

    def next_trainers():
        found = (host.trainer(target.job.id, number) for host in storm.site.hosts.values())
        return list(filter(None, found))

    storm.random.choice(until(next_trainers, "the next attempt's trainer")).kill()
    target.successor()
    struck = target.job.status().attempts[number - 1]
    if has_stepped(struck):
        raise MissedError
    assert struck.outcome == "CRASHED", struck


def kill_agent(storm):
    target = storm.aim()
    family = target.host.agent.family()
    target.host.agent.kill()
    wait_until_gone(family)
    target.host.start_agent()
    target.ends_as("WORKER_LOST")


def lose_host(storm):
    target = storm.aim("elastic")
    target.host.agent.kill_family()
    try:
        target.ends_as("WORKER_LOST")
        shrunk = target.successor()
    finally:
        target.host.start_agent()
    assert shrunk.devices < 4 and target.host.id not in shrunk.workers, shrunk

    def sizes():
        return [attempt.devices for attempt in target.job.status().attempts[shrunk.number :]]

    # A job that has grown before waits longer each time, so as not to flap.
    if all(attempt.outcome != "RESIZED" for attempt in target.job.status().attempts):
        until(lambda: 4 in sizes(), "the job to grow again")


def hang_trainer(storm):
    target = storm.aim()
    target.trainer.suspend()
    target.ends_as("HUNG")
    wait_until_gone([target.trainer])


def partition_host(storm):
    """The host is given up while its trainer lives on, with the checkpoints still in reach."""
    target = storm.aim("single")
    stale = target.attempt.number
    target.host.network.clear()
    try:
        target.ends_as("WORKER_LOST")
        successor = target.successor()
        until(lambda: not is_alive(target.trainer), "the stale trainer to be refused a save")
        ended = f"Ended attempt {stale} of job {target.job.id}: STOPPED"
        until(lambda: ended in target.host.agent.stderr, "the stale trainer to leave by itself")
        fenced_time = (target.location / f"attempts/{successor.number}").stat().st_mtime
        for (attempt, _), checkpoint in target.whole_checkpoints().items():
            with contextlib.suppress(FileNotFoundError):  # Its successor prunes.
                assert attempt != stale or manifest_of(checkpoint)["time"] < fenced_time
    finally:
        target.host.network.set()


def terminate_agent(storm):
    target = storm.aim()
    target.host.agent.popen.send_signal(signal.SIGTERM)
    target.host.agent.finish()
    target.host.start_agent()
    target.loses_no_step("DRAINED")


def drain_host(storm):
    target = storm.aim()
    storm.site.client.drain(target.host.id)
    try:
        target.loses_no_step("DRAINED")
        assert target.host.id not in target.successor().workers
    finally:
        storm.site.client.drain(target.host.id, undo=True)


def preempt(storm):
    target = storm.aim()
    whole_host = {"devices": 2, "labels": {"host": target.host.id}}
    urgent = storm.workload.submit("visitor", priority=2, resources=whole_host)
    target.loses_no_step("PREEMPTED", blamed=False)
    urgent.job.wait(timeout=120)


def break_host(storm):
    """No job can start on it, since the folder for their working directories is gone."""
    host = storm.aim("single").host
    scratch = host.home / "attempts"
    hidden = scratch.rename(host.home / "hidden")
    try:
        for _ in range(3):
            storm.workload.submit("visitor", resources={"labels": {"host": host.id}})
        until(lambda: storm.worker_states()[host.id] == "QUARANTINED", "the quarantine")
    finally:
        hidden.rename(scratch)
        storm.site.client.drain(host.id, undo=True)


def kill_coordinator(storm):
    """Just after it has acknowledged a job and a sweep."""
    target, coordinators = storm.aim(), storm.site.coordinators
    leader = coordinators.wait_for_leader()
    storm.workload.submit("visitor")
    storm.workload.submit_sweep()
    leader.process.kill()
    coordinators.wait_for_leader()
    leader.start()
    target.goes_on()


def stop_database(storm):
    target, site = storm.aim(), storm.site
    site.database.stop()
    until(lambda: not site.coordinators.leader(), "the leader to step down")
    if is_alive(target.trainer):
        target.saves_again()
    site.database.start()
    site.coordinators.wait_for_leader()
    target.goes_on()


def fill_disk(storm):
    target, began = storm.aim(rank=0), time.time()
    with storm.site.full_disk(target.trainer):
        until(
            lambda: target.has_event("CHECKPOINT_FAILED", began) or target.now().outcome,
            "a save to fail",
        )
    target.saves_again()
    target.goes_on()
    if target.now().outcome:
        raise MissedError


def damage_checkpoint(storm):
    began = time.time()
    target, step = _frozen_after_a_save(storm, at_least=2)
    _, newest = max(target.whole_checkpoints().items())
    files = sorted(path for path in newest.rglob("*") if path.is_file() and path.stat().st_size)
    file = storm.random.choice([path for path in files if path.name != "quadriga.json"])
    data = bytearray(file.read_bytes())
    data[storm.random.randrange(len(data))] ^= 1 << storm.random.randrange(8)
    file.write_bytes(data)
    target.trainer.kill()
    assert target.successor().restored_step < step
    assert target.has_event("CHECKPOINT_DAMAGED", began)
    assert (newest / "DAMAGED.txt").exists()


def unmount_while_saving(storm):
    """First in flickers, which fall on every stage of saving and pruning, and then for longer."""
    target = storm.aim(rank=0)
    until(target.whole_checkpoints, "a checkpoint")
    saved = max(target.whole_checkpoints())
    with flickering(target.location, storm.random):
        target.trains(FLICKERED_STEPS)
    with unmounted(target.location):
        began = time.time()
        until(
            lambda: target.has_event("CHECKPOINT_FAILED", began) or target.now().outcome,
            "a save to fail",
        )
    assert max(target.whole_checkpoints()) >= saved
    target.saves_again()
    if target.now().outcome:
        raise MissedError


def unmount_while_restoring(storm):
    """The next attempt finds nothing, and those after it find storage that comes and goes."""
    target, saved_step = _frozen_after_a_save(storm)
    with unmounted(target.location):
        target.trainer.kill()
        target.awaits_storage_fault()
    with flickering(target.location, storm.random):
        until(lambda: target.storage_faults() > 1 or target.stepped_successor(), "another try")
    assert target.successor().restored_step >= saved_step


def hide_checkpoint_files(storm):
    """The manifests or the data of every checkpoint are away when the job resumes."""
    target, saved_step = _frozen_after_a_save(storm)
    pattern = storm.random.choice(["step-*/quadriga.json", "step-*/ocdbt.process_*"])
    began, checkpoints = time.time(), target.whole_checkpoints()
    with moved_aside(list(target.location.glob(pattern))):
        target.trainer.kill()
        target.awaits_storage_fault()
        assert all(folder.exists() for folder in checkpoints.values())
    assert target.successor().restored_step >= saved_step
    assert not target.has_event("CHECKPOINT_DAMAGED", began)


def _frozen_after_a_save(storm, at_least=1):
    """The target, whose trainer can save no more, and the step of its newest checkpoint."""
    target = storm.aim(rank=0)
    until(lambda: target.job.status().checkpoint, "a checkpoint")
    until(lambda: len(target.whole_checkpoints()) >= at_least, "enough checkpoints")
    if target.now().outcome:
        raise MissedError
    target.trainer.suspend()
    until(lambda: target.trainer.status() == "stopped", "the trainer to stand still")
    return target, max(target.whole_checkpoints())[1]


FAULTS = (
    kill_trainer,
    kill_starting_trainer,
    kill_agent,
    lose_host,
    hang_trainer,
    partition_host,
    terminate_agent,
    drain_host,
    preempt,
    break_host,
    kill_coordinator,
    stop_database,
    fill_disk,
    damage_checkpoint,
    unmount_while_saving,
    unmount_while_restoring,
    hide_checkpoint_files,
)
