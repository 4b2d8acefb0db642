"""Durable runs in a SQLite file."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from ditto_trio._support.sqlite import Database, Format

from ._contracts import CheckpointError
from ._sql import SqlCheckpointStore

T = TypeVar("T")

_VERSION_1 = (
    """CREATE TABLE ditto_runs (
        id TEXT PRIMARY KEY, status TEXT NOT NULL, owner TEXT, lapses_at REAL NOT NULL,
        created_at REAL NOT NULL, updated_at REAL NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE ditto_run_entries (
        run_id TEXT NOT NULL REFERENCES ditto_runs ON DELETE CASCADE, key TEXT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (run_id, key)
    )""",
)
_FORMAT = Format("checkpoint store", int.from_bytes(b"DtCp"), [_VERSION_1])


class SqliteCheckpointStore(SqlCheckpointStore):
    """A `CheckpointStore` in one file, which the processes of one machine may share. Use `async with`.

    The file is created if it is missing. Every write is synced to the disk.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = Database(path, _FORMAT, CheckpointError)
        super().__init__(self._file)

    async def _write(self, body: Callable[[Any], T]) -> T:
        return await self._file.write_briefly(body)

    def _in_dialect(self, statement: str) -> str:
        return statement.replace("{now}", "((julianday('now') - 2440587.5) * 86400)")
