"""Everything that the coordinator holds in memory, and what of it is yet to be stored."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from quadriga.coordinator.model.accounts import Account, Accounts, Grant
from quadriga.coordinator.model.entities import Attempt, Job, JobState, Worker
from quadriga.coordinator.model.job_queue import JobQueue
from quadriga.coordinator.model.seen_ids import SeenIds
from quadriga.coordinator.model.sweep import Sweep, Trial
from quadriga.coordinator.scheduler.fair_order import FairOrder
from quadriga.coordinator.scheduler.line import Line
from quadriga.coordinator.scheduler.plan import Quotas, SchedulingPlan
from quadriga.coordinator.sweeps import progress
from quadriga.v1 import job_pb2
from quadriga.wire.step_blocks import StepBlock

# An ended job stays in memory, and so in /metrics, for this long.
LINGER_SECONDS = 300.0
# Places in line are worked out again after this long, and in a short queue after every change.
LINE_SECONDS = 1.0
SHORT_QUEUE = 500


@dataclass
class Changes:
    """What the next commit must write. Jobs are keyed by their number."""

    jobs: dict[int, Job] = field(default_factory=dict)
    attempts: dict[tuple[int, int], Attempt] = field(default_factory=dict)
    # None means that the worker's row is to be deleted.
    workers: dict[str, Worker | None] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)
    # Stored steps after these are deleted before `steps` are added.
    void_after: dict[int, int] = field(default_factory=dict)
    steps: dict[int, list[StepBlock]] = field(default_factory=lambda: defaultdict(list))
    void_media_after: dict[int, int] = field(default_factory=dict)
    media: dict[int, list[job_pb2.Media]] = field(default_factory=lambda: defaultdict(list))
    logs: list[tuple[int, job_pb2.LogLine]] = field(default_factory=list)
    deleted_jobs: set[int] = field(default_factory=set)
    # The jobs whose steps, media and logs retention.py is to delete.
    jobs_to_purge: set[int] = field(default_factory=set)
    # The forks whose copied rows are no longer for retention.py to delete, since the job exists.
    forks: set[int] = field(default_factory=set)
    # Sweeps are keyed by their id.
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    trials: dict[tuple[str, int], Trial] = field(default_factory=dict)
    deleted_sweeps: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        # The other fields only ever change together with a job or a sweep.
        return bool(self.sweeps or self.deleted_sweeps) or bool(
            self.jobs or self.workers or self.accounts or self.deleted_jobs
        )

    def delete_job(self, job: Job) -> None:
        self.deleted_jobs.add(job.number)
        self.jobs.pop(job.number, None)
        for attempt in job.attempts:
            self.attempts.pop((job.number, attempt.number), None)

    def delete_sweep(self, sweep: Sweep) -> None:
        self.deleted_sweeps.add(sweep.id)
        self.sweeps.pop(sweep.id, None)
        for trial in sweep.trials:
            self.trials.pop((sweep.id, trial.number), None)

    def void_steps(self, job: Job, after: int) -> None:
        self.void_after[job.number] = min(after, self.void_after.get(job.number, after))
        pending = self.steps[job.number]
        self.steps[job.number] = [kept for block in pending if (kept := block.up_to(after))]

    def void_media(self, job: Job, after: int) -> None:
        self.void_media_after[job.number] = min(after, self.void_media_after.get(job.number, after))
        self.media[job.number] = [kept for kept in self.media[job.number] if kept.step <= after]


@dataclass
class Notifications:
    """The workers and jobs whose waiting calls should be woken, and new waits for the histogram."""

    worker_ids: set[str] = field(default_factory=set)
    job_ids: set[str] = field(default_factory=set)
    queue_wait_seconds: list[float] = field(default_factory=list)


class Removal(NamedTuple):
    time: float
    # The job, if it has only expired. None if it was deleted.
    survivor: Job | None


class Cluster:
    """Holds the jobs and workers, and their indexes. The modules beside this one change them."""

    def __init__(
        self,
        worker_timeout_seconds: float,
        quotas: Quotas | None = None,
        accounts: Accounts | None = None,
    ) -> None:
        self.worker_timeout_seconds = worker_timeout_seconds
        self.quotas = quotas or Quotas()
        self.accounts = accounts or Accounts()
        self.workers: dict[str, Worker] = {}
        self.jobs: dict[str, Job] = {}
        self.jobs_by_request: dict[str, Job] = {}
        # Includes the request ids of the jobs that only the database still holds.
        self.seen_requests = SeenIds()
        self.queue = JobQueue()
        self._line: Line | None = None
        self.has_line_changed = False
        # When an attempt of a sweep's trial last ended, or 0.
        self.last_trial_end = 0.0
        self.running: dict[str, Job] = {}
        # The running jobs whose attempt is stopping or failing, and so has a deadline.
        self.ending: dict[str, Job] = {}
        # The jobs that ended lately, oldest first.
        self.ended: dict[str, Job] = {}
        # The sweeps that have not ended, and those that ended or were changed lately.
        self.sweeps: dict[str, Sweep] = {}
        # What sweeping.py has yet to look at, oldest first: sweeps, and trials at a new rung.
        self.due_sweeps: dict[str, Sweep] = {}
        self.unjudged_trials: dict[str, Job] = {}
        # Recent removals by id, oldest first. They correct database reads that were under way.
        self.removals: dict[str, Removal] = {}
        # Includes the jobs that only the database still holds.
        self.job_counts: Counter[JobState] = Counter()
        self.last_turn = 0
        # The bytes of media that each job, by its id, has sent since media_thinning.py last looked.
        self.new_media_bytes: Counter[str] = Counter()
        self.plan = SchedulingPlan()
        self.needs_scheduling = True
        self.changes = Changes()
        self.notifications = Notifications()

    def restore(
        self,
        workers: Iterable[Worker],
        jobs: Iterable[Job],
        job_counts: Mapping[JobState, int],
        last_turn: int,
        sweeps: Iterable[Sweep],
        accounts: Iterable[Account],
        now: float,
    ) -> None:
        """Takes over from an earlier coordinator. Every deadline starts afresh."""
        self.job_counts.update(job_counts)
        self.last_turn = last_turn
        self.accounts.by_user = {account.user: account for account in accounts}
        for worker in workers:
            worker.deadline = now + self.worker_timeout_seconds
            self.workers[worker.id] = worker
        for job in sorted(jobs, key=lambda job: (job.end_time or 0.0, job.queue_key)):
            self.remember(job)
        self.sweeps.update((sweep.id, sweep) for sweep in sweeps)
        self.due_sweeps.update(self.sweeps)
        for job in self.jobs.values():
            if job.trial and job.sweep_id in self.sweeps:
                self._link_trial(job, job.trial)
        for job in self.running.values():
            self.accounts.open(job.user, now).devices += job.attempt.device_count
        trials = (job for job in self.jobs.values() if job.trial and job.attempts)
        self.last_trial_end = max((job.attempt.end_time or 0.0 for job in trials), default=0.0)
        for job in self.ending.values():
            if job.attempt.stop:
                job.attempt.stop.time = now
            if job.attempt.trouble_time is not None:
                job.attempt.trouble_time = now
            self.save(job, job.attempt)

    def next_turn(self) -> int:
        self.last_turn += 1
        return self.last_turn

    def remember(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.request_id:
            self.jobs_by_request[job.request_id] = job
            self.seen_requests.add(job.request_id)
        self._index(job)

    def forget(self, job: Job) -> None:
        self._unindex(job)
        del self.jobs[job.id]
        self.jobs_by_request.pop(job.request_id, None)

    def present(self, stored: Job) -> Job | None:
        """Returns the current form of a job that was read from the database, or None if deleted."""
        if removal := self.removals.get(stored.id):
            return removal.survivor
        return self.jobs.get(stored.id, stored)

    def move(self, job: Job, state: JobState) -> None:
        self._unindex(job)
        self.job_counts[job.state] -= 1
        job.state = state
        self.job_counts[state] += 1
        self._index(job)
        self.save(job)
        self.notifications.job_ids.add(job.id)
        self.needs_scheduling = True
        if job.trial and not job.trial.is_frozen:
            self.save_trial(job)

    def save(self, job: Job, attempt: Attempt | None = None) -> None:
        self.changes.jobs[job.number] = job
        if attempt:
            self.changes.attempts[job.number, attempt.number] = attempt

    def save_sweep(self, sweep: Sweep) -> None:
        self.changes.sweeps[sweep.id] = self.due_sweeps[sweep.id] = sweep
        self.notifications.job_ids.add(sweep.id)

    def save_trial(self, job: Job) -> None:
        """Tells a trial's sweep, which must be in memory, how the job stands."""
        trial, sweep = job.trial, self.sweeps[job.sweep_id]
        assert trial
        self._link_trial(job, trial)
        self.save(job)
        self.changes.trials[sweep.id, trial.number] = trial
        self.due_sweeps[sweep.id] = sweep
        if trial.state == job_pb2.TRIAL_STATE_RUNNING and sweep.state == job_pb2.JOB_STATE_QUEUED:
            sweep.state = job_pb2.JOB_STATE_RUNNING
            self.save_sweep(sweep)

    def save_worker(self, worker: Worker) -> None:
        self.changes.workers[worker.id] = worker
        self.needs_scheduling = True

    def notify_gang(self, job: Job) -> None:
        self.notifications.worker_ids.update(rank.worker_id for rank in job.attempt.ranks)

    def silent_workers(self, attempt: Attempt) -> list[Worker]:
        """Returns the workers with a live rank that have not called since the first failure."""
        if attempt.trouble_time is None:
            return []
        workers = (self.workers[rank.worker_id] for rank in attempt.ranks if not rank.exit)
        return [worker for worker in workers if worker.last_seen_time < attempt.trouble_time]

    def hold_devices(self, user: str, devices: int, now: float) -> None:
        self.changes.accounts[user] = self.accounts.hold(user, devices, now)

    def set_grant(self, user: str, grant: Grant, now: float) -> None:
        account = self.changes.accounts[user] = self.accounts.open(user, now)
        account.grant = grant
        self.apply_grants()

    def apply_grants(self) -> None:
        """Brings the jobs in line with the grants. Call it after those or the admins change."""
        queued, self.queue = self.queue, JobQueue()
        for job in queued:
            self._apply_grant(job)
            self.queue.add(job)
        for job in self.running.values():
            self._apply_grant(job)
        self._line, self.needs_scheduling = None, True

    def fair_order(self, now: float) -> FairOrder:
        return FairOrder(self.queue, self.running.values(), self.accounts, self.last_trial_end, now)

    def line(self, now: float) -> Line:
        """Returns the queue's order to show. That of a long queue may be a moment old."""
        is_outdated = self.has_line_changed and len(self.queue) <= SHORT_QUEUE
        if not self._line or is_outdated or abs(now - self._line.time) >= LINE_SECONDS:
            self._line, self.has_line_changed = Line(self.fair_order(now)), False
        return self._line

    def _apply_grant(self, job: Job) -> None:
        priority, secrets = job.spec.priority, {*job.spec.secrets, *job.spec_to_run.secrets}
        missing = self.accounts.ungranted(job.user, priority, secrets)
        allowed = self.accounts.grant_of(job.user).priority if missing.priority else priority
        job.limit(allowed, lacks_secrets=bool(missing.secrets))

    def _link_trial(self, job: Job, trial: Trial) -> None:
        progress.follow(trial, job)
        self.sweeps[trial.sweep_id].trials[trial.number - 1] = trial
        if job.has_ended:
            trial.judged_rungs = len(trial.rungs)
        if trial.judged_rungs < len(trial.rungs):
            self.unjudged_trials[job.id] = job
        else:
            self.unjudged_trials.pop(job.id, None)

    def _index(self, job: Job) -> None:
        self._apply_grant(job)
        self.has_line_changed = True
        if job.state == job_pb2.JOB_STATE_QUEUED:
            self.queue.add(job)
        elif job.state == job_pb2.JOB_STATE_RUNNING:
            self.running[job.id] = job
            if job.attempt.is_ending:
                self.ending[job.id] = job
            for index, rank in enumerate(job.attempt.ranks):
                worker = self.workers[rank.worker_id]
                worker.ranks[job.id] = index
                worker.device_jobs.update(dict.fromkeys(rank.devices, job.id))
        else:
            self.ended[job.id] = job

    def _unindex(self, job: Job) -> None:
        self.has_line_changed = True
        if job.state == job_pb2.JOB_STATE_QUEUED:
            self.queue.remove(job)
        elif job.state == job_pb2.JOB_STATE_RUNNING:
            del self.running[job.id]
            self.ending.pop(job.id, None)
            for rank in job.attempt.ranks:
                worker = self.workers[rank.worker_id]
                del worker.ranks[job.id]
                for device in rank.devices:
                    del worker.device_jobs[device]
        else:
            del self.ended[job.id]
