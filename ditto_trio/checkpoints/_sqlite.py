"""Durable runs in a SQLite file."""

import os
from collections.abc import Sequence

from ditto_trio._support.sqlite import Database, Format

from ._contracts import CheckpointError
from ._sql import Sql, SqlCheckpointStore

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

_SPELLINGS = {
    "{now}": "((julianday('now') - 2440587.5) * 86400)",
    "{key}": "TEXT",
    "{for_update}": "",  # a writer has the whole file to itself
    "{skip_locked}": "",
}


class SqliteCheckpointStore(SqlCheckpointStore):
    """A `CheckpointStore` in one file, which the processes of one machine may share. Use `async with`.

    The file is created if it is missing. Every write is synced to the disk.
    """

    dialect = "sqlite"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = Database(path, _FORMAT, CheckpointError)
        super().__init__(self._file)

    async def _migrate(self, name: str, migrations: Sequence[Sequence[str]]) -> None:
        def migrate(sql: Sql) -> None:
            sql("CREATE TABLE IF NOT EXISTS ditto_formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL)")
            rows = sql("SELECT version FROM ditto_formats WHERE name = ?", name).fetchall()
            version = rows[0][0] if rows else 0
            if version > len(migrations):
                raise CheckpointError(
                    f"The file holds a {name} of format {version}, and this release reads up to format "
                    f"{len(migrations)}. Upgrade ditto-trio.",
                    code="UNSUPPORTED_FORMAT",
                )
            for migration in migrations[version:]:
                for statement in migration:
                    sql(statement)
            if version < len(migrations):
                sql("REPLACE INTO ditto_formats VALUES (?, ?)", name, len(migrations))

        await self.transact(migrate)

    def _in_dialect(self, statement: str) -> str:
        for mark, spelling in _SPELLINGS.items():
            statement = statement.replace(mark, spelling)
        return statement
