"""Applies a trainer's events to its job, each event once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from google.protobuf.timestamp_pb2 import Timestamp

from quadriga.coordinator.model import goodput
from quadriga.coordinator.model.entities import Attempt, Cause, Job, Rank, Worker
from quadriga.coordinator.model.training import Checkpoint, Event, TrainerSetup
from quadriga.coordinator.state import (
    bundle_changes,
    jobs,
    media_reports,
    profiles,
    quarantine,
    report_limits,
    sweeps,
)
from quadriga.coordinator.state.cluster import Cluster
from quadriga.coordinator.sweeps.progress import follow
from quadriga.v1 import job_pb2
from quadriga.v1.agent_service_pb2 import ReconcileRequest, TrainerReport
from quadriga.v1.trainer_pb2 import PHASE_SAVING, Progress, Saved, Started, TrainerEvent
from quadriga.wire.device_faults import device_fault
from quadriga.wire.errors import shortened
from quadriga.wire.jobs.spec_message import set_fields
from quadriga.wire.step_blocks import StepBlock, StepLike, from_rows, joined_messages

MAX_DETAIL_LENGTH = 16_000
MAX_EVENT_LENGTH = 2_000

Steps = Sequence[StepLike]
# For each job that rolls back, by its id: the end of the history that remains, oldest first, and
# the skipped steps among those that go.
EarlierSteps = Mapping[str, Steps]

# The outcomes that a trainer or its agent may report. Any other is taken for a crash.
_EXITS = (
    job_pb2.OUTCOME_SUCCEEDED,
    job_pb2.OUTCOME_STOPPED,
    job_pb2.OUTCOME_FAILED,
    job_pb2.OUTCOME_HUNG,
    job_pb2.OUTCOME_PEER_LOST,
    job_pb2.OUTCOME_HOST_FAULT,
    job_pb2.OUTCOME_STORAGE_FAULT,
)


def rollbacks(cluster: Cluster, request: ReconcileRequest) -> list[tuple[Job, int]]:
    """Lists the jobs that the request may roll back, and to which step. Each needs EarlierSteps."""
    return [
        (job, event.started.restored_step)
        for report in request.trainers
        if (job := cluster.running.get(report.job_id))
        and job.attempt.number == report.attempt
        and not job.attempt.started
        and not job.attempt.is_replay
        for event in report.events
        if event.HasField("started") and event.started.restored_step < job.training.step
    ]


def apply_report(
    cluster: Cluster, worker: Worker, report: TrainerReport, earlier: EarlierSteps, now: float
) -> None:
    job = cluster.jobs.get(report.job_id)
    if not report.events or not job or job.expired or not 0 < report.attempt <= len(job.attempts):
        return
    attempt = job.attempts[report.attempt - 1]
    is_live = attempt.end_time is None
    indices = (i for i, rank in enumerate(attempt.ranks) if rank.worker_id == worker.id)
    index = worker.ranks.get(job.id) if is_live else next(indices, None)
    if index is None:
        return
    rank = attempt.ranks[index]
    known = max(0, rank.sequence + 1 - report.first_sequence)
    sequence = report.first_sequence + known - 1
    for run in _runs(report.events[known:]):
        if rank.exit:
            break
        event = run[0]
        rank.sequence = sequence = sequence + len(run)
        cluster.save(job, attempt)
        # Keep the log of a rank that outlived its attempt: it often explains the end.
        if event.HasField("log"):
            if (text := report_limits.limited_line(attempt, rank, event.log.text, now)) is not None:
                time = event.log.time if event.log.HasField("time") else event.time
                _log(cluster, job, attempt, index, time, text)
        elif event.HasField("files_read"):
            bundle_changes.note_reads(cluster, job, attempt, rank, event.files_read.paths, now)
        elif is_live and event.HasField("progress"):
            _progress(cluster, job, index, run, now)
        elif is_live:
            if index == 0:
                _apply_from_rank_0(cluster, job, event, earlier.get(job.id, ()), now)
            _apply_from_any_rank(cluster, job, rank, event, now)
    if is_live and rank.exit:
        jobs.review(cluster, job, now)


def _runs(events: Iterable[TrainerEvent]) -> Iterator[list[TrainerEvent]]:
    """Groups consecutive progress, of which a call brings much when the cluster is large."""
    for joins, run in groupby(events, lambda e: e.HasField("progress") and not e.progress.steps):
        alike = list(run)
        yield from [alike] if joins else ([event] for event in alike)


def _log(
    cluster: Cluster, job: Job, attempt: Attempt, rank: int, time: Timestamp, text: str
) -> None:
    job.log_sequence += 1
    line = job_pb2.LogLine(
        sequence=job.log_sequence, attempt=attempt.number, rank=rank, time=time, text=text
    )
    cluster.changes.logs.append((job.number, line))


def _apply_from_any_rank(
    cluster: Cluster, job: Job, rank: Rank, event: TrainerEvent, now: float
) -> None:
    match event.WhichOneof("kind"):
        case "profiled":
            profiles.note_answer(job, rank.worker_id, event.profiled)
        case "stalled":
            detail = (
                f"No progress for {event.stalled.silent_seconds:.0f} s on {rank.worker_id}. "
                f"The log has every trainer's stacks. {event.stalled.advice[:MAX_EVENT_LENGTH]}"
            ).rstrip()
            time = _seconds(event.time, now)
            rank.stall = rank.stall or Cause(job_pb2.OUTCOME_HUNG, detail, rank.worker_id, time)
            jobs.note_trouble(cluster, job, now)
        case "exited":
            reported = event.exited.outcome
            outcome = reported if reported in _EXITS else job_pb2.OUTCOME_CRASHED
            # The end of a traceback says the most.
            detail = shortened(event.exited.detail, MAX_DETAIL_LENGTH)
            blamed = "" if outcome == job_pb2.OUTCOME_SUCCEEDED else rank.worker_id
            cause = Cause(outcome, detail, blamed, _seconds(event.time, now))
            if outcome == job_pb2.OUTCOME_HOST_FAULT:
                # An unhealthy worker gets no attempt until it is mended, so this cannot repeat.
                # After a device's fault it only waits a while, so that can.
                is_sidelined = cluster.workers[rank.worker_id].unhealthy_reason
                cause.uses_retry = not is_sidelined or bool(device_fault(detail))
            jobs.note_exit(cluster, job, rank, cause, now)


def _apply_from_rank_0(
    cluster: Cluster, job: Job, event: TrainerEvent, earlier: Steps, now: float
) -> None:
    time = _seconds(event.time, now)
    match event.WhichOneof("kind"):
        case "rendezvous" if not job.attempt.rendezvous_address:
            job.attempt.rendezvous_address = event.rendezvous.address
            cluster.notify_gang(job)
        case "started" if not job.attempt.started:
            _started(cluster, job, event.started, earlier, time)
        case "media" if job.attempt.started:
            if complaint := media_reports.add(cluster, job, event.media):
                _log(cluster, job, job.attempt, 0, Timestamp(seconds=int(now)), complaint)
        case "saved":
            _note_checkpoints(job, event.saved, time)
            job.training.checkpoint_count += 1
            job.training.checkpoint_seconds = event.saved.duration_seconds
        case "job_event":
            note = event.job_event
            message = note.message[:MAX_EVENT_LENGTH]
            job.training.add_event(Event(note.kind, note.step, _seconds(note.time, time), message))


def _started(cluster: Cluster, job: Job, started: Started, earlier: Steps, time: float) -> None:
    attempt, step = job.attempt, max(0, started.restored_step)
    attempt.started = True
    attempt.restored_step = attempt.last_step = step
    if job.fork and (attempt.is_replay or step < job.fork.step):
        # The history up to the fork's step is the parent's, and stands whatever is replayed.
        attempt.is_replay = True
        _note_checkpoints(job, started, time)
        return
    attempt.microbatch_size = started.setup.microbatch_size
    attempt.versions = report_limits.limited_versions(started.versions)
    attempt.device_kind = started.device_kind[: report_limits.MAX_VERSION_CHARS]
    before, job.training.setup = job.training.setup, TrainerSetup(**set_fields(started.setup))
    if before and step:  # Only the attempt that starts afresh reads `init_from`.
        job.training.setup.init_from = before.init_from
    _note_checkpoints(job, started, time)
    # The trainer has noted beside its checkpoint which data was allowed.
    job.allows_changed_data = False
    if step < job.training.step:
        goodput.record_rollback(job, step)
        job.training.roll_back(step, earlier)
        cluster.changes.void_steps(job, after=step)
    if job.trial:
        follow(job.trial, job)
    # Media come before their step, so even without a rollback some may be ahead of the history.
    cluster.changes.void_media(job, after=job.training.step)
    cluster.notifications.job_ids.add(job.id)


def _progress(
    cluster: Cluster, job: Job, index: int, events: Sequence[TrainerEvent], now: float
) -> None:
    attempt, rank = job.attempt, job.attempt.ranks[index]
    had_stepped = attempt.has_stepped
    bundle_changes.note_progress(job, rank)
    if index == 0:
        _add_steps(cluster, job, [event.progress for event in events], now)
    for event in events:
        progress = event.progress
        seconds = goodput.reported_seconds(progress.seconds_spent)
        rank.data_wait_seconds += seconds.get(goodput.DATA, 0.0)
        if progress.HasField("probe_seconds"):
            rank.probe_seconds = progress.probe_seconds
        if index == 0:
            _note_progress(job, progress, seconds, min(_seconds(event.time, now), now))
    if attempt.has_stepped and not had_stepped:
        quarantine.note_first_step(cluster, job, now)
        job.adopt_trial_bundle()
        cluster.notifications.job_ids.add(job.id)


def _note_progress(job: Job, progress: Progress, seconds: dict[str, float], time: float) -> None:
    attempt, setup = job.attempt, job.training.setup
    attempt.last_step = max(attempt.last_step, progress.step)
    if setup and progress.flops_per_step:
        setup.flops_per_step = progress.flops_per_step
    attempt.saving = progress.phase == PHASE_SAVING
    if attempt.is_replay:  # Its steps run for the second time.
        seconds[goodput.LOST] = seconds.pop(goodput.STEPS, 0.0)
    goodput.record_progress(job, seconds, time)


def _add_steps(cluster: Cluster, job: Job, reports: Sequence[Progress], now: float) -> None:
    attempt, training = job.attempt, job.training
    for block in _readable_blocks(cluster, job, reports, now):
        if not (block := block.after(training.history_step)):
            continue
        if not report_limits.are_within_limits(block.names):
            block = _drop_excess_metrics(cluster, job, block, now)
        # Steps up to the restored one ran earlier, and only fill the history.
        if timed := block.after(max(attempt.restored_step, training.step)):
            training.recent_steps.add(attempt.number, timed, now)
            training.timed_steps += len(timed)
        training.add_steps(block)
        sweeps.note_steps(cluster, job, block)
        cluster.changes.steps[job.number].append(block)
        attempt.last_step = max(attempt.last_step, block.last_step)


def _readable_blocks(
    cluster: Cluster, job: Job, reports: Sequence[Progress], now: float
) -> Iterator[StepBlock]:
    """Leaves out a malformed block, and says so in the log."""
    if rows := reports[0].steps:
        yield from from_rows(rows)
    fault = None
    for message in joined_messages(block for progress in reports for block in progress.blocks):
        try:
            yield StepBlock.from_message(message)
        except ValueError as error:
            fault = fault or report_limits.MALFORMED_STEPS.format(error)
    attempt = job.attempt
    if fault and (text := report_limits.limited_line(attempt, attempt.ranks[0], fault, now)):
        _log(cluster, job, attempt, 0, Timestamp(seconds=int(now)), text)


def _drop_excess_metrics(cluster: Cluster, job: Job, block: StepBlock, now: float) -> StepBlock:
    if not job.attempt.has_too_many_metrics:
        job.attempt.has_too_many_metrics = True
        time = Timestamp(seconds=int(now))
        _log(cluster, job, job.attempt, 0, time, report_limits.TOO_MANY_NAMES)
    return block.only(report_limits.limited_names(block.names))


def _note_checkpoints(job: Job, reported: Started | Saved, time: float) -> None:
    training = job.training
    if reported.checkpoint.step > training.furthest_saved_step:
        training.furthest_saved_step = reported.checkpoint.step
        job.retries.failures = job.retries.storage_faults = 0
    if job.fork:
        job.fork.saved_step, job.fork.inheritance = reported.checkpoint.step, None
    # Never forget a checkpoint: knowing of it keeps a later trainer from starting from scratch.
    training.checkpoint = _checkpoint(reported.checkpoint, time) or training.checkpoint
    training.best_checkpoint = _checkpoint(reported.best_checkpoint, time)


def _checkpoint(message: job_pb2.Checkpoint, time: float) -> Checkpoint | None:
    if not message.path:
        return None
    return Checkpoint(message.step, message.path, _seconds(message.create_time, time))


def _seconds(timestamp: Timestamp, default: float) -> float:
    """Converts to Unix seconds, with `default` for a time that is unset or implausible."""
    is_plausible = 0 < timestamp.seconds < 2**35
    return timestamp.seconds + timestamp.nanos / 1e9 if is_plausible else default
