"""A small HTTP/1.1 server for the worker's ASGI application, on h11.

uvicorn does not run on trio. Hypercorn keeps a connection that its caller has closed until the keep-alive
timer fires, and waits for ever to write to a caller that does not read. Invariants:

1. A connection has one task, and is closed when that task ends: at the latest when its caller hangs up and
   the application has returned.
2. Nothing that goes wrong with one connection, or with accepting one, ends the server.
"""

import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from http.client import responses
from typing import Any
from urllib.parse import unquote

import anyio
import h11
from anyio.abc import ByteStream, SocketListener, TaskGroup
from anyio.streams.tls import TLSStream

from ditto_trio.contracts import ConfigError

logger = logging.getLogger("ditto_trio.transports")

Message = MutableMapping[str, Any]
Application = Callable[..., Awaitable[None]]

# Far longer than callers keep a connection. After a handler has blocked the loop, this timer would otherwise
# close connections on which requests have been waiting.
_KEEP_ALIVE = 600
_HANDSHAKE_TIMEOUT = 60
_ACCEPT_PAUSE = 0.1
_READ_AHEAD = 2**16  # bytes of a head, or of the requests that follow an unanswered one
_GONE = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


def listen(address: str, option: str = "--http") -> socket.socket:
    """Listen on the `HOST:PORT` that was given to a command's option."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"{option} takes HOST:PORT, like 127.0.0.1:8080, not {address!r}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {address}: {error.strerror}.") from error


async def serve_asgi(
    app: Application,
    sock: socket.socket,
    tls: ssl.SSLContext | None,
    *,
    until: Callable[[], Awaitable[object]],
    grace: float,
) -> None:
    """Serve on a listening socket until `until` returns. Responses then have `grace` seconds to be read."""
    async with await SocketListener.from_socket(sock) as listener, anyio.create_task_group() as connections:
        server = _Server(app, tls, connections)
        async with anyio.create_task_group() as intake:
            intake.start_soon(server.accept, listener)
            await until()
            intake.cancel_scope.cancel()
        connections.cancel_scope.deadline = anyio.current_time() + grace
        server.close_idle_connections()
        await listener.aclose()


class _Server:
    def __init__(self, app: Application, tls: ssl.SSLContext | None, group: TaskGroup) -> None:
        self._app, self._tls, self._group = app, tls, group
        self._idle: set[anyio.CancelScope] = set()
        self._closing = False

    async def accept(self, listener: SocketListener) -> None:
        while True:
            try:
                self._group.start_soon(self._serve, await listener.accept())
            except (OSError, anyio.BrokenResourceError) as error:
                # Out of descriptors, say. Callers wait in the kernel's queue meanwhile.
                logger.warning("Cannot accept a connection: %s", error.__cause__ or error)
                await anyio.sleep(_ACCEPT_PAUSE)

    def close_idle_connections(self) -> None:
        self._closing = True
        for scope in self._idle:
            scope.cancel()

    async def _serve(self, stream: ByteStream) -> None:
        try:
            with suppress(*_GONE):
                if self._tls is not None:
                    with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                        stream = await TLSStream.wrap(
                            stream, server_side=True, ssl_context=self._tls, standard_compatible=False
                        )
                await self._converse(_Connection(stream))
        except Exception:
            logger.exception("A request could not be answered")
        finally:
            await anyio.aclose_forcefully(stream)

    async def _converse(self, connection: "_Connection") -> None:
        while not self._closing:
            scope = None
            with anyio.move_on_after(_KEEP_ALIVE) as idle:
                self._idle.add(idle)
                try:
                    scope = await connection.next_request()
                finally:
                    self._idle.remove(idle)
            if scope is None:
                return
            await self._app(scope, connection.receive, connection.send)
            if not connection.make_ready():
                return


class _Connection:
    """Turns h11's events into ASGI's messages, and back."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_READ_AHEAD)
        self._head = b""  # of the response, held back so that it goes out with the first of the body
        self._wants_body = True

    async def next_request(self) -> Message | None:
        try:
            request = await self._next_event()
        except h11.RemoteProtocolError as error:
            headers = [(b"content-length", b"0"), (b"connection", b"close")]
            await self.send(
                {"type": "http.response.start", "status": error.error_status_hint, "headers": headers}
            )
            await self.send({"type": "http.response.body"})
            return None
        if not isinstance(request, h11.Request):
            return None
        self._wants_body = request.method != b"HEAD"
        path, _, query = request.target.partition(b"?")
        return {
            "type": "http",
            "method": request.method.decode(),
            "path": unquote(path),
            "query_string": query,
            "headers": list(request.headers),
        }

    async def receive(self) -> Message:
        with suppress(h11.RemoteProtocolError, *_GONE):
            if self._http.their_state is h11.SEND_BODY:
                event = await self._next_event()
                if isinstance(event, h11.Data):
                    return {"type": "http.request", "body": event.data, "more_body": True}
                return {"type": "http.request"}
            if self._http.their_state is not h11.ERROR:
                while len(self._http.trailing_data[0]) < _READ_AHEAD:  # only reading shows a hang-up
                    self._http.receive_data(await self._stream.receive())
                await anyio.sleep_forever()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._http.our_state is h11.ERROR:
            raise ConnectionError("The caller has gone.")
        if message["type"] == "http.response.start":
            status, headers = message["status"], message["headers"]
            self._head = self._http.send(
                h11.Response(status_code=status, headers=headers, reason=responses[status])
            )
            return
        data, self._head = self._head, b""
        if message.get("body") and self._wants_body:
            data += self._http.send(h11.Data(data=message["body"]))
        if not message.get("more_body"):
            data += self._http.send(h11.EndOfMessage())
        if data:
            try:
                await self._stream.send(data)
            except _GONE as error:
                self._http.send_failed()
                raise ConnectionError("The caller has gone.") from error

    def make_ready(self) -> bool:
        """After a response, say whether the connection can carry another request."""
        if self._http.their_state is h11.SEND_BODY:  # the end of an empty body, which nobody asked for
            with suppress(h11.RemoteProtocolError):
                self._http.next_event()
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.they_are_waiting_for_100_continue:
                go_on = h11.InformationalResponse(status_code=100, headers=[])
                await self._stream.send(self._http.send(go_on))
            self._http.receive_data(await self._stream.receive())
        return event
