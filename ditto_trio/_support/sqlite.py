"""A SQLite file that async code uses, one whole transaction at a time, and that processes can share."""

import math
import os
import random
import sqlite3
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import anyio

from ditto_trio.contracts import ConfigError, DittoError

from .interruptible import Gate, run_interruptibly
from .waiting import in_thread, run_despite_cancel

T = TypeVar("T")

LOCK_TIMEOUT = 60.0

# SQLite's own wait for a lock cannot be interrupted, so it is short, and the long wait is ours.
_BUSY_TIMEOUT = 0.01

_ADVICE = {
    "CANTOPEN": "Check that its folder exists and that you may write there.",
    "CORRUPT": "It is damaged; restore it from a backup.",
    "FULL": "The disk is full; free some space and try again.",
    "READONLY": "Check that you may write to the file and to its folder.",
}


class Format(NamedTuple):
    """What a kind of file is called and how it is recognised. Its version is the number of migrations."""

    name: str
    application_id: int
    migrations: Sequence[Sequence[str]]


class Database:
    """One connection, whose transactions are plain functions that run in a thread.

    A transaction commits when its function returns, and rolls back when it raises or the caller is
    cancelled. The function may be called again if the file was locked. SQLite's errors come out as `error`,
    with the code STORE_UNAVAILABLE as a rule.
    """

    def __init__(self, path: str | os.PathLike[str], format: Format, error: type[DittoError]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            # SQLite would take "" for a temporary file, and lose everything at the end.
            raise ConfigError(f"The {format.name} needs the path of a file, not {path!r}.")
        self._path = os.fspath(path)
        self._format = format
        self._error = error
        self._connection: sqlite3.Connection | None = None
        self._in_use = anyio.Lock(fast_acquire=True)
        # Held while waiting for another process, so that writers keep their order and readers go on.
        self._writing = anyio.Lock(fast_acquire=True)
        self._threads = anyio.CapacityLimiter(math.inf)

    async def open(self) -> None:
        """Open the file, creating or upgrading it. A file that is refused is left as it was."""
        if self._connection is not None:
            raise self._error(f"The {self._format.name} is already open. Enter it once.", code="STORE_IN_USE")
        try:
            await run_interruptibly(self._connect, anyio.lowlevel.checkpoint, self._threads)
            version = await self.read(self._version)
            await self._run(None, _configure)
            if version < len(self._format.migrations):
                await self.write(self._migrate)
        except BaseException as error:
            await self.close()
            cause = error.__cause__ if isinstance(error, DittoError) else error
            if isinstance(cause, sqlite3.Error):
                raise self._explain(cause, f"Cannot open {self._path!r} as a {self._format.name}") from cause
            raise

    async def close(self) -> None:
        """Wait for the running transaction, then close. No cancellation cuts this short."""

        async def close() -> None:
            async with self._in_use:
                connection, self._connection = self._connection, None
                if connection is not None:
                    await in_thread(connection.close, self._threads)

        await run_despite_cancel(close)

    async def read(self, body: Callable[[sqlite3.Connection], T]) -> T:
        """Run `body` on one snapshot of the file."""
        return await self._run("BEGIN", body)

    async def write(self, body: Callable[[sqlite3.Connection], T]) -> T:
        """Run `body` as the file's only writer. If it committed, a cancel scope does not hide its result."""
        async with self._writing:
            return await self._run("BEGIN IMMEDIATE", body)

    async def write_briefly(self, body: Callable[[sqlite3.Connection], T]) -> T:
        """Like `write`, but cheaper: once `body` has begun, a cancellation waits for its end."""
        async with self._writing:
            return await self._run("BEGIN IMMEDIATE", body, brief=True)

    async def _run(
        self, begin: str | None, body: Callable[[sqlite3.Connection], T], brief: bool = False
    ) -> T:
        give_up = anyio.current_time() + LOCK_TIMEOUT
        while True:
            try:
                async with self._in_use:
                    return await self._attempt(begin, body, brief)
            except sqlite3.Error as error:
                if _reason(error) != "BUSY" or anyio.current_time() > give_up:
                    raise self._explain(error, f"The {self._format.name} cannot use its file") from error
            await anyio.sleep(random.uniform(0, _BUSY_TIMEOUT))

    async def _attempt(self, begin: str | None, body: Callable[[sqlite3.Connection], T], brief: bool) -> T:
        connection, gate = self._connection, Gate()
        if connection is None:
            message = f"The {self._format.name} is not open. Use it inside its `async with` block."
            raise self._error(message, code="STORE_CLOSED")

        def transact() -> T:
            with connection, gate.interruptible():
                if begin:
                    connection.execute(begin)
                return body(connection)

        async def interrupt() -> None:
            gate.interrupt(connection.interrupt)

        if brief:
            return await in_thread(transact, self._threads)
        return await run_interruptibly(transact, interrupt, self._threads)

    def _connect(self) -> None:
        self._connection = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )

    def _version(self, connection: sqlite3.Connection) -> int:
        name, known = self._format.name, len(self._format.migrations)
        (owner,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        (tables,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if owner != self._format.application_id and (owner or version or tables):
            message = f"{self._path!r} is a database of another kind, not a {name}. Give another path."
            raise self._error(message, code="UNSUPPORTED_FORMAT")
        if version > known:
            raise self._error(
                f"{self._path!r} is a {name} of format {version}, and this release reads up to format "
                f"{known}. Upgrade ditto-trio.",
                code="UNSUPPORTED_FORMAT",
            )
        return int(version)

    def _migrate(self, connection: sqlite3.Connection) -> None:
        # The version is read again under the write lock: another process may have been quicker.
        for migration in self._format.migrations[self._version(connection) :]:
            for statement in migration:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {self._format.application_id}")
        connection.execute(f"PRAGMA user_version = {len(self._format.migrations)}")

    def _explain(self, error: sqlite3.Error, what: str) -> DittoError:
        reason = _reason(error)
        if reason == "NOTADB":
            message = f"{what}: it is not a SQLite database. Give another path."
            return self._error(message, code="UNSUPPORTED_FORMAT")
        if reason == "TOOBIG":
            return self._error("A value is too large for SQLite. Split it up.", code="INVALID_INPUT")
        if reason == "BUSY":
            advice = f"Another process has kept it locked for {LOCK_TIMEOUT:g} s; try again when that ends."
        else:
            advice = _ADVICE.get(reason, "This error's cause has the details.")
        return self._error(f"{what} (SQLITE_{reason}). {advice}", code="STORE_UNAVAILABLE")


def _configure(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA journal_mode = WAL").fetchall()
    connection.execute("PRAGMA synchronous = FULL")  # some builds default to less for WAL
    connection.execute("PRAGMA foreign_keys = ON")


def _reason(error: sqlite3.Error) -> str:
    """Give the primary result code's name: BUSY for SQLITE_BUSY_RECOVERY."""
    return [*getattr(error, "sqlite_errorname", "SQLITE_MISUSE").split("_"), "ERROR"][1]
