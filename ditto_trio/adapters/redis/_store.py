"""What the Redis stores share: one pipelined connection, made again whenever it is found broken.

coredis's client is not used. It repeats a command whose reply was lost, which would turn a compare-and-set
that won into a conflict, and its pool loses a slot for good when a caller is cancelled while it connects.
"""

import math
import re
import socket
import ssl
from typing import Any, Self
from urllib.parse import urlsplit

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream, SocketAttribute, TaskGroup

from ditto_trio._support.extras import needs_extra
from ditto_trio._support.rules import SECONDS
from ditto_trio._support.waiting import in_thread, run_despite_cancel
from ditto_trio.contracts import ConfigError, DittoError

with needs_extra("redis"):
    from coredis import exceptions
    from coredis.connection import BaseConnection, TCPLocation
    from coredis.pool import ConnectionPool

FORMAT = 1

_MOST_ABANDONED = 10_000


class RedisStore:
    """The connection behind a store. Open it with `async with`; any task may then use it."""

    _ERROR = DittoError
    _UNAVAILABLE = "STORE_UNAVAILABLE"
    _IN_DOUBT = "OUTCOME_UNKNOWN"

    def __init__(self, url: str, key_prefix: str, timeout: float) -> None:
        SECONDS.check("timeout", timeout)
        self._address = _address_of(url)
        self._url = url
        self._prefix = key_prefix
        self._timeout = timeout
        self._group: TaskGroup | None = None
        self._link: _Link | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self._address}>"

    async def __aenter__(self) -> Self:
        self._settings = await in_thread(lambda: _settings_of(self._url))
        if self._group is not None:
            raise ConfigError(f"{self!r} is already open. Enter it once, and share it.")
        self._group = await anyio.create_task_group().__aenter__()
        try:
            await self._connect()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        group, self._group = self._group, None
        if self._link is not None:
            self._link.close()
        if group is not None:
            # The body's exception is kept from the group, which would wrap it.
            await group.__aexit__(None, None, None)

    def _unavailable(self, message: str) -> DittoError:
        return self._ERROR(message, code=self._UNAVAILABLE)

    async def _read(self, command: bytes, *args: str | bytes | int) -> Any:
        return await self._exchange(await self._connect(), command, args, writes=False)

    async def _write(self, command: bytes, *args: str | bytes | int) -> Any:
        """Run a command that changes data. Once it is sent, a cancellation waits for its outcome."""
        link, replies = await self._connect(), []

        async def exchange() -> None:
            replies.append(await self._exchange(link, command, args, writes=True))

        await run_despite_cancel(exchange)
        return replies[0]

    async def _connect(self) -> "_Link":
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._group is None:
            raise self._unavailable(f"{self!r} is not open. Use it inside `async with`.")
        if self._link is None or self._link.broken:
            if self._link is not None:
                self._link.close()
            self._link = _Link(self._settings, self._timeout)
            self._group.start_soon(self._link.run)
        link = self._link
        if not link.settled.is_set():
            await link.settled.wait()
        if link.broken:
            raise self._unavailable(f"Could not connect to Redis at {self._address}: {_reason(link.error)}.")
        return link

    async def _exchange(
        self, link: "_Link", command: bytes, args: tuple[str | bytes | int, ...], *, writes: bool
    ) -> Any:
        try:
            with anyio.fail_after(self._timeout):
                reply = await link.connection.create_request(command, *args, decode=False)
        except anyio.get_cancelled_exc_class():
            link.abandoned += 1
            raise
        except Exception as error:
            refused = isinstance(error, exceptions.ResponseError | exceptions.BusyLoadingError)
            # After a failover the old primary is read-only, and a new connection reaches the new one.
            if not refused or isinstance(error, exceptions.ReadOnlyError):
                link.close()
            message = f"Redis at {self._address} failed: {_reason(error)}."
            if writes and not refused:
                message += " The write may or may not have been made. Read before you repeat it."
                raise self._ERROR(message, code=self._IN_DOUBT) from None
            raise self._unavailable(message) from None
        link.abandoned = 0
        return reply


class _Link:
    """One connection and the task that runs it. It outlives a cancelled body, whose cleanup may need it."""

    connection: BaseConnection  # from the moment that it is not `broken`

    def __init__(self, settings: Any, timeout: float) -> None:
        self._settings = settings
        self._connected = False
        self.settled = anyio.Event()
        self.error: Exception | None = None
        self.abandoned = 0
        self._scope = anyio.CancelScope(shield=True, deadline=anyio.current_time() + timeout)

    @property
    def broken(self) -> bool:
        # Reads that are cancelled before they time out would otherwise pile up behind a stalled server.
        closed = self._scope.cancel_called or self.abandoned > _MOST_ABANDONED
        return self.settled.is_set() and (closed or not self._connected or not self.connection.usable)

    def started(self, value: None = None) -> None:
        self._scope.deadline = math.inf
        self._connected = True
        self.settled.set()

    def close(self) -> None:
        self._scope.cancel()

    async def run(self) -> None:
        try:
            with self._scope:
                location, options = self._settings.location, dict(self._settings.connection_kwargs)
                async with await _dial(location, options) as stream:
                    self.connection = _Connection(stream, location, **options)
                    await self.connection.run(task_status=self)
        except Exception as error:
            self.error = error
        finally:
            if self._scope.cancel_called:
                self.error = TimeoutError()
            self.settled.set()


class _Connection(BaseConnection):
    """coredis's connection, on a stream that is open already. If it dials and fails, it leaks its buffers."""

    def __init__(self, stream: ByteStream, location: Any, **options: Any) -> None:
        super().__init__(location, **options)
        self._dialled = stream

    async def _connect(self) -> ByteStream:  # abstract in coredis, for subclasses to fill in
        return self._dialled

    def describe(self) -> str:
        return f"Connection<{self.location!r}>"


async def _dial(location: Any, options: dict[str, Any]) -> ByteStream:
    """Open the stream, and take the option that only concerns it out of `options`."""
    keep_alive = options.pop("socket_keepalive", False)
    tls: Any = options.get("ssl_context")
    with anyio.fail_after(options.get("connect_timeout")):
        if not isinstance(location, TCPLocation):
            return await anyio.connect_unix(location.path)
        stream: ByteStream = await anyio.connect_tcp(
            location.host, location.port, ssl_context=tls, tls_standard_compatible=False
        )
    if keep_alive:
        stream.extra(SocketAttribute.raw_socket).setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return stream


def milliseconds(ttl: float | None) -> int:
    """Give a lifetime as the scripts take it: whole milliseconds, or -1 for no end."""
    return -1 if ttl is None or ttl == math.inf else min(math.ceil(ttl * 1000), 2**48)


def check_format(format: object, what: str) -> None:
    """Refuse a value that a later release wrote."""
    if format != FORMAT:
        raise DittoError(
            f"{what} has format {format!r:.20}, and this release reads format {FORMAT}. Upgrade ditto-trio.",
            code="UNSUPPORTED_FORMAT",
        )


def _address_of(url: str) -> str:
    """Give the part of a URL that is safe to show, or refuse a URL that coredis would misread."""
    try:
        parts = urlsplit(url)
        if "@" not in parts.path + parts.query + parts.fragment:
            if parts.scheme == "unix" and parts.path:
                return parts.path
            if parts.scheme in ("redis", "rediss") and parts.hostname and re.fullmatch(r"/?\d*", parts.path):
                return f"{parts.hostname}:{parts.port or 6379}"
    except (ValueError, TypeError, AttributeError):
        pass  # its text may quote the password
    raise ConfigError(
        "A Redis URL looks like redis://user:password@host:6379/0, rediss://... or unix:///path. "
        "Percent-encode any special character in the password."
    )


def _settings_of(url: str) -> Any:
    """Parse a URL and read its certificates, which blocks. The pool itself is never opened."""
    try:
        pool = ConnectionPool.from_url(url, decode_components=True)
    except (ValueError, LookupError, OSError):
        raise ConfigError(
            "An option in the Redis URL is wrong, or names a file that cannot be used."
        ) from None
    tls = pool.connection_kwargs.get("ssl_context")
    if tls and tls.verify_mode != ssl.CERT_NONE and "ssl_check_hostname=" not in urlsplit(url).query:
        tls.check_hostname = True  # coredis would accept any host's certificate
    return pool


def _reason(error: BaseException | None) -> str:
    """Put a failure in our own words: the server's may quote the command, with its password or data."""
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return "it refused the user or the password in the URL, or the user may not do this"
    if isinstance(error, exceptions.BusyLoadingError):
        return "it is still loading its data"
    if isinstance(error, exceptions.ReadOnlyError):
        return "it is a read-only replica"
    if isinstance(error, exceptions.ResponseError):
        code = re.match(r"[A-Z]{3,}\b", str(error))
        return f"it refused the command ({code[0] if code else type(error).__name__})"
    while error is not None and not isinstance(error, ssl.SSLError | TimeoutError):
        error = error.__cause__
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    return "it did not answer in time" if error else "the connection was refused or lost"
