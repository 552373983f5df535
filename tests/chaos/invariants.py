"""What must hold however the storm went."""

import contextlib
import itertools
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.workload import TRIAL_KINDS, has_stepped

WATCH_SECONDS = 0.1
# A broken host takes about ten to be quarantined.
MOST_RESTARTS_PER_FAULT = 20


@contextlib.contextmanager
def no_two_processes_share_a_device(hosts):
    done = threading.Event()

    def watch():
        while not done.wait(WATCH_SECONDS):
            for host in hosts:
                for (one, _), (other, _) in itertools.combinations(host.live_trainers(), 2):
                    assert not one.devices & other.devices, f"On {host.id}: {one} and {other}"

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    watching.result()


def check_no_two_attempts_share_a_device(statuses):
    bookings = defaultdict(list)
    for status in statuses:
        for attempt in status.attempts:
            for host, devices in attempt.workers.items():
                for device in devices:
                    bookings[host, device].append((attempt.start_time, attempt.end_time, status.id))
    for device, stays in bookings.items():
        for earlier, later in itertools.pairwise(sorted(stays)):
            assert earlier[1] <= later[0], f"{device} was booked twice: {earlier} and {later}"


def check_no_job_thrashed(statuses, fault_count):
    restarts = Counter(attempt.outcome for s in statuses for attempt in s.attempts[:-1])
    assert restarts.total() <= MOST_RESTARTS_PER_FAULT * fault_count, restarts


def check_no_job_started_over(statuses):
    for status in statuses:
        starts = [attempt.restored_step for attempt in status.attempts if has_stepped(attempt)]
        assert all(itertools.dropwhile(lambda step: step == 0, starts)), f"{status.id}: {starts}"


def check_same_result(job, undisturbed):
    history, expected = _arithmetic(job), _arithmetic(undisturbed)
    steps = [row["step"] for row in history]
    assert steps == list(range(1, job.status().steps + 1)), f"{job} lacks or repeats a step."
    for row, expected_row in zip(history, expected, strict=True):
        assert row == expected_row, f"{job} has {row}, and the undisturbed run {expected_row}."
    assert _final_bits(job) == _final_bits(undisturbed), f"{job} ended with other parameters."


def check_sweep(sweep, all_jobs, undisturbed):
    """It made one job for each setting, and ranks them as their undisturbed runs would be."""
    made = [job for job in all_jobs if job.trial and job.trial.sweep_id == sweep.id]
    assert sorted(job.parameters["seed"] for job in made) == sorted(TRIAL_KINDS), made
    losses = {s: undisturbed[kind].status().metrics["eval/loss"] for s, kind in TRIAL_KINDS.items()}
    ranked = [(job.trial.value, job.parameters["seed"], job.trial.state) for job in sweep.trials]
    assert ranked == sorted((loss, seed, "COMPLETED") for seed, loss in losses.items()), ranked
    assert sweep.best == sweep.trials[0], sweep.best


def sizes_trained_on(status):
    return {attempt.devices for attempt in status.attempts if has_stepped(attempt)}


def _arithmetic(job):
    names = ("step", "loss", "grad_norm", "learning_rate", "eval/loss")
    return [{name: row.get(name) for name in names} for row in job.metrics()]


def _final_bits(job):
    from quadriga.train import load_params

    return {name: array.tobytes() for name, array in load_params(job.status().checkpoint).items()}
