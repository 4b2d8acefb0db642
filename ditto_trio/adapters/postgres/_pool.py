"""A pool of PostgreSQL connections that async code uses one whole transaction at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import anyio
import psycopg
from psycopg import sql

from ditto_trio._support.interruptible import Gate, run_interruptibly
from ditto_trio._support.rules import whole
from ditto_trio._support.waiting import in_thread, run_despite_cancel
from ditto_trio.contracts import DittoError

from . import _link
from ._link import Link, Unreachable, parse_dsn

T = TypeVar("T")

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

_DEADLOCK_ATTEMPTS = 5
_MIGRATION_LOCK = int.from_bytes(b"dittofmt")

_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
# A process that freezes in the middle of a write keeps its rows locked until the server ends its session.
_STALL_LIMIT = "; SET LOCAL idle_in_transaction_session_timeout = '10s'"

_ADVICE = {
    "25006": "The server is read-only; connect to the primary.",
    "3F000": "No schema on the search_path exists; create it.",
    "42501": "The user lacks a privilege; grant it.",
    "42704": "Put the schema of the pgvector extension on the search_path.",
    "53100": "The server's disk is full.",
    "57014": "The server cancelled the statement; see its statement_timeout.",
}


class Format(NamedTuple):
    """A set of tables, known in `ditto_formats` by its name. Its version is the number of migrations."""

    name: str
    migrations: Sequence[Sequence[str]]


class Pool:
    """Connections, made as needed, whose transactions are plain functions that run in a thread.

    A transaction commits when its function returns, and rolls back when it raises or the caller is
    cancelled. The function may be called again after a deadlock. psycopg's errors come out as `error`, with
    the code STORE_UNAVAILABLE as a rule, and OUTCOME_UNKNOWN if the connection broke during a write's COMMIT.
    """

    def __init__(self, dsn: str, format: Format, error: type[DittoError], *, max_connections: int) -> None:
        whole(1).check("max_connections", max_connections)
        self._settings = parse_dsn(dsn)
        self._format = format
        self._error = error
        self._size = max_connections
        self._slots = anyio.Semaphore(max_connections, fast_acquire=True)
        self._closing = anyio.Lock()
        self._threads = anyio.CapacityLimiter(math.inf)
        self._idle: list[Link] = []
        self._open = False

    async def open(self) -> None:
        """Connect, and create or upgrade the tables."""
        if self._open:
            raise self._error(f"The {self._format.name} is already open. Enter it once.", code="STORE_IN_USE")
        self._open = True
        try:
            await self.migrate(self._format)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Wait for the running transactions, then close. No cancellation cuts this short."""
        self._open = False

        async def close() -> None:
            async with self._closing:
                for _ in range(self._size):
                    await self._slots.acquire()
                while self._idle:
                    self._idle.pop().close()
                for _ in range(self._size):
                    self._slots.release()

        await run_despite_cancel(close)

    async def migrate(self, format: Format) -> None:
        """Bring a set of tables up to date. If they are, this needs no right to create anything."""

        def migrate(connection: Connection) -> None:
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
            connection.execute(
                "CREATE TABLE IF NOT EXISTS ditto_formats (name text PRIMARY KEY, version integer NOT NULL)"
            )
            for migration in format.migrations[self._version(connection, format) :]:
                for statement in migration:
                    connection.execute(statement)
            connection.execute(
                "INSERT INTO ditto_formats VALUES (%s, %s) "
                "ON CONFLICT (name) DO UPDATE SET version = excluded.version",
                [format.name, len(format.migrations)],
            )

        if await self.read(lambda connection: self._version(connection, format)) < len(format.migrations):
            await self.write(migrate)

    async def read(self, body: Callable[[Connection], T]) -> T:
        """Run `body` on one snapshot."""
        return await self._run(body, _BEGIN_READ)

    async def write(self, body: Callable[[Connection], T]) -> T:
        """Run `body` as READ COMMITTED. If it committed, a cancel scope does not hide its result."""
        return await self._run(body, _BEGIN_WRITE)

    async def write_briefly(self, body: Callable[[Connection], T]) -> T:
        """Like `write`, for a `body` that does little between statements: if it stalls, it is rolled back."""
        return await self._run(body, _BEGIN_WRITE + _STALL_LIMIT)

    async def write_at_once(self, body: Callable[[Connection], T]) -> T:
        """Run a `body` of one statement, which is its own transaction and costs one round trip."""
        return await self._run(body, None)

    async def listen(self, channel: str, hear: Callable[[str], None]) -> None:
        """Give `hear` each payload sent on `channel`, until the connection breaks or cannot be made.

        Behind a pooler, which passes no notifications on, this waits for ever.
        """
        transaction = _Transaction(self._settings, None, None)

        def subscribe(connection: Connection) -> None:
            if transaction.link is not None and transaction.link.direct:
                connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))

        try:
            with suppress(Unreachable, psycopg.Error):
                await self._in_thread(transaction, subscribe)
                assert transaction.link is not None
                pgconn = transaction.link.connection.pgconn
                while True:
                    await transaction.link.wait_for_input()
                    pgconn.consume_input()
                    while notification := pgconn.notifies():
                        hear(notification.extra.decode())
        finally:
            if transaction.link is not None:
                transaction.link.close()

    async def _in_thread(self, transaction: "_Transaction", body: Callable[[Connection], T]) -> T:
        return await run_interruptibly(
            lambda: transaction.run(body), lambda: transaction.interrupt(self._threads), self._threads
        )

    async def _run(self, body: Callable[[Connection], T], begin: str | None) -> T:
        async with self._slots:
            if not self._open:
                message = f"The {self._format.name} is not open. Use it inside its `async with` block."
                raise self._error(message, code="STORE_CLOSED")
            transaction = _Transaction(self._settings, self._idle.pop() if self._idle else None, begin)
            try:
                return await self._in_thread(transaction, body)
            except Unreachable as error:
                message = f"Cannot connect to PostgreSQL: {error}. Check the server and the DSN."
                raise self._error(message, code="STORE_UNAVAILABLE") from None
            except psycopg.Error as error:
                raise self._explain(error, transaction) from error
            finally:
                if transaction.link is not None and transaction.link.idle:
                    self._idle.append(transaction.link)
                elif transaction.link is not None:
                    transaction.link.close()

    def _version(self, connection: Connection, format: Format) -> int:
        # Only in the first schema: tables later on the search path are someone else's.
        exists = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'ditto_formats'"
        if not connection.execute(exists).fetchone():
            return 0
        row = connection.execute(
            "SELECT version FROM ditto_formats WHERE name = %s", [format.name]
        ).fetchone()
        version: int = row[0] if row else 0
        if version > len(format.migrations):
            raise self._error(
                f"The database holds a {format.name} of format {version}, and this release reads up to "
                f"format {len(format.migrations)}. Upgrade ditto-trio.",
                code="UNSUPPORTED_FORMAT",
            )
        return version

    def _explain(self, error: psycopg.Error, transaction: "_Transaction") -> DittoError:
        if isinstance(error, psycopg.errors.ProgramLimitExceeded):
            return self._error("A value is too large for PostgreSQL. Split it up.", code="INVALID_INPUT")
        if transaction.link is not None and transaction.link.idle:
            advice = _ADVICE.get(error.sqlstate or "", "This error's cause has the details.")
            message = (
                f"PostgreSQL refused the {self._format.name}'s request ({type(error).__name__}). {advice}"
            )
        elif transaction.committing:
            return self._error(
                "The connection to PostgreSQL broke during a commit, so the write may or may not have "
                "happened. Read before you repeat it.",
                code="OUTCOME_UNKNOWN",
            )
        else:
            message = "The connection to PostgreSQL broke, and nothing was changed. Try again."
        return self._error(message, code="STORE_UNAVAILABLE")


class _Transaction:
    def __init__(self, settings: _link.Settings, link: Link | None, begin: str | None) -> None:
        self._settings = settings
        self._begin = begin
        self._gate = Gate()
        self._give_up = math.inf
        self.link = link
        self.committing = False

    def run(self, body: Callable[[Connection], T]) -> T:
        for _ in range(_DEADLOCK_ATTEMPTS - 1):
            with suppress(psycopg.errors.DeadlockDetected):
                return self._attempt(body)
        return self._attempt(body)

    async def interrupt(self, threads: anyio.CapacityLimiter) -> None:
        self._give_up = min(self._give_up, anyio.current_time() + _link.PATIENCE)
        await in_thread(lambda: self._gate.interrupt(self._cancel_statement), threads)
        if anyio.current_time() >= self._give_up and (link := self.link) is not None:
            link.cut()

    def _cancel_statement(self) -> None:
        if self.link is not None:
            self.link.cancel_statement()

    def _attempt(self, body: Callable[[Connection], T]) -> T:
        connection = self._connect()
        self.committing = self._begin is None
        try:
            with self._gate.interruptible():
                result = body(connection)
        except BaseException:
            with suppress(psycopg.Error):
                connection.rollback()
            raise
        self.committing = self._begin != _BEGIN_READ
        connection.commit()
        return result

    def _connect(self) -> Connection:
        if self.link is not None:
            # A connection that died while idle, in a restart say, is replaced without troubling the caller.
            with suppress(psycopg.Error):
                if not self.link.hung_up:
                    return self._begin_on(self.link.connection)
            dead, self.link = self.link, None
            dead.close()
        self.link = Link(self._settings, self._gate)
        self.link.detect_pooler()
        return self._begin_on(self.link.connection)

    def _begin_on(self, connection: Connection) -> Connection:
        if self._begin is not None:
            connection.execute(self._begin, prepare=False)
        return connection
