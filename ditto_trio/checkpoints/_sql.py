"""The checkpoint store in SQL that both SQLite and PostgreSQL understand.

Every write begins by changing the run's row. That checks the claim, and makes other writers wait their turn.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, Literal, NoReturn, Protocol, Self, TypeVar

import anyio

from ditto_trio._support.rules import whole

from ._contracts import CheckpointError, CheckpointStore, RunInfo, RunStatus, check_run_id

T = TypeVar("T")

_PAGE = whole(1, 10_000)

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
# ";" follows ":", so each range holds the keys with one prefix, and is found through the index.
_ADDED = """
    SELECT key, value FROM ditto_run_entries WHERE run_id = ? AND key >= 'answer:' AND key < 'answer;'
    UNION ALL
    SELECT key, value FROM ditto_run_entries WHERE run_id = ? AND key >= 'message:' AND key < 'message;'"""


class Sql(Protocol):
    """Runs one statement of a transaction, and gives a cursor with `fetchall()` and `rowcount`.

    `?` marks a parameter. `{now}` is the database's clock in seconds since the epoch, and `{key}` the type of
    a text column that sorts by code point. `{for_update}` and `{skip_locked}` end a SELECT that locks rows.
    """

    def __call__(self, statement: str, /, *parameters: object) -> Any:
        """Run the statement."""


class Transactions(Protocol):
    """A SQLite `Database` or a PostgreSQL `Pool`."""

    async def open(self) -> None: ...
    async def close(self) -> None: ...
    async def read(self, body: Callable[[Any], T]) -> T: ...
    async def write_briefly(self, body: Callable[[Any], T]) -> T: ...


class SqlCheckpointStore(CheckpointStore, ABC):
    """What the SQLite and the PostgreSQL store share. It can hold other tables beside the runs."""

    dialect: ClassVar[Literal["sqlite", "postgres"]]

    def __init__(self, database: Transactions) -> None:
        self._database = database
        self._created: set[tuple[str, int]] = set()

    async def __aenter__(self) -> Self:
        await self._database.open()
        self._created.clear()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._database.close()

    # Other tables in the same database

    async def create_tables(self, name: str, migrations: Sequence[Sequence[str]]) -> None:
        """Run those of `migrations`, each a list of statements, that the tables called `name` have not had.

        Any number of processes may do so at once. Only the first call on an open store costs anything.
        """
        if (name, len(migrations)) not in self._created:
            await self._migrate(name, migrations)
            self._created.add((name, len(migrations)))

    async def has_tables(self, name: str) -> bool:
        """Say whether any process has created the tables called `name`, without changing anything."""

        def look(sql: Sql) -> bool:
            if self.dialect == "sqlite" and not [
                *sql("SELECT 1 FROM sqlite_master WHERE name = 'ditto_formats'")
            ]:
                return False
            return bool([*sql("SELECT 1 FROM ditto_formats WHERE name = ?", name)])

        return any(name == created for created, _ in self._created) or await self.query(look)

    async def query(self, fn: Callable[[Sql], T]) -> T:
        """Call `fn(sql)` in a thread, on one snapshot of the database."""
        return await self._database.read(lambda db: fn(partial(self._execute, db)))

    async def transact(self, fn: Callable[[Sql], T]) -> T:
        """Call `fn(sql)` in a thread, as one short transaction. After a conflict it may be called again."""
        return await self._write(lambda db: fn(partial(self._execute, db)))

    async def listen(self, channel: str, listener: Callable[[str], None]) -> NoReturn:
        """Give `listener` the notifications on `channel`, until cancelled. SQLite has none, so poll too."""
        while True:
            await anyio.sleep_forever()

    # The checkpoint store

    async def list_runs(self, *, after: str = "", limit: int = 100) -> Sequence[RunInfo]:
        page = (after and check_run_id(after), _PAGE.check("limit=", limit))
        return await self.query(
            lambda sql: [*map(_info, sql(_INFO + " WHERE id > ? ORDER BY id LIMIT ?", *page))]
        )

    async def delete(self, run_id: str) -> bool:
        def delete(sql: Sql) -> bool:
            if sql(
                "DELETE FROM ditto_runs WHERE id = ? AND (owner IS NULL OR lapses_at <= {now})", run_id
            ).rowcount:
                return True
            if sql("SELECT 1 FROM ditto_runs WHERE id = ?", run_id).fetchall():
                raise _in_use(run_id)
            return False

        check_run_id(run_id)
        return await self.transact(delete)

    async def read(self, run_id: str) -> tuple[RunInfo, Mapping[str, str]]:
        def read(sql: Sql) -> tuple[RunInfo, Mapping[str, str]]:
            if not (rows := sql(_INFO + " WHERE id = ?", run_id).fetchall()):
                raise _not_found(run_id)
            return _info(rows[0]), _entries(sql, run_id)

        return await self.query(read)

    async def read_added(self, run_id: str) -> Mapping[str, str]:
        """Give only a run's answers and messages, at a cost that does not grow with its steps."""
        return await self.query(lambda sql: dict(sql(_ADDED, run_id, run_id).fetchall()))

    async def claim(self, run_id: str, owner: str, lease: float) -> Mapping[str, str]:
        def claim(sql: Sql) -> Mapping[str, str]:
            if not sql(_CLAIM, run_id, owner, lease).rowcount:
                raise _in_use(run_id)
            return _entries(sql, run_id)

        return await self.transact(claim)

    async def write(self, run_id: str, owner: str, lease: float, entries: Mapping[str, str | None]) -> None:
        if not await self.write_many([(run_id, owner, entries)], lease, wait=True):
            raise CheckpointError(
                f"Run {run_id!r} was taken over or deleted while this process stalled for longer than "
                "its lease. Move work that blocks the event loop to a thread, or raise lease=.",
                code="CLAIM_LOST",
            )

    async def release(self, run_id: str, owner: str, status: RunStatus | None) -> None:
        await self.transact(lambda sql: sql(_RELEASE, status, run_id, owner).rowcount)

    async def add(self, run_id: str, key: str, value: str) -> str:
        def add(sql: Sql) -> str:
            if not sql("UPDATE ditto_runs SET updated_at = {now} WHERE id = ?", run_id).rowcount:
                raise _not_found(run_id)
            sql(_INSERT + "DO NOTHING", run_id, key, value)
            rows = sql("SELECT value FROM ditto_run_entries WHERE run_id = ? AND key = ?", run_id, key)
            return str(rows.fetchall()[0][0])

        return await self.transact(add)

    async def write_many(
        self, writes: Sequence[tuple[str, str, Mapping[str, str | None]]], lease: float, *, wait: bool = False
    ) -> Set[str]:
        """Make a write for each `(run_id, owner, entries)` in one transaction, and give the ids written to.

        This is for job queues. It leaves out runs whose claim is lost and, unless told to `wait`, those
        that another is changing.
        """

        def write(sql: Sql, run_id: str, owner: str, entries: Mapping[str, str | None]) -> bool:
            if not sql(_RENEW, lease, run_id, owner).rowcount:
                return False
            for key, value in entries.items():
                if value is None:
                    sql("DELETE FROM ditto_run_entries WHERE run_id = ? AND key = ?", run_id, key)
                else:
                    sql(_SET, run_id, key, value)
            return True

        return await self.transact(lambda sql: {each[0] for each in writes if write(sql, *each)})

    async def _write(self, body: Callable[[Any], T]) -> T:
        return await self._database.write_briefly(body)

    def _execute(self, db: Any, statement: str, *parameters: object) -> Any:
        return db.execute(self._in_dialect(statement), parameters)

    @abstractmethod
    async def _migrate(self, name: str, migrations: Sequence[Sequence[str]]) -> None:
        """Bring a set of tables up to date, and note their version in `ditto_formats`."""

    @abstractmethod
    def _in_dialect(self, statement: str) -> str:
        """Spell the marks that `Sql` describes."""


def _entries(sql: Sql, run_id: str) -> dict[str, str]:
    return dict(sql("SELECT key, value FROM ditto_run_entries WHERE run_id = ?", run_id).fetchall())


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
