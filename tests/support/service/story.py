"""A cluster in memory on a hand-turned clock, with agents that do as they are told."""

from quadriga.coordinator.api import messages, validation
from quadriga.coordinator.model.entities import job_state_name, outcome_name, worker_state_name
from quadriga.coordinator.state import deadlines, jobs, scheduling, workers
from quadriga.coordinator.state.cluster import Cluster
from tests.support.service.trainer_events import (
    AgentRecords,
    exited,
    job_spec,
    saved,
    started,
    steps,
)

WORKER_TIMEOUT_SECONDS = 20


class Story:
    def __init__(self):
        self.now = 1_000_000.0
        self.cluster = Cluster(WORKER_TIMEOUT_SECONDS)
        # Only those that can reach the coordinator.
        self.agents = {}
        self._incarnation = 0

    def join(self, *worker_ids, devices=2, **info):
        for worker_id in worker_ids:
            self._incarnation += 1
            self.agents[worker_id] = AgentRecords(worker_id, devices, self._incarnation, **info)
            self.call(worker_id, schedule=False)
        self.settle()

    def cut_off(self, worker_id):
        return self.agents.pop(worker_id)

    def lose(self, worker_id):
        agent = self.cut_off(worker_id)
        self.advance(WORKER_TIMEOUT_SECONDS + 1)
        return agent

    def submit(self, devices=None, settle=True, user="", **fields):
        job_id = f"job-{self.cluster.last_turn + 1}"
        spec = validation.completed_spec(job_spec(devices, **fields))
        job = jobs.submit(
            self.cluster, self.now, job_id=job_id, spec=spec, checkpoint_location="/", user=user
        )
        if settle:
            self.settle()
        return job

    def cancel(self, job):
        jobs.cancel(self.cluster, job, self.now)
        self.settle()

    def say(self, job, *events, on=None):
        """The job's trainer on a worker, by default rank 0's, reports this."""
        on = on or self.hosts(job)[0]
        for event in events:
            if not event.HasField("time"):
                event.time.FromNanoseconds(int(self.now * 1e9))
        self.agents[on].add(job.id, *events)
        self.call(on)
        self.settle()

    def train(self, job, to_step, save=False):
        restored = job.training.checkpoint.step if job.training.checkpoint else 0
        if not job.attempt.started:
            self.say(job, started(restored))
        self.say(job, steps(job.attempt.last_step + 1, to_step), *[saved(to_step)] * save)

    def exit(self, job, outcome, detail=""):
        """Every rank that still runs, in order."""
        attempt = job.attempt
        for host in self.hosts(job):
            agent = self.agents.get(host)
            if attempt.end_time is None and agent and job.id in agent.assignments:
                self.say(job, exited(outcome, detail), on=host)

    def advance(self, seconds, stride=1.0):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + stride)
            self.settle()
            deadlines.tick(self.cluster, self.now)
            self.settle()

    def settle(self):
        """Every agent calls, until all have heard the latest."""
        while True:
            self.schedule()
            if not [worker_id for worker_id in list(self.agents) if self.call(worker_id)]:
                return

    def schedule(self):
        while self.cluster.needs_scheduling:
            scheduling.schedule(self.cluster, self.now)

    def call(self, worker_id, schedule=True, **fields):
        """Returns whether anything was said or learnt."""
        self.now += 1e-6
        agent = self.agents[worker_id]
        request, had_news = agent.request(**fields), agent.has_news()
        workers.reconcile(self.cluster, request, {}, self.now)
        if schedule:
            self.schedule()
        worker = self.cluster.workers[worker_id]
        agent.accept(
            workers.assignments_version(self.cluster, worker),
            [messages.assignment(job, worker) for job in workers.assigned(self.cluster, worker)],
            {(r.job_id, r.attempt): r.first_sequence + len(r.events) - 1 for r in request.trainers},
        )
        agent.kill_unlisted()
        return had_news or agent.version != request.assignments_version

    def view(self, job):
        return messages.job_message(self.cluster, job, self.now)

    def state(self, job):
        return job_state_name(job.state)

    def worker_state(self, worker_id):
        return worker_state_name(self.cluster.workers[worker_id].state)

    def hosts(self, job):
        return [rank.worker_id for rank in job.attempt.ranks]

    def placement(self, job):
        """The devices that it holds now, by worker."""
        if self.state(job) != "running":
            return {}
        return {rank.worker_id: rank.devices for rank in job.attempt.ranks}

    def is_told_to_stop(self, job):
        return all(self.agents[host].assignments[job.id].stop for host in self.hosts(job))

    def causes(self, job):
        """Of each attempt that has ended: the outcome, and the worker that it names."""
        attempts = (attempt for attempt in self.view(job).attempts if attempt.outcome)
        return [(outcome_name(attempt.outcome), attempt.cause_worker_id) for attempt in attempts]
