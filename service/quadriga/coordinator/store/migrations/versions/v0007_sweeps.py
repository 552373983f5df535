"""Adds sweeps and their trials."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "sweeps",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("request_id", sa.Text),
        sa.Column("end_time", sa.Double),
        sa.Column("bundle_digest", sa.Text),
        sa.Column("spec", sa.LargeBinary, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_index("sweeps_by_id", "sweeps", ["id"], unique=True)
    op.create_index("sweeps_by_request_id", "sweeps", ["request_id"], unique=True)
    op.create_index("sweeps_by_end_time", "sweeps", ["end_time"])
    op.create_table(
        "trials",
        sa.Column("sweep_id", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("job_id", sa.Text, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_index("trials_by_job", "trials", ["job_id"], unique=True)
