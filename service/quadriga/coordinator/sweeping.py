"""Runs the sweeps: makes their trials, and has each rung that a trial reaches judged.

Optuna works in threads, on copies. What it answers is stored in one commit with the jobs that it
makes or stops, so the next leader carries on wherever this one stopped.
"""

import asyncio
import copy
import logging
import secrets
import time

from quadriga.coordinator.leader import Leader
from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state import sweeps
from quadriga.coordinator.state.cluster import Cluster
from quadriga.coordinator.sweeps import pacing, proposals

# Optuna holds the GIL. In a large cluster, calls get this many times its duration without it.
OPTUNA_REST = 2.0
MAX_REST_SECONDS = 1.0

log = logging.getLogger(__name__)


async def make_trials(leader: Leader, settings: Settings) -> None:
    due = leader.cluster.due_sweeps
    while True:
        if not due:
            leader.sweeps_due.clear()
            await leader.sweeps_due.wait()
            continue
        sweep = due.pop(next(iter(due)))
        await advance(leader, settings, sweep)
        leader.publish()
        await asyncio.sleep(0)


async def judge_trials(leader: Leader) -> None:
    unjudged = leader.cluster.unjudged_trials
    while True:
        if not unjudged:
            leader.trials_unjudged.clear()
            await leader.trials_unjudged.wait()
            continue
        await judge(leader, next(iter(unjudged.values())))
        leader.publish()


async def advance(leader: Leader, settings: Settings, sweep: Sweep) -> None:
    cluster = leader.cluster
    if sweep.id not in cluster.sweeps:
        return
    sweeps.review(cluster, sweep, leader.now())
    # Counting the free devices takes a while in a large cluster, and may not matter.
    if not pacing.trials_wanted(sweep, free_devices=0):
        return
    if sweep.to_resume:
        number = sweep.to_resume[0]
        found = await leader.find_jobs([sweep.trials[number - 1].job_id])
        if sweep.to_resume[:1] == [number] and pacing.trials_wanted(sweep, free_devices=0):
            sweeps.continue_trial(cluster, sweep, next(iter(found), None), leader.now())
        return
    count, started = pacing.trials_wanted(sweep, _free_devices(cluster)), time.perf_counter()
    trials = [copy.copy(trial) for trial in sweep.trials]
    try:
        proposed = await asyncio.to_thread(proposals.next_trials, sweep.spec, trials, count)
    except Exception as error:  # One sweep must not bring the coordinator down.
        _give_up(leader, sweep, error)
        return
    # It may have been cancelled meanwhile, or had a trial resumed.
    for proposal in proposed[: pacing.trials_allowed(sweep)]:
        job_id = secrets.token_hex(6)
        location, home = f"{settings.checkpoint_root}/{job_id}", str(settings.home or "")
        now = leader.now()
        sweeps.add_trial(
            cluster, sweep, proposal, now, job_id=job_id, checkpoint_location=location, home=home
        )
    leader.publish()
    if leader.is_large:
        await asyncio.sleep(min(OPTUNA_REST * (time.perf_counter() - started), MAX_REST_SECONDS))
        # Each trial brings calls and commits, so short ones could make more than can be served.
        await leader.give_way(MAX_REST_SECONDS)


async def judge(leader: Leader, job: Job) -> None:
    cluster, trial = leader.cluster, job.trial
    assert trial
    sweep = cluster.sweeps[trial.sweep_id]
    (step, value), others = trial.rungs[trial.judged_rungs], proposals.rivals(sweep, trial)
    try:
        reason = await asyncio.to_thread(proposals.stop_reason, sweep.settings, step, value, others)
    except Exception as error:
        _give_up(leader, sweep, error)
        reason = ""
    if job.id in cluster.unjudged_trials:  # Otherwise it has ended meanwhile.
        sweeps.judge(cluster, job, reason, leader.now())


def _give_up(leader: Leader, sweep: Sweep, error: Exception) -> None:
    log.error("Optuna failed in sweep %s", sweep.id, exc_info=error)
    if not sweep.has_ended:
        sweeps.give_up(leader.cluster, sweep, f"Optuna failed: {error!r}", leader.now())


def _free_devices(cluster: Cluster) -> int:
    roomy = (w for w in cluster.workers.values() if len(w.device_jobs) < w.device_count)
    return sum(worker.offer() for worker in roomy if worker.takes_jobs)
