"""Whatever happens in whatever order, the books balance and every job ends."""

from collections import Counter

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from quadriga.coordinator.model.accounts import Account
from quadriga.coordinator.model.entities import Attempt, Job, Worker
from quadriga.coordinator.scheduler.line import Line
from quadriga.coordinator.scheduler.plan import Quotas
from quadriga.coordinator.scheduler.planner import plan_scheduling_pass
from quadriga.coordinator.state import jobs, workers
from quadriga.coordinator.state.cluster import Changes, Cluster
from quadriga.coordinator.store.records import decode, encode
from tests.support.service.story import WORKER_TIMEOUT_SECONDS, Story
from tests.support.service.trainer_events import exited, stalled

HOSTS = st.sampled_from("abcd")
QUOTAS = Quotas({"ada": 6})
PICK = st.integers(0, 100)
OUTCOMES = ["SUCCEEDED", "STOPPED", "FAILED", "CRASHED", "PEER_LOST", "HOST_FAULT", "STORAGE_FAULT"]


class AnyStory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.story = Story()
        self.cluster.quotas = QUOTAS
        self.away = {}
        self.job_ids = []
        # What a database would hold: only what the cluster said had changed.
        self.stored_jobs, self.stored_attempts, self.stored_workers = {}, {}, {}
        self.stored_accounts = {}

    @property
    def cluster(self):
        return self.story.cluster

    def live_trainers(self):
        return [
            (self.cluster.jobs[job_id], host)
            for host, agent in sorted(self.story.agents.items())
            for job_id in agent.assignments
        ]

    @initialize()
    def begin_busy(self):
        self.story.join("a", "b", "c")
        self.submit((2, 4), priority=0, zoned=False, user="ada")

    @rule(host=HOSTS, devices=st.sampled_from([1, 2, 4]), version=st.sampled_from("112"))
    def join_or_restart(self, host, devices, version):
        self.away.pop(host, None)
        labels = {"zone": "x"} if host in "ab" else {}
        self.story.join(host, devices=devices, jax_version=version, labels=labels)

    @rule(
        devices=st.sampled_from([1, 1, 2, 3, 4, 6, (1, 4), (2, 8), (3, 6)]),
        priority=st.integers(0, 2),
        zoned=st.booleans(),
        user=st.sampled_from(["ada", "bo", "cy"]),
    )
    def submit(self, devices, priority, zoned, user):
        resources = {"labels": {"zone": "x"}} if zoned else {}
        job = self.story.submit(devices, priority=priority, resources=resources, user=user)
        self.job_ids.append(job.id)

    @rule(pick=PICK)
    def cancel_or_resume(self, pick):
        if job := self.cluster.jobs.get(self.job_ids[pick % len(self.job_ids)]):
            if job.has_ended:
                jobs.resume(self.cluster, job, job.spec, self.story.now)
            else:
                jobs.cancel(self.cluster, job, self.story.now)
            self.story.settle()

    @precondition(live_trainers)
    @rule(pick=PICK, outcome=st.sampled_from([*OUTCOMES, None]))
    def die_or_stall(self, pick, outcome):
        trainers = self.live_trainers()
        job, host = trainers[pick % len(trainers)]
        self.story.say(job, exited(outcome) if outcome else stalled(), on=host)

    @rule(save=st.booleans())
    def train(self, save):
        for job, host in self.live_trainers():
            if self.story.hosts(job)[0] == host and job.id in self.story.agents[host].assignments:
                self.story.train(job, job.training.step + 1, save)

    @rule(host=HOSTS)
    def cut_off_or_reconnect(self, host):
        if host in self.story.agents:
            self.away[host] = self.story.cut_off(host)
        elif host in self.away:
            self.story.agents[host] = self.away.pop(host)
            self.story.settle()

    @rule(host=HOSTS)
    def drain_or_undrain(self, host):
        if (worker := self.cluster.workers.get(host)) and worker.drained:
            workers.undrain(self.cluster, worker)
        elif worker:
            workers.drain(self.cluster, worker, self.story.now)
        self.story.settle()

    @rule(seconds=st.sampled_from([0.3, 4, 11, 25, 130]))
    def wait(self, seconds):
        self.story.advance(seconds, stride=10)

    @rule()
    def restart_coordinator(self):
        counts, turn = self.cluster.job_counts, self.cluster.last_turn
        usage = self.cluster.accounts.usage(self.story.now)
        self.story.cluster = Cluster(WORKER_TIMEOUT_SECONDS, QUOTAS)
        accounts = [decode(Account, text) for text in self.stored_accounts.values()]
        stored = (self.load_workers(), self.load_jobs(), counts, turn, [], accounts)
        self.cluster.restore(*stored, now=self.story.now)
        assert self.cluster.accounts.usage(self.story.now) == usage
        self.story.settle()

    def load_workers(self):
        return [decode(Worker, text, info=info) for info, text in self.stored_workers.values()]

    def load_jobs(self):
        return [
            decode(Job, text, spec=spec, attempts=self.load_attempts(number))
            for number, (spec, text) in self.stored_jobs.items()
        ]

    def load_attempts(self, job_number):
        stored = sorted(self.stored_attempts.items())
        return [decode(Attempt, text) for (number, _), text in stored if number == job_number]

    @invariant()
    def every_change_is_stored(self):
        changes, self.cluster.changes = self.cluster.changes, Changes()
        self.stored_jobs |= {n: (job.spec, encode(job)) for n, job in changes.jobs.items()}
        self.stored_attempts |= {key: encode(attempt) for key, attempt in changes.attempts.items()}
        self.stored_workers |= {id_: (w.info, encode(w)) for id_, w in changes.workers.items()}
        self.stored_accounts |= {user: encode(of) for user, of in changes.accounts.items()}
        for job in self.cluster.jobs.values():
            assert self.stored_jobs[job.number][1] == encode(job)
            for attempt in job.attempts:
                assert self.stored_attempts[job.number, attempt.number] == encode(attempt)
        for worker in self.load_workers():
            assert worker.state == self.cluster.workers[worker.id].state

    @invariant()
    def no_device_is_booked_twice(self):
        booked = Counter(
            (rank.worker_id, device)
            for job in self.cluster.running.values()
            for rank in job.attempt.ranks
            for device in rank.devices
        )
        assert set(booked.values()) <= {1}
        assert set(booked) == {
            (w.id, d) for w in self.cluster.workers.values() for d in w.device_jobs
        }
        for agent in self.story.agents.values():
            devices = [d for assignment in agent.assignments.values() for d in assignment.devices]
            assert len(set(devices)) == len(devices)
            assert all(device < agent.info.device_count for device in devices)

    @invariant()
    def quotas_hold(self):
        own = (job for job in self.cluster.running.values() if job.user == "ada")
        assert sum(job.attempt.device_count for job in own) <= QUOTAS.of("ada")
        assert self.cluster.queue.count_by_user == Counter(job.user for job in self.cluster.queue)

    @invariant()
    def gangs_are_whole_and_alike(self):
        for job in self.cluster.running.values():
            ranks = job.attempt.ranks
            assert job.demand.fewest <= job.attempt.device_count <= job.demand.most
            assert len({len(rank.devices) for rank in ranks}) == 1
            assert len({rank.worker_id for rank in ranks}) == len(ranks)
            hosts = [self.cluster.workers[rank.worker_id] for rank in ranks if not rank.exit]
            assert len({host.kind for host in hosts}) <= 1
            assert all(job.demand.traits <= host.traits and not host.lost for host in hosts)

    @invariant()
    def no_pass_is_overdue_and_every_wait_is_explained(self):
        cluster = self.cluster
        running = cluster.running.values()
        line = cluster.line(self.story.now)
        order = cluster.fair_order(self.story.now)
        plan = plan_scheduling_pass(cluster.workers.values(), order, running, 0, cluster.quotas)
        assert not plan.starts
        offered = [job for p in order.by_priority for job in order.candidates(p, lambda _: False)]
        assert list(map(Line(order).position, offered)) == list(range(1, len(cluster.queue) + 1))
        for position, job in enumerate(sorted(cluster.queue, key=line.position), 1):
            view = self.story.view(job)
            assert view.queue_position == position
            assert "about to be scheduled" not in view.wait_reason

    def teardown(self):
        """Given a worker that suits everything, and trainers that behave, every job ends."""
        story = self.story
        story.join("ample", devices=8, labels={"zone": "x"})
        for _ in range(20 + 2 * len(self.job_ids)):
            for job in list(self.cluster.running.values()):
                if story.state(job) == "running":
                    story.exit(job, "STOPPED" if job.attempt.stop else "SUCCEEDED")
            if not self.cluster.running and not self.cluster.queue:
                return
            story.advance(10, stride=10)
        raise AssertionError(
            f"Jobs are left: {[*self.cluster.running.values(), *self.cluster.queue]}"
        )


TestAnyStory = AnyStory.TestCase
# Without shrinking, which takes minutes here.
TestAnyStory.settings = settings(
    max_examples=25,
    stateful_step_count=40,
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],
)
