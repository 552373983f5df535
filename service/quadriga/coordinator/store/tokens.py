"""Tokens in the database. A revoked one keeps its row, so that nothing can bring it back."""

import dataclasses
from collections.abc import Iterable

from sqlalchemy import Engine, inspect, select

from quadriga.coordinator.access.tokens import Token
from quadriga.coordinator.store import schema
from quadriga.coordinator.store.write_batch import WriteBatch
from quadriga.coordinator.store.writer import StoreWriter
from quadriga.wire.security.tokens import Role


def read_tokens(engine: Engine) -> list[Token]:
    with engine.connect() as connection:
        # A standby may be here before the leader has made the table.
        if not inspect(connection).has_table(schema.tokens.name):
            return []
        return [
            Token(row.sha256, row.name, Role(row.role), row.create_time, row.revoke_time)
            for row in connection.execute(select(schema.tokens))
        ]


def token_batch(tokens: Iterable[Token]) -> WriteBatch:
    rows = [dataclasses.asdict(token) | {"role": token.role.value} for token in tokens]
    return WriteBatch(rows={schema.tokens: rows})


def import_first_tokens(engine: Engine, writer: StoreWriter, first_tokens: Iterable[Token]) -> None:
    known = {token.sha256 for token in read_tokens(engine)}
    writer.commit(token_batch(token for token in first_tokens if token.sha256 not in known))
