"""Durable runs in PostgreSQL."""

import json
from collections.abc import Callable, Mapping, Sequence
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

# The whole of a write in one statement: it is the commonest, and a frozen process cannot stall inside it.
_WRITE = """
    WITH claim AS (
        UPDATE ditto_runs SET lapses_at = {now} + ?, updated_at = {now} WHERE id = ? AND owner = ?
        RETURNING id
    ), changes AS (
        SELECT id, key, value FROM claim, json_each_text(?::json)
    ), removed AS (
        DELETE FROM ditto_run_entries AS entry USING changes
        WHERE changes.value IS NULL AND entry.run_id = changes.id AND entry.key = changes.key
    ), stored AS (
        INSERT INTO ditto_run_entries SELECT * FROM changes WHERE value IS NOT NULL
        ON CONFLICT (run_id, key) DO UPDATE SET value = excluded.value
    )
    SELECT id FROM claim"""

_SPELLINGS = {
    "?": "%s",
    "{now}": "date_part('epoch', statement_timestamp())",
    "{key}": 'text COLLATE "C"',
    "{for_update}": "FOR UPDATE",
    "{skip_locked}": "FOR UPDATE SKIP LOCKED",
}
_LISTEN_AGAIN_AFTER = 1.0


class PostgresCheckpointStore(SqlCheckpointStore):
    """A `CheckpointStore` for runs that move between machines. `async with` creates its tables if need be.

    `dsn` is a libpq connection string.
    """

    dialect = "postgres"

    def __init__(self, dsn: str, *, max_connections: int = 10) -> None:
        self._pool = Pool(dsn, _FORMAT, CheckpointError, max_connections=max_connections)
        super().__init__(self._pool)

    async def listen(self, channel: str, hear: Callable[[str], None]) -> NoReturn:
        """Give `hear` each payload that `pg_notify` sends on `channel`, on a connection of its own."""
        while True:
            await self._pool.listen(channel, hear)
            await anyio.sleep(_LISTEN_AGAIN_AFTER)

    async def _renew_and_set(
        self, run_id: str, owner: str, lease: float, entries: Mapping[str, str | None]
    ) -> bool:
        def write(connection: Connection) -> bool:
            changes = json.dumps(dict(entries), ensure_ascii=False)
            return bool(
                connection.execute(self._in_dialect(_WRITE), (lease, run_id, owner, changes)).rowcount
            )

        return await self._pool.write_at_once(write)

    async def _migrate(self, name: str, migrations: Sequence[Sequence[str]]) -> None:
        await self._pool.migrate(Format(name, [[*map(self._in_dialect, each)] for each in migrations]))

    def _in_dialect(self, statement: str) -> str:
        for mark, spelling in _SPELLINGS.items():
            statement = statement.replace(mark, spelling)
        return statement
