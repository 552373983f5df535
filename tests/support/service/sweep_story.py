"""A Story with sweeps. It stands in for the leader, and runs the real chores."""

import asyncio
import json
from types import SimpleNamespace

from quadriga.coordinator import sweeping
from quadriga.coordinator.api import validation
from quadriga.coordinator.model.sweep import trial_state_name
from quadriga.coordinator.state import jobs, sweeps
from tests.support.service.story import Story
from tests.support.service.trainer_events import job_spec, saved, started, steps

SETTINGS = SimpleNamespace(checkpoint_root="/checkpoints", home=None)
EVAL_EVERY = 10


def sweep_spec(parameters, job=(), **keys):
    """Its trials have 160 steps, and so their rungs at steps 10 and 40."""
    fields = {"steps": 160, "eval_every": EVAL_EVERY} | dict(job)
    return job_spec(**fields, sweep={"parameters_json": json.dumps(parameters), **keys})


def evaluated(first, last, value):
    """Steps whose evaluations all have this eval/loss."""

    def values(step):
        return {"loss": 1.0} | ({} if step % EVAL_EVERY else {"eval/loss": value})

    return steps(first, last, values)


class SweepStory(Story):
    def sweep(self, parameters, job=(), user="", **keys):
        spec = validation.completed_sweep_spec(sweep_spec(parameters, job, **keys))
        name = f"sweep-{self.cluster.last_turn + 1}"
        sweep = sweeps.submit(self.cluster, self.now, sweep_id=name, spec=spec, user=user)
        self.settle()
        return sweep

    def schedule(self):
        super().schedule()
        while self.cluster.due_sweeps or self.cluster.unjudged_trials:
            asyncio.run(self._do_chores())
            super().schedule()

    async def _do_chores(self):
        async def find_jobs(job_ids):
            return [job for job_id in job_ids if (job := self.cluster.jobs.get(job_id))]

        cluster = self.cluster
        leader = SimpleNamespace(
            cluster=cluster, now=lambda: self.now, publish=lambda: None, find_jobs=find_jobs
        )
        leader.is_large = False
        for job in list(cluster.unjudged_trials.values()):
            await sweeping.judge(leader, job)
        for sweep_id in list(cluster.due_sweeps):
            await sweeping.advance(leader, SETTINGS, cluster.due_sweeps.pop(sweep_id))

    def trial(self, sweep, number):
        return self.cluster.jobs[sweep.trials[number - 1].job_id]

    def trial_states(self, sweep):
        return [trial_state_name(trial.state) for trial in sweep.trials]

    def evaluate(self, job, to_step, value):
        if not job.attempt.started:
            self.say(job, started(job.training.checkpoint.step if job.training.checkpoint else 0))
        self.say(job, evaluated(job.attempt.last_step + 1, to_step, value))

    def run_trial(self, job, value):
        """Trains until the job ends, or is told to stop."""
        for step in (10, 40, job.steps):
            if step > job.training.step:
                self.evaluate(job, step, value)
            if is_stopped := self.is_told_to_stop(job):
                break
        self.say(job, saved(job.training.step))
        self.exit(job, "STOPPED" if is_stopped else "SUCCEEDED")

    def run_trials(self, value_of):
        while self.cluster.running:
            job = next(iter(self.cluster.running.values()))
            self.run_trial(job, value_of(job.trial.parameters))

    def resume(self, job, **changes):
        spec = type(job.spec)()
        spec.CopyFrom(job.spec)
        spec.MergeFrom(type(spec)(**changes))
        jobs.resume(self.cluster, job, spec, self.now)
        self.settle()
