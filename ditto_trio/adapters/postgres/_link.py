"""One connection to PostgreSQL. psycopg's async API needs asyncio, so this blocks, and runs in a thread."""

import os
import select
import selectors
import socket
import time
from contextlib import suppress

import anyio
import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict, make_conninfo, timeout_from_conninfo

from ditto_trio._support.interruptible import Gate, Interrupted
from ditto_trio.contracts import ConfigError

Settings = dict[str, str | int | None]

# How long a server may take to honour a cancel before its connection is cut.
PATIENCE = 5.0

_DEFAULTS: Settings = {"connect_timeout": 10, "fallback_application_name": "ditto-trio"}
_POLL_INTERVAL = 0.02
_USES_BEFORE_PREPARING = 5

# libpq's own words are never passed on: from a mistyped DSN they can quote part of the password.
_REASONS = {
    "password": "it refused the user name or the password",
    "role ": "the user does not exist or may not log in",
    "pg_hba": "its pg_hba.conf does not admit this user from here",
    'database "': "the database does not exist or admits no one",
    "database system is": "it is starting or stopping",
    "too many": "it has no connection to spare",
    "connection slots": "it has no connection to spare",
    "resolve": "the host name is unknown",
    "timeout": "it did not answer in time",
    "refused": "nothing listens at that host and port",
    "SSL": "TLS could not be agreed",
    "certificate": "TLS could not be agreed",
}


class Unreachable(Exception):
    """No connection could be made. The message says why, and quotes nothing from the DSN."""


def parse_dsn(dsn: str) -> Settings:
    """Give the settings in a URL or a `key=value` string, with our defaults."""
    with suppress(psycopg.Error, AttributeError, TypeError, ValueError):
        return _DEFAULTS | conninfo_to_dict(dsn) | {"client_encoding": "UTF8"}
    raise ConfigError(
        "The DSN is not a PostgreSQL connection string like 'postgresql://user:password@host:5432/database'. "
        "Percent-encode any of '@', ':', '/' and '%' in the password."
    )


class Link:
    """A connection whose statement another thread can stop."""

    def __init__(self, settings: Settings, gate: Gate) -> None:
        self.connection = psycopg.Connection(_connect(settings, gate))
        self.connection.autocommit = True
        self.connection.prepare_threshold = None
        self.direct = False
        # Our own handle, because libpq may close its one, and the number may go to another file.
        self._socket = socket.socket(fileno=os.dup(self.connection.fileno()))

    @property
    def idle(self) -> bool:
        """Whether it is fit for another transaction."""
        return self.connection.pgconn.transaction_status == pq.TransactionStatus.IDLE

    @property
    def hung_up(self) -> bool:
        """Whether the server has spoken unasked, which it does to end the session."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    async def wait_for_input(self) -> None:
        """Wait until the server speaks. Unlike the rest, this is for the event loop."""
        await anyio.wait_readable(self._socket)

    def detect_pooler(self) -> None:
        """Find out whether the session lasts, and use prepared statements only if it does.

        Behind a pooler such as PgBouncer, each transaction may reach another session. A pooler gives itself
        away by announcing a process id that is not the server's.
        """
        announced = self.connection.info.backend_pid
        self.direct = self.connection.execute("SELECT pg_backend_pid()").fetchone() == (announced,)
        self.connection.prepare_threshold = _USES_BEFORE_PREPARING if self.direct else None

    def cancel_statement(self) -> None:
        """Ask the server to stop the running statement."""
        with suppress(psycopg.Error):
            self.connection.cancel_safe(timeout=PATIENCE)

    def cut(self) -> None:
        """Wake the thread that waits for a server that does not answer."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close it. This does not wait for the server."""
        self.connection.close()
        self._socket.close()


def _connect(settings: Settings, gate: Gate) -> pq.abc.PGconn:
    problem = ""
    try:
        for attempt in conninfo_attempts(settings):
            pgconn = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
            try:
                problem = _shake_hands(pgconn, timeout_from_conninfo(settings), gate)
            except BaseException:
                pgconn.finish()
                raise
            if not problem:
                pgconn.nonblocking = 1
                return pgconn
            pgconn.finish()
    except (psycopg.Error, UnicodeError) as error:
        problem = str(error)
    reasons = (reason for sign, reason in _REASONS.items() if sign in problem)
    raise Unreachable(next(reasons, "the connection failed"))


def _shake_hands(pgconn: pq.abc.PGconn, timeout: float, gate: Gate) -> str:
    """Do what `psycopg.connect` does, but give up on a cancel. Give the problem, if there was one."""
    give_up = time.monotonic() + timeout
    status: int = pq.PollingStatus.WRITING
    while status != pq.PollingStatus.OK:
        if pgconn.status == pq.ConnStatus.BAD:
            return pgconn.get_error_message() or "failed"
        if gate.cancelled:
            raise Interrupted
        if time.monotonic() > give_up:
            return "timeout"
        with selectors.DefaultSelector() as selector:
            reading = status == pq.PollingStatus.READING
            selector.register(pgconn.socket, selectors.EVENT_READ if reading else selectors.EVENT_WRITE)
            ready = selector.select(_POLL_INTERVAL)
        if ready:
            status = pgconn.connect_poll()
    return ""
