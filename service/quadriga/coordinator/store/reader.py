"""The database's queries. Each blocks on a connection of its own, so call them from a thread."""

import json
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Engine, Executable, exists, func, inspect, or_, select, tuple_

from quadriga.coordinator.access.tokens import Token
from quadriga.coordinator.model.accounts import Account
from quadriga.coordinator.model.entities import Attempt, Job, JobState, Worker
from quadriga.coordinator.model.sweep import Sweep, Trial
from quadriga.coordinator.store import schema, step_queries, step_rows
from quadriga.coordinator.store.records import decode
from quadriga.coordinator.store.schema import attempts, jobs, log_lines, media, sweeps, trials
from quadriga.v1 import job_pb2, spec_pb2, worker_pb2
from quadriga.wire.media_budget import MIN_COUNTED_BYTES, MediaKey
from quadriga.wire.security.tokens import Role
from quadriga.wire.step_blocks import merged

# Well below gRPC's default limit of 4 MiB for a message, which tools such as grpcurl keep.
PAGE_BYTES = 2 * 2**20
LOG_PAGE_LINES = 1_000
_STEPS_PER_FETCH = 1_024


class Snapshot(NamedTuple):
    workers: list[Worker]
    jobs: list[Job]
    job_counts: dict[JobState, int]
    last_turn: int
    sweeps: list[Sweep]
    accounts: list[Account]


class Entry(NamedTuple):
    """A job or a sweep in the web page's list."""

    number: int
    id: str
    state: JobState
    # Still serialized, since only a search reads it.
    spec: bytes


class StoreReader:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def snapshot(self, ended_since: float) -> Snapshot:
        """Loads what a leader holds in memory: the workers, and the live and lately ended jobs."""
        live = self._jobs(or_(jobs.c.end_time.is_(None), jobs.c.end_time > ended_since))
        by_state = select(jobs.c.state, func.count()).group_by(jobs.c.state)
        job_counts = dict(self._rows(by_state))
        # A deleted job's number is not free while rows still carry it.
        taken = (jobs.c.turn, schema.remains.c.job_number, sweeps.c.number)
        last_turn = max(self._first(select(func.max(column))) or 0 for column in taken)
        recent = self._sweeps(or_(sweeps.c.end_time.is_(None), sweeps.c.end_time > ended_since))
        accounts = [decode(Account, row.record) for row in self._rows(select(schema.accounts))]
        return Snapshot(self.workers(), live, job_counts, last_turn, recent, accounts)

    def workers(self) -> list[Worker]:
        return [
            decode(Worker, row.record, info=worker_pb2.WorkerInfo.FromString(row.info))
            for row in self._rows(select(schema.workers))
        ]

    def tokens(self) -> list[Token]:
        # A standby may be here before the leader has made the table.
        if not inspect(self._engine).has_table(schema.tokens.name):
            return []
        return [
            Token(row.sha256, row.name, Role(row.role), row.create_time, row.revoke_time)
            for row in self._rows(select(schema.tokens))
        ]

    def jobs_with_ids(self, job_ids: Collection[str]) -> list[Job]:
        return self._jobs(jobs.c.id.in_(job_ids))

    def jobs_of_other_homes(self, home: str) -> list[Job]:
        """Returns the jobs whose recorded home is not `home`. It works only on SQLite."""
        return self._jobs(func.instr(jobs.c.record, f'"home":{json.dumps(home)}') == 0)

    def job_ids_beginning(self, prefix: str, limit: int) -> list[str]:
        query = select(jobs.c.id).where(jobs.c.id.startswith(prefix, autoescape=True))
        return self._column(query.order_by(jobs.c.id).limit(limit))

    def request_ids(self, after: str, limit: int) -> list[str]:
        column = jobs.c.request_id
        return self._column(select(column).where(column > after).order_by(column).limit(limit))

    def job_id_of_request(self, request_id: str) -> str | None:
        return self._first(select(jobs.c.id).where(jobs.c.request_id == request_id))

    def newest_job_ids(
        self,
        before_number: int | None,
        states: Collection[JobState],
        limit: int,
        sweep_id: str = "",
    ) -> list[str]:
        query = select(jobs.c.id).order_by(jobs.c.number.desc()).limit(limit)
        if sweep_id:
            query = query.join(trials, trials.c.job_id == jobs.c.id)
            query = query.where(trials.c.sweep_id == sweep_id)
        if before_number is not None:
            query = query.where(jobs.c.number < before_number)
        if states:
            query = query.where(jobs.c.state.in_(states))
        return self._column(query)

    def job_entries(self, states: Collection[JobState], limit: int | None) -> list[Entry]:
        """Lists the newest jobs in these states, or in any, that are no trials."""
        is_trial = exists().where(trials.c.job_id == jobs.c.id)
        query = select(jobs.c.number, jobs.c.id, jobs.c.state, jobs.c.spec).where(~is_trial)
        if states:
            query = query.where(jobs.c.state.in_(states))
        return [
            Entry(*row) for row in self._rows(query.order_by(jobs.c.number.desc()).limit(limit))
        ]

    def sweep_entries(self) -> list[Entry]:
        query = select(sweeps.c.number, sweeps.c.id, sweeps.c.record, sweeps.c.spec)
        return [
            Entry(number, sweep_id, decode(Sweep, record, spec=spec_pb2.JobSpec()).state, spec)
            for number, sweep_id, record, spec in self._rows(query)
        ]

    def trial_job_counts(self) -> dict[JobState, int]:
        query = select(jobs.c.state, func.count()).join(trials, trials.c.job_id == jobs.c.id)
        return dict(self._rows(query.group_by(jobs.c.state)))

    def sweeps_with_ids(self, sweep_ids: Collection[str]) -> list[Sweep]:
        return self._sweeps(sweeps.c.id.in_(sweep_ids))

    def sweep_id_of_request(self, request_id: str) -> str | None:
        return self._first(select(sweeps.c.id).where(sweeps.c.request_id == request_id))

    def newest_sweep_ids(self, before_number: int | None, limit: int) -> list[str]:
        query = select(sweeps.c.id).order_by(sweeps.c.number.desc()).limit(limit)
        if before_number is not None:
            query = query.where(sweeps.c.number < before_number)
        return self._column(query)

    def history(
        self, job_number: int, wanted: Sequence[int]
    ) -> tuple[list[job_pb2.StepMetrics], int]:
        """Reads the steps `wanted`, which must be ascending, until they fill a page.

        It also returns how many of `wanted` it has looked for.
        """
        found: list[job_pb2.StepMetrics] = []
        size_bytes = 0
        with self._engine.connect() as connection:
            for row in step_queries.steps_at(connection, job_number, wanted):
                size_bytes += row.ByteSize()
                if found and size_bytes > PAGE_BYTES:
                    return found, wanted.index(found[-1].step) + 1
                found.append(row)
        return found, len(wanted)

    def history_blocks(self, job_number: int, wanted: range) -> tuple[list[job_pb2.StepBlock], int]:
        """Does what `history` does, for consecutive steps and without an object for each."""
        found: list[job_pb2.StepBlock] = []
        size_bytes = 0
        with self._engine.connect() as connection:
            for start in range(0, len(wanted), _STEPS_PER_FETCH):
                some = wanted[start : start + _STEPS_PER_FETCH]
                rows = list(step_queries.rows_at(connection, job_number, some))
                cut = (b.after(some[0] - 1).up_to(some[-1]) for b in step_rows.blocks_of(rows))
                for block in merged(filter(None, cut)):
                    message = block.to_message()
                    size_bytes += message.ByteSize()
                    if found and size_bytes > PAGE_BYTES:
                        return found, wanted.index(block.first_step)
                    found.append(message)
        return found, len(wanted)

    def history_at(self, job_number: int, wanted: Sequence[int]) -> list[job_pb2.StepMetrics]:
        """Reads the ascending steps `wanted`, however large."""
        with self._engine.connect() as connection:
            return list(step_queries.steps_at(connection, job_number, wanted))

    def history_columns(
        self, job_number: int, wanted: range, names: Sequence[str]
    ) -> dict[str, step_rows.Column]:
        """Reads some metrics at the ascending steps `wanted`, without an object for each step."""
        with self._engine.connect() as connection:
            rows = step_queries.rows_at(connection, job_number, wanted)
            return step_rows.columns_of(step_rows.blocks_of(rows), wanted, names)

    def history_before(self, job_number: int, step: int, count: int) -> list[job_pb2.StepMetrics]:
        """Reads the last evaluation and the last `count` steps up to `step`, oldest first."""
        with self._engine.connect() as connection:
            last = step_queries.last_steps(connection, job_number, step, count)
            evaluation = step_queries.last_evaluation(connection, job_number, step)
        if evaluation and all(row.step > evaluation.step for row in last):
            return [evaluation, *last]
        return last

    def skipped_after(self, job_number: int, step: int) -> list[job_pb2.StepMetrics]:
        """Lists the steps after `step` whose update was skipped, without their values."""
        with self._engine.connect() as connection:
            skipped = step_queries.skipped_after(connection, job_number, step)
            return [job_pb2.StepMetrics(step=number) for number in skipped]

    def has_unmerged_histories(self) -> bool:
        return bool(self._first(select(exists().select_from(schema.unmerged_histories))))

    def log(self, job_number: int, after_sequence: int) -> list[job_pb2.LogLine]:
        """Reads one page of a job's log."""
        query = (
            select(log_lines.c.message)
            .where(log_lines.c.job_number == job_number, log_lines.c.sequence > after_sequence)
            .order_by(log_lines.c.sequence)
            .limit(LOG_PAGE_LINES)
        )
        page, size_bytes = [], 0
        for message in self._column(query):
            page.append(job_pb2.LogLine.FromString(message))
            if (size_bytes := size_bytes + len(message)) > PAGE_BYTES:
                break
        return page

    def media(
        self,
        job_number: int,
        most: int,
        after: MediaKey,
        after_step: int,
        name: str,
        step: int | None,
    ) -> tuple[list[job_pb2.Media], bool]:
        """Reads one page of a job's media, and tells whether there is another."""
        key = media.c.step, media.c.name
        chosen = [media.c.job_number == job_number, media.c.step > after_step, tuple_(*key) > after]
        chosen += [media.c.name == name] if name else []
        chosen += [media.c.step == step] if step is not None else []
        lengths = select(func.length(media.c.message)).where(*chosen).order_by(*key)
        sizes = self._column(lengths.limit(most + 1))
        count = max(1, bisect(list(accumulate(sizes[:most])), PAGE_BYTES))
        messages = self._column(select(media.c.message).where(*chosen).order_by(*key).limit(count))
        return list(map(job_pb2.Media.FromString, messages)), len(sizes) > count

    def media_at(self, job_number: int, step: int, name: str) -> job_pb2.Media | None:
        key = media.c.job_number == job_number, media.c.step == step, media.c.name == name
        message = self._first(select(media.c.message).where(*key))
        return job_pb2.Media.FromString(message) if message else None

    def media_keys(self, job_number: int, after_step: int) -> tuple[Sequence[MediaKey], int]:
        """Lists a job's media after a step, and counts those of all its steps."""
        of_job, step = media.c.job_number == job_number, media.c.step
        keys = select(step, media.c.name).where(of_job, step > after_step).order_by(step)
        return self._rows(keys), self._first(select(func.count()).where(of_job)) or 0

    def media_sizes(self, job_number: int) -> dict[MediaKey, int]:
        """Returns the bytes that each of a job's media counts as."""
        query = select(media.c.step, media.c.name, func.length(media.c.message))
        rows = self._rows(query.where(media.c.job_number == job_number))
        return {(step, name): max(size, MIN_COUNTED_BYTES) for step, name, size in rows}

    def bundle_chunk_count(self, digest: str) -> int | None:
        """Returns None unless the whole bundle is stored."""
        bundles = schema.bundles.c
        return self._first(select(bundles.chunk_count).where(bundles.digest == digest))

    def bundle_chunk(self, digest: str, position: int) -> bytes:
        chunks = schema.bundle_chunks.c
        query = select(chunks.data).where(chunks.digest == digest, chunks.position == position)
        return bytes(self._column(query)[0])

    def bundle_positions(self, digest: str) -> Sequence[int]:
        chunks = schema.bundle_chunks.c
        return self._column(select(chunks.position).where(chunks.digest == digest))

    def unused_bundles(self, stored_before: float, only: str | None = None) -> Sequence[str]:
        """Lists the digests that no job needs, including those of interrupted uploads."""
        digest, whole = schema.bundle_chunks.c.digest, schema.bundles.c
        is_used = exists().where(jobs.c.bundle_digest == digest, ~jobs.c.expired)
        is_recent = exists().where(whole.digest == digest, whole.store_time >= stored_before)
        is_inherited = exists().where(schema.inherited_bundles.c.digest == digest)
        is_swept = exists().where(sweeps.c.bundle_digest == digest, sweeps.c.end_time.is_(None))
        query = select(digest).distinct().where(~is_used, ~is_inherited, ~is_swept, ~is_recent)
        return self._column(query.where(digest == only) if only else query)

    def job_ids_to_expire(self, ended_before: float, limit: int) -> Sequence[str]:
        query = select(jobs.c.id).where(jobs.c.end_time < ended_before, ~jobs.c.expired)
        return self._column(query.limit(limit))

    def next_job_to_purge(self) -> int | None:
        """Returns the number of a job whose steps, media and log lines are still to be deleted."""
        return self._first(select(func.min(schema.remains.c.job_number)))

    def _rows(self, query: Executable) -> Sequence[Any]:
        with self._engine.connect() as connection:
            return connection.execute(query).all()

    def _column(self, query: Executable) -> list[Any]:
        return [row[0] for row in self._rows(query)]

    def _first(self, query: Executable) -> Any | None:
        return next(iter(self._column(query)), None)

    def _sweeps(self, condition: ColumnElement[bool]) -> list[Sweep]:
        if not (rows := self._rows(select(sweeps).where(condition).order_by(sweeps.c.number))):
            return []
        trials_of: defaultdict[str, list[Trial]] = defaultdict(list)
        query = select(trials).join(sweeps, sweeps.c.id == trials.c.sweep_id).where(condition)
        for row in self._rows(query.order_by(trials.c.number)):
            trials_of[row.sweep_id].append(decode(Trial, row.record))
        read_spec = spec_pb2.JobSpec.FromString
        return [
            decode(Sweep, row.record, spec=read_spec(row.spec), trials=trials_of[row.id])
            for row in rows
        ]

    def _jobs(self, condition: ColumnElement[bool]) -> list[Job]:
        attempts_of: defaultdict[int, list[Attempt]] = defaultdict(list)
        with self._engine.connect() as connection:
            rows = connection.execute(select(jobs).where(condition)).all()
            for row in connection.execute(
                select(attempts)
                .join(jobs, jobs.c.number == attempts.c.job_number)
                .where(condition)
                .order_by(attempts.c.number)
            ):
                attempts_of[row.job_number].append(decode(Attempt, row.record))
        read_spec = spec_pb2.JobSpec.FromString
        return [
            decode(Job, row.record, spec=read_spec(row.spec), attempts=attempts_of[row.number])
            for row in rows
        ]
