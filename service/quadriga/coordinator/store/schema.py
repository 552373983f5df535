"""The tables. A change here needs a migration, and a test checks that they agree."""

from sqlalchemy import Column, Index, MetaData, Table, text
from sqlalchemy.types import BigInteger, Boolean, Double, Integer, LargeBinary, Text

metadata = MetaData()

# Marks a column that keeps its first value, so that saving a row again leaves its index alone.
FIXED = {"fixed": True}

# A `record` is the JSON of a class in model/. Only what queries need has a column.
jobs = Table(
    "jobs",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, info=FIXED),
    Column("request_id", Text, info=FIXED),
    Column("state", Integer, nullable=False),
    Column("turn", BigInteger, nullable=False),
    Column("end_time", Double),
    Column("spec", LargeBinary, nullable=False),
    Column("record", Text, nullable=False),
    Column("bundle_digest", Text),
    Column("expired", Boolean, nullable=False),
    Index("jobs_by_id", "id", unique=True),
    Index("jobs_by_request_id", "request_id", unique=True),
    Index("jobs_by_state", "state", "number"),
    Index("jobs_by_end_time", "end_time"),
    Index("jobs_by_bundle", "bundle_digest"),
    Index(
        "jobs_to_expire",
        "end_time",
        sqlite_where=text("end_time IS NOT NULL AND expired = 0"),
        postgresql_where=text("end_time IS NOT NULL AND NOT expired"),
    ),
)

attempts = Table(
    "attempts",
    metadata,
    Column("job_number", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("record", Text, nullable=False),
)

sweeps = Table(
    "sweeps",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, info=FIXED),
    Column("request_id", Text, info=FIXED),
    Column("end_time", Double),
    Column("bundle_digest", Text),
    Column("spec", LargeBinary, nullable=False),
    Column("record", Text, nullable=False),
    Index("sweeps_by_id", "id", unique=True),
    Index("sweeps_by_request_id", "request_id", unique=True),
    Index("sweeps_by_end_time", "end_time"),
)

# The step and value of a trial that has not ended may be newer in its job's record.
trials = Table(
    "trials",
    metadata,
    Column("sweep_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("job_id", Text, nullable=False, info=FIXED),
    Column("record", Text, nullable=False),
    Index("trials_by_job", "job_id", unique=True),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("info", LargeBinary, nullable=False),
    Column("record", Text, nullable=False),
)

# A `message` is protobuf, which keeps NaN and infinity on every database. It is a StepBlock from
# `first_step` to `step`, or without a `first_step` one StepMetrics; see step_rows.py.
steps = Table(
    "steps",
    metadata,
    Column("job_number", BigInteger, primary_key=True),
    Column("step", BigInteger, primary_key=True),
    Column("evaluated", Boolean, nullable=False),
    Column("message", LargeBinary, nullable=False),
    Column("first_step", BigInteger),
    Index(
        "evaluated_steps",
        "job_number",
        "step",
        sqlite_where=text("evaluated = 1"),
        postgresql_where=text("evaluated"),
    ),
)

# The jobs whose steps after `after_step` may still have a row each, as in schema 0005 and before.
unmerged_histories = Table(
    "unmerged_histories",
    metadata,
    Column("job_number", BigInteger, primary_key=True, autoincrement=False),
    Column("after_step", BigInteger, nullable=False),
)

# The images and texts of evaluations. A `message` is a job_pb2.Media.
media = Table(
    "media",
    metadata,
    Column("job_number", BigInteger, primary_key=True),
    Column("step", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("message", LargeBinary, nullable=False),
)

log_lines = Table(
    "log_lines",
    metadata,
    Column("job_number", BigInteger, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("message", LargeBinary, nullable=False),
)

# A revoked token keeps its row, so that nothing can bring it back.
tokens = Table(
    "tokens",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("create_time", Double, nullable=False),
    Column("revoke_time", Double),
)

# Each user's recent device-seconds and grants. A `record` is an Account of model/accounts.py.
accounts = Table(
    "accounts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("record", Text, nullable=False),
)

# The deleted and expired jobs whose steps, media and log lines are not all gone yet.
remains = Table(
    "remains", metadata, Column("job_number", BigInteger, primary_key=True, autoincrement=False)
)

# A bundle has a row here once all its chunks are stored.
bundles = Table(
    "bundles",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("chunk_count", Integer, nullable=False),
    Column("store_time", Double, nullable=False),
)

# The bundles of its parents that a fork needs to replay their steps.
inherited_bundles = Table(
    "inherited_bundles",
    metadata,
    Column("job_number", BigInteger, primary_key=True),
    Column("digest", Text, primary_key=True),
    Index("inherited_bundles_by_digest", "digest"),
)

bundle_chunks = Table(
    "bundle_chunks",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
