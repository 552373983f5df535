"""Every Prometheus series that is read from the cluster, as in docs/researcher/metrics.md."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from quadriga.coordinator.model import goodput
from quadriga.coordinator.model.entities import Job, job_state_name, worker_state_name
from quadriga.coordinator.model.sweep import Sweep, trial_state_name
from quadriga.coordinator.state.cluster import Cluster
from quadriga.coordinator.sweeps import ranking
from quadriga.v1 import job_pb2, worker_pb2
from quadriga.wire import metric_names as names

# The most values that a series's own label (a layer, an aux name, a host) takes for one job.
MAX_LABEL_VALUES = 100
MAX_SWEEPS = 100


class Series(NamedTuple):
    """Describes one series. It is a counter if its name ends in _total, and a gauge otherwise."""

    name: str
    help: str
    label: str = ""


# A series, its value (None leaves it out), and the value of its own label.
Sample = tuple[Series, float | None, str]

LEADER = Series("leader", "1 on the leading coordinator, 0 on a standby.")
JOBS = Series("jobs", "Jobs in the database.", "state")
WORKERS = Series("workers", "Known workers.", "state")
DEVICES = Series(
    "devices", "Devices that are busy, free, or on a worker that is not ready.", "state"
)
OLDEST_QUEUED = Series("queue_oldest_timestamp_seconds", "When the longest wait in line began.")
SILENT_WORKER = Series(
    "silent_worker_timestamp_seconds", "When a worker that was lost last called.", "worker"
)
UNCONFINED = Series("unconfined_workers", "Secured workers that cannot confine their jobs.")
SWEEPS = Series("sweeps", "Sweeps that have not ended.", "state")
USER_USAGE = Series("user_recent_device_seconds", "Decayed use, which orders the queue.", "user")
USER_DEVICES = Series("user_devices", "Devices that a user's jobs hold.", "user")
USER_QUEUED = Series("user_queued_jobs", "A user's jobs in the queue.", "user")

TRIALS = Series("sweep_trials", "The trials so far.", "state")
TARGET_TRIALS = Series("sweep_target_trials", "How many trials the sweep runs in all.")
BEST_VALUE = Series("sweep_best_value", "The value of the best completed trial.", "metric")

STEP = Series("train_step", "The newest step in the history.")
TARGET_STEP = Series("train_target_step", "The step at which the job is done.")
GRAD_NORM_MAX = Series("train_grad_norm_max", "The last minute's peak gradient norm.")
CLIPPED = Series("train_clipped_ratio", "The share of the last minute's steps that were clipped.")
SKIPPED = Series("train_skipped_steps_total", "Steps whose update was skipped.")
SPIKES = Series("train_spikes_total", "Spikes of the loss or the gradient norm.", "kind")
NON_FINITE = Series("train_non_finite_timestamp_seconds", "When a step was last NaN or infinite.")
STEP_RATE = Series("train_steps_per_second", "Recent speed in steps.")
EXAMPLE_RATE = Series("train_examples_per_second", "Recent speed in examples.")
TOKEN_RATE = Series("train_tokens_per_second", "Recent speed in tokens.")
MFU = Series("train_mfu_ratio", "Model FLOP/s as a share of the devices' peak.")
TRAIN_AUX = Series("train_aux", "The task's own metrics.", "name")
EVAL_AUX = Series("eval_aux", "The task's own metrics in the newest evaluation.", "name")
RUNNING_DEVICES = Series("job_devices", "Devices that the job holds: 0 unless it is running.")
ATTEMPT_START = Series("attempt_start_timestamp_seconds", "When the running attempt was assigned.")
GOODPUT = Series("job_goodput_ratio", "The share of the job's time spent on steps that were kept.")
SPENT = Series("job_spent_seconds", "Time since the job first started, by use.", "use")
RESTARTS = Series("job_restarts_total", "Attempts after which the job was queued again.", "cause")
CHECKPOINTS = Series("checkpoints_total", "Checkpoints saved.")
CHECKPOINT_STEP = Series("checkpoint_step", "The step of the newest checkpoint.")
CHECKPOINT_TIME = Series("checkpoint_timestamp_seconds", "When the newest checkpoint became whole.")
CHECKPOINT_DURATION = Series("checkpoint_duration_seconds", "How long the newest save took.")
HOST_WAIT = Series("host_data_wait_seconds_total", "A host's wait for data.", "worker")
HOST_PROBE = Series("host_probe_seconds", "A host's time for a fixed small computation.", "worker")

BY_HISTORY_NAME = {
    names.LOSS: Series("train_loss", "The loss before the newest update."),
    names.PERPLEXITY: Series("train_perplexity", "The perplexity before the newest update."),
    names.GRAD_NORM: Series("train_grad_norm", "The global gradient norm, before clipping."),
    names.GRAD_NOISE_SCALE: Series("train_grad_noise_scale", "The critical batch size, estimated."),
    names.LEARNING_RATE: Series("train_learning_rate", "The learning rate."),
    names.PARAM_NORM: Series("train_param_norm", "The global parameter norm."),
    names.DATA_WAIT_SECONDS: Series("train_data_wait_seconds", "The newest step's wait for data."),
    names.EVAL_LOSS: Series("eval_loss", "The loss in the newest evaluation."),
    names.EVAL_PERPLEXITY: Series("eval_perplexity", "The perplexity in the newest evaluation."),
}
BY_HISTORY_FAMILY = {
    names.GRAD_NORM: Series("train_layer_grad_norm", "A layer's gradient norm.", "layer"),
    names.PARAM_NORM: Series("train_layer_param_norm", "A layer's parameter norm.", "layer"),
    names.UPDATE_RATIO: Series(
        "train_layer_update_ratio", "Update norm over weight norm.", "layer"
    ),
    names.EVAL: EVAL_AUX,
}

# These start at zero, so that increase() sees a first restart.
_USUAL_RESTARTS = {"crashed": 0, "hung": 0, "worker_lost": 0}


def cluster_samples(cluster: Cluster) -> Iterator[Sample]:
    for job_state in job_pb2.JobState.values()[1:]:
        yield JOBS, cluster.job_counts[job_state], job_state_name(job_state)
    workers = cluster.workers.values()
    states = Counter(worker.state for worker in workers)
    for state in worker_pb2.WorkerState.values()[1:]:
        yield WORKERS, states[state], worker_state_name(state)
    busy = sum(len(worker.device_jobs) for worker in workers)
    free = sum(w.device_count - len(w.device_jobs) for w in workers if w.takes_jobs)
    yield DEVICES, busy, "busy"
    yield DEVICES, free, "free"
    yield DEVICES, sum(worker.device_count for worker in workers) - busy - free, "unavailable"
    # A sweep always keeps a few trials queued. While another one runs, they are not starved.
    served = {job.sweep_id for job in cluster.running.values() if job.trial}
    waiting = (job.queued_time for job in cluster.queue if job.sweep_id not in served)
    yield OLDEST_QUEUED, min(waiting, default=None), ""
    silent = (w for w in workers if w.lost and not w.is_retired)
    for worker in islice(silent, MAX_LABEL_VALUES):
        yield SILENT_WORKER, worker.last_seen_time, worker.id
    infos = (worker.info for worker in workers if not worker.lost)
    yield UNCONFINED, sum(not info.confines and bool(info.confinement_gap) for info in infos), ""
    sweeps = Counter(sweep.state for sweep in cluster.sweeps.values())
    for job_state in (job_pb2.JOB_STATE_QUEUED, job_pb2.JOB_STATE_RUNNING):
        yield SWEEPS, sweeps[job_state], job_state_name(job_state)


def user_samples(cluster: Cluster, now: float) -> Iterator[Sample]:
    """Yields each series for the users who have the most of it."""
    accounts = cluster.accounts
    for series, by_user in (
        (USER_USAGE, accounts.usage(now)),
        (USER_DEVICES, {user: account.devices for user, account in accounts.by_user.items()}),
        (USER_QUEUED, cluster.queue.count_by_user),
    ):
        for user, value in Counter(by_user).most_common(MAX_LABEL_VALUES):
            yield series, value, user


def exported_sweeps(cluster: Cluster) -> list[Sweep]:
    """Picks those that have not ended before the others, and the oldest first."""
    by_age = sorted(cluster.sweeps.values(), key=lambda sweep: (sweep.has_ended, sweep.number))
    return by_age[:MAX_SWEEPS]


def sweep_samples(sweep: Sweep) -> Iterator[Sample]:
    counts, best = ranking.counts(sweep), ranking.best(sweep)
    for name in map(trial_state_name, job_pb2.TrialState.values()[1:]):
        yield TRIALS, counts[name], name
    yield TARGET_TRIALS, sweep.settings.total, ""
    yield BEST_VALUE, best.value if best else None, sweep.settings.metric


def job_samples(job: Job, now: float) -> Iterator[Sample]:
    """Yields the samples of a job that has had at least one attempt."""
    is_running = job.state == job_pb2.JOB_STATE_RUNNING
    yield RUNNING_DEVICES, job.attempt.device_count * is_running, ""
    yield ATTEMPT_START, job.attempt.start_time if is_running else None, ""
    for cause, count in (_USUAL_RESTARTS | job.restarts).items():
        yield RESTARTS, count, cause
    if job.training.setup or job.training.step:
        yield from chain(_history(job), _steps(job, now), _time(job, now), _checkpoints(job))
        if is_running:
            yield from _hosts(job)


def _history(job: Job) -> Iterator[Sample]:
    counts: Counter[str] = Counter()
    for name, value in sorted(job.training.metrics.items()):
        family, _, member = name.partition("/")
        if series := BY_HISTORY_NAME.get(name):
            member = ""
        elif names.is_aux(name):
            series, member = TRAIN_AUX, name
        elif not member or not (series := BY_HISTORY_FAMILY.get(family)):
            continue
        counts[series.name] += 1
        if counts[series.name] <= MAX_LABEL_VALUES:
            yield series, value, member


def _steps(job: Job, now: float) -> Iterator[Sample]:
    training = job.training
    yield STEP, training.step, ""
    yield TARGET_STEP, job.steps or None, ""
    peak = training.recent_steps.peak_grad_norm(now)
    yield GRAD_NORM_MAX, training.metrics.get(names.GRAD_NORM) if peak is None else peak, ""
    if names.CLIPPED in training.metrics:
        yield CLIPPED, training.recent_steps.clipped_share(now), ""
    yield SKIPPED, training.skipped_steps, ""
    yield NON_FINITE, training.non_finite_time, ""
    yield SPIKES, training.loss_spikes, "loss"
    yield SPIKES, training.gradient_spikes, "gradient"


def _time(job: Job, now: float) -> Iterator[Sample]:
    speed, setup = goodput.steps_per_second(job, now), job.training.setup
    yield STEP_RATE, speed, ""
    yield EXAMPLE_RATE, speed * job.spec.batch_size, ""
    if setup and setup.tokens_per_step:
        yield TOKEN_RATE, speed * setup.tokens_per_step, ""
    if setup and setup.flops_per_step and setup.peak_flops_per_second:
        yield MFU, speed * setup.flops_per_step / setup.peak_flops_per_second, ""
    seconds = goodput.seconds_spent(job, now)
    yield GOODPUT, goodput.goodput(seconds), ""
    for use, amount in seconds.items():
        yield SPENT, amount, use


def _checkpoints(job: Job) -> Iterator[Sample]:
    training = job.training
    yield CHECKPOINTS, training.checkpoint_count, ""
    yield CHECKPOINT_DURATION, training.checkpoint_seconds, ""
    if training.checkpoint:
        yield CHECKPOINT_STEP, training.checkpoint.step, ""
        yield CHECKPOINT_TIME, training.checkpoint.time, ""


def _hosts(job: Job) -> Iterator[Sample]:
    """Yields the samples of each host. If there are too many, the slowest are kept."""
    ranks = job.attempt.ranks
    for rank in islice(sorted(ranks, key=lambda r: -r.data_wait_seconds), MAX_LABEL_VALUES):
        yield HOST_WAIT, rank.data_wait_seconds, rank.worker_id
    for rank in islice(sorted(ranks, key=lambda r: -(r.probe_seconds or 0)), MAX_LABEL_VALUES):
        yield HOST_PROBE, rank.probe_seconds, rank.worker_id
