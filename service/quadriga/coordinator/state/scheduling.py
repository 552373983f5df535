"""Runs the scheduler on the cluster, and carries out what it decides."""

from quadriga.coordinator.scheduler.planner import plan_scheduling_pass
from quadriga.coordinator.state import jobs
from quadriga.coordinator.state.cluster import Cluster


def schedule(cluster: Cluster, now: float) -> None:
    workers, running = cluster.workers.values(), cluster.running.values()
    plan = plan_scheduling_pass(workers, cluster.queue, running, now, cluster.quotas)
    for start in plan.starts:
        jobs.start(cluster, start, now)
    for job, cause in plan.stops:
        jobs.stop(cluster, job, cause, now)
    for job in cluster.plan.growable.values():
        if job.id not in plan.growable:
            job.attempt.growable_since = None
    for job in plan.growable.values():
        if job.attempt.growable_since is None:
            job.attempt.growable_since = now
    cluster.plan = plan
    cluster.needs_scheduling = not plan.is_final
