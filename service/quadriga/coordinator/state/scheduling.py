"""Runs the scheduler on the cluster, and carries out what it decides."""

from quadriga.coordinator.model.accounts import Usage
from quadriga.coordinator.scheduler.planner import plan_scheduling_pass
from quadriga.coordinator.state import jobs
from quadriga.coordinator.state.cluster import Cluster


def schedule(cluster: Cluster, now: float) -> None:
    workers, running = cluster.workers.values(), cluster.running.values()
    order = cluster.fair_order(now)
    plan = plan_scheduling_pass(workers, order, running, now, cluster.quotas)
    for start in plan.starts:
        jobs.start(cluster, start, now)
        for job in start.overtaken:
            if not job.kept_usage:
                job.kept_usage = Usage(order.usage.get(job.user, 0.0), now)
                cluster.queue.note_kept_place(job)
                cluster.save(job)
    for job in plan.preemptors:
        job.goes_first = True
        cluster.queue.note_kept_place(job)
        cluster.save(job)
    for job, cause in plan.stops:
        jobs.stop(cluster, job, cause, now)
    for job in cluster.plan.growable.values():
        if job.id not in plan.growable:
            job.attempt.growable_since = None
    for job in plan.growable.values():
        if job.attempt.growable_since is None:
            job.attempt.growable_since = now
    cluster.plan, cluster.has_line_changed = plan, True
    cluster.needs_scheduling = not plan.is_final
