"""Durable runs in PostgreSQL."""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NoReturn, TypeVar

import anyio

from ditto_trio.checkpoints import CheckpointError, SqlCheckpointStore

from ._pool import Connection, Format, Pool

T = TypeVar("T")

_VERSION_1 = (
    """CREATE TABLE ditto_runs (
        id text COLLATE "C" PRIMARY KEY, status text NOT NULL, owner text, lapses_at float8 NOT NULL,
        created_at float8 NOT NULL, updated_at float8 NOT NULL
    )""",
    """CREATE TABLE ditto_run_entries (
        run_id text COLLATE "C" REFERENCES ditto_runs ON DELETE CASCADE, key text COLLATE "C",
        value text NOT NULL, PRIMARY KEY (run_id, key)
    )""",
)
_FORMAT = Format("checkpoint store", [_VERSION_1])

# Whole writes in one statement: they are the commonest, and a frozen process cannot stall inside one.
# Each run is looked up by itself, so that the plan is the same whatever the sizes of the tables.
_WRITE = """
    WITH owned AS (
        SELECT run.id, given.entries
        FROM json_to_recordset(?::json) AS given (id text, owner text, entries json),
        LATERAL (SELECT id FROM ditto_runs WHERE id = given.id AND owner = given.owner {lock}) AS run
    ), renewed AS (
        UPDATE ditto_runs SET lapses_at = {now} + ?, updated_at = {now}
        WHERE id = ANY (ARRAY (SELECT id FROM owned))
    ), changes AS (
        SELECT id, key, value FROM owned, json_each_text(entries)
    ), removed AS (
        DELETE FROM ditto_run_entries
        WHERE run_id = ANY (ARRAY (SELECT id FROM changes WHERE value IS NULL))
            AND (run_id, key) IN (SELECT id, key FROM changes WHERE value IS NULL)
    ), stored AS (
        INSERT INTO ditto_run_entries SELECT * FROM changes WHERE value IS NOT NULL
        ON CONFLICT (run_id, key) DO UPDATE SET value = excluded.value
    )
    SELECT id FROM owned"""

_SPELLINGS = {
    "?": "%s",
    "{now}": "date_part('epoch', statement_timestamp())",
    "{key}": 'text COLLATE "C"',
    "{for_update}": "FOR UPDATE",
    "{skip_locked}": "FOR UPDATE SKIP LOCKED",
}
_LISTEN_AGAIN_AFTER = 1.0


class _OneStatement(partial[T]):
    """A write that needs no transaction around it."""


class PostgresCheckpointStore(SqlCheckpointStore):
    """A `CheckpointStore` for runs that move between machines. `async with` creates its tables if need be.

    `dsn` is a libpq connection string.
    """

    dialect = "postgres"

    def __init__(self, dsn: str, *, max_connections: int = 10) -> None:
        self._pool = Pool(dsn, _FORMAT, CheckpointError, max_connections=max_connections)
        super().__init__(self._pool)

    async def listen(self, channel: str, listener: Callable[[str], None]) -> NoReturn:
        """Give `listener` each payload that `pg_notify` sends on `channel`, until cancelled."""
        while True:
            await self._pool.listen(channel, listener)
            await anyio.sleep(_LISTEN_AGAIN_AFTER)

    async def write_many(
        self, writes: Sequence[tuple[str, str, Mapping[str, str | None]]], lease: float, *, wait: bool = False
    ) -> Set[str]:
        """Make the writes of several runs in one statement, and give the ids of those that were made."""

        def write(connection: Connection) -> Set[str]:
            given = [{"id": id, "owner": owner, "entries": dict(entries)} for id, owner, entries in writes]
            statement = self._in_dialect(
                _WRITE.replace("{lock}", "{for_update}" if wait else "{skip_locked}")
            )
            return {
                id for (id,) in connection.execute(statement, (json.dumps(given, ensure_ascii=False), lease))
            }

        return await self._write(_OneStatement(write))

    async def _write(self, body: Callable[[Connection], T]) -> T:
        if isinstance(body, _OneStatement):
            result: T = await self._pool.write_at_once(body)
            return result
        return await super()._write(body)

    async def _migrate(self, name: str, migrations: Sequence[Sequence[str]]) -> None:
        await self._pool.migrate(Format(name, [[*map(self._in_dialect, each)] for each in migrations]))

    def _in_dialect(self, statement: str) -> str:
        for mark, spelling in _SPELLINGS.items():
            statement = statement.replace(mark, spelling)
        return statement
