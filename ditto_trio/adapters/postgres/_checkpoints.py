"""Durable runs in PostgreSQL."""

from collections.abc import Callable
from typing import TypeVar

from ditto_trio.checkpoints import CheckpointError
from ditto_trio.checkpoints._sql import SqlCheckpointStore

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

# An owner that stalls in the middle of a write holds the run's row, and would keep its successor out.
_STALL_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '10s'"


class PostgresCheckpointStore(SqlCheckpointStore):
    """A `CheckpointStore` for runs that move between machines. `async with` creates its tables if need be.

    `dsn` is a libpq connection string.
    """

    def __init__(self, dsn: str, *, max_connections: int = 10) -> None:
        super().__init__(Pool(dsn, _FORMAT, CheckpointError, max_connections=max_connections))

    async def _write(self, body: Callable[[Connection], T]) -> T:
        def write(connection: Connection) -> T:
            connection.execute(_STALL_LIMIT)
            return body(connection)

        return await self._database.write(write)

    def _in_dialect(self, statement: str) -> str:
        return statement.replace("?", "%s").replace("{now}", "date_part('epoch', clock_timestamp())")
