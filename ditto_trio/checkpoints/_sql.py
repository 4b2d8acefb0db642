"""The checkpoint store in SQL that both SQLite and PostgreSQL understand.

Every write begins by changing the run's row. That checks the claim, and makes other writers wait their turn.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

from ditto_trio.contracts import ConfigError

from ._contracts import CheckpointError, CheckpointStore, RunInfo, RunStatus, check_run_id

T = TypeVar("T")

_LONGEST_PAGE = 10_000

_INFO = """
    SELECT id,
        CASE WHEN owner IS NULL THEN status WHEN lapses_at > {now} THEN 'running' ELSE 'interrupted' END,
        created_at, updated_at
    FROM ditto_runs"""
_CLAIM = """
    INSERT INTO ditto_runs AS run VALUES (?, 'interrupted', ?, {now} + ?, {now}, {now})
    ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, lapses_at = excluded.lapses_at,
        status = CASE WHEN run.owner IS NULL THEN run.status ELSE 'interrupted' END
    WHERE run.owner IS NULL OR run.lapses_at <= {now}"""
_RENEW = "UPDATE ditto_runs SET lapses_at = {now} + ?, updated_at = {now} WHERE id = ? AND owner = ?"
_RELEASE = "UPDATE ditto_runs SET owner = NULL, status = coalesce(?, status) WHERE id = ? AND owner = ?"
_INSERT = "INSERT INTO ditto_run_entries VALUES (?, ?, ?) ON CONFLICT (run_id, key) "
_SET = _INSERT + "DO UPDATE SET value = excluded.value"


class Transactions(Protocol):
    """A SQLite `Database` or a PostgreSQL `Pool`."""

    async def open(self) -> None: ...
    async def close(self) -> None: ...
    async def read(self, body: Callable[[Any], T]) -> T: ...
    async def write(self, body: Callable[[Any], T]) -> T: ...


class SqlCheckpointStore(CheckpointStore, ABC):
    def __init__(self, database: Transactions) -> None:
        self._database = database

    async def __aenter__(self) -> Self:
        await self._database.open()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._database.close()

    async def list_runs(self, *, after: str = "", limit: int = 100) -> Sequence[RunInfo]:
        if type(limit) is not int or not 1 <= limit <= _LONGEST_PAGE:
            raise ConfigError(f"limit= must be a whole number from 1 to {_LONGEST_PAGE}, not {limit!r}.")
        statement = _INFO + " WHERE id > ? ORDER BY id LIMIT ?"
        start = after and check_run_id(after)
        return await self._database.read(lambda db: [*map(_info, self._sql(db, statement, start, limit))])

    async def delete(self, run_id: str) -> bool:
        def delete(db: Any) -> bool:
            statement = "DELETE FROM ditto_runs WHERE id = ? AND (owner IS NULL OR lapses_at <= {now})"
            if self._sql(db, statement, run_id).rowcount:
                return True
            if self._sql(db, "SELECT 1 FROM ditto_runs WHERE id = ?", run_id).fetchall():
                raise _in_use(run_id)
            return False

        check_run_id(run_id)
        return await self._write(delete)

    async def read(self, run_id: str) -> tuple[RunInfo, Mapping[str, str]]:
        def read(db: Any) -> tuple[RunInfo, Mapping[str, str]]:
            if not (rows := self._sql(db, _INFO + " WHERE id = ?", run_id).fetchall()):
                raise _not_found(run_id)
            return _info(rows[0]), self._entries(db, run_id)

        return await self._database.read(read)

    async def claim(self, run_id: str, owner: str, lease: float) -> Mapping[str, str]:
        def claim(db: Any) -> Mapping[str, str]:
            if not self._sql(db, _CLAIM, run_id, owner, lease).rowcount:
                raise _in_use(run_id)
            return self._entries(db, run_id)

        return await self._write(claim)

    async def write(self, run_id: str, owner: str, lease: float, entries: Mapping[str, str | None]) -> None:
        def write(db: Any) -> None:
            if not self._sql(db, _RENEW, lease, run_id, owner).rowcount:
                raise CheckpointError(
                    f"Run {run_id!r} was taken over or deleted while this process stalled for longer than "
                    "its lease. Move work that blocks the event loop to a thread, or raise lease=.",
                    code="CLAIM_LOST",
                )
            for key, value in entries.items():
                if value is None:
                    self._sql(db, "DELETE FROM ditto_run_entries WHERE run_id = ? AND key = ?", run_id, key)
                else:
                    self._sql(db, _SET, run_id, key, value)

        await self._write(write)

    async def release(self, run_id: str, owner: str, status: RunStatus | None) -> None:
        await self._write(lambda db: self._sql(db, _RELEASE, status, run_id, owner).rowcount)

    async def add(self, run_id: str, key: str, value: str) -> str:
        def add(db: Any) -> str:
            if not self._sql(db, "UPDATE ditto_runs SET updated_at = {now} WHERE id = ?", run_id).rowcount:
                raise _not_found(run_id)
            self._sql(db, _INSERT + "DO NOTHING", run_id, key, value)
            statement = "SELECT value FROM ditto_run_entries WHERE run_id = ? AND key = ?"
            return str(self._sql(db, statement, run_id, key).fetchall()[0][0])

        return await self._write(add)

    @abstractmethod
    async def _write(self, body: Callable[[Any], T]) -> T:
        """Run `body` as one transaction."""

    def _entries(self, db: Any, run_id: str) -> dict[str, str]:
        return dict(
            self._sql(db, "SELECT key, value FROM ditto_run_entries WHERE run_id = ?", run_id).fetchall()
        )

    def _sql(self, db: Any, statement: str, *parameters: object) -> Any:
        return db.execute(self._in_dialect(statement), parameters)

    @abstractmethod
    def _in_dialect(self, statement: str) -> str:
        """Spell the `?` marks, and `{now}`: the database's own clock, because machines' clocks differ."""


def _info(row: tuple[Any, ...]) -> RunInfo:
    return RunInfo(id=row[0], status=row[1], created_at=row[2], updated_at=row[3])


def _in_use(run_id: str) -> CheckpointError:
    return CheckpointError(
        f"Run {run_id!r} is being driven by another call. Try again when that has ended. If its process has "
        "died, the claim lapses after its lease, which is 10 s by default.",
        code="RUN_IN_USE",
    )


def _not_found(run_id: str) -> CheckpointError:
    return CheckpointError(
        f"This store has no run {run_id!r}. List its runs to see which.", code="RUN_NOT_FOUND"
    )
