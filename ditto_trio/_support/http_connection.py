"""One HTTP/1.1 connection as an httpx transport, with llhttp as its parser.

httpx's own transport spends more on a streamed token than all the rest of an agent does, and a cancellation
at the wrong moment makes it lose a socket. Importing this is slow, so `http_routes.load` does it in a thread.

Invariants:

1. The socket is held from the moment that it connects, and `aclose` closes it before it first waits. So no
   cancellation can lose it or keep it open.
2. It is used again only after one whole reply, with nothing behind it.
3. It holds one read of the body, and a bounded amount of anything else.
"""

import base64
import math
import re
import select
import socket
import ssl
from contextlib import suppress
from typing import Any, Self

import anyio
import httptools
import httpx
from anyio.abc import ByteStream, SocketAttribute, SocketStream
from anyio.streams.tls import TLSStream

from .http_errors import HttpError, bad_header, cut_off, not_connected, silent

_LONGEST_HEAD = 200_000
_WORTH_A_COPY = 200_000  # a shorter body is joined to the head, which saves a write
_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_LOST = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)


class _Reply:
    """What the parser has found. Its methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.complete = self.keep_alive = False
        self.parser: Any = httptools.HttpResponseParser(self)
        # What small servers get wrong, and other clients forgive.
        self.parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
            lenient_chunked_length=True,
        )

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second reply")
        self.headers.clear()  # of an interim reply, such as 103

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or else it is a trailer
            self.headers.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        self.complete, self.keep_alive = bool(self.status), self.parser.should_keep_alive()

    def feed(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keep_alive = False
            if not self.complete:
                raise cut_off() from None
        if self.complete:
            self.parser = None  # it refers back to us, which would leave both to the garbage collector

    def feed_end(self) -> None:
        """A body whose length is not given ends with the connection. Any other has been cut off."""
        framing = (b"content-length", b"transfer-encoding")
        if not self.status or any(name.lower() in framing for name, _ in self.headers):
            raise cut_off()
        self.complete, self.keep_alive = True, False


class Connection(httpx.AsyncBaseTransport, httpx.AsyncByteStream):
    """Connects at its first request, and is also the body of its latest response."""

    _socket: SocketStream | None = None
    _stream: ByteStream  # the socket, with any TLS
    _reply = _Reply()  # an empty one, until the first request
    _patience: float | None = None

    def __init__(self, tls: ssl.SSLContext, proxy: httpx.URL | None, proxy_tls: ssl.SSLContext) -> None:
        self._tls, self._proxy, self._proxy_tls = tls, proxy, proxy_tls

    @property
    def reusable(self) -> bool:
        """Whether the latest reply has come whole, and allows another request."""
        return self._reply.complete and self._reply.keep_alive

    def is_quiet(self) -> bool:
        """Say whether an idle connection is still good. It is readable only if the server has hung up."""
        if self._raw.fileno() < 0:
            return False
        poll = select.poll()
        poll.register(self._raw, select.POLLIN)
        return not poll.poll(0)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send a request, and give its response as soon as the headers have come."""
        url, headers, timeouts = request.url, request.headers.raw, request.extensions["timeout"]
        target, proxy = url.raw_path, self._proxy
        if proxy and url.scheme == "http" and proxy.scheme.startswith("http"):
            target, headers = b"http://" + url.netloc + target, headers + _credentials(proxy)
        head = _head(request.method.encode(), target, headers)
        if self._socket is None:
            try:
                with anyio.fail_after(timeouts["connect"]):
                    await self._connect(url)
            except _LOST as error:
                raise not_connected(error, by_proxy=proxy is not None) from None
        self._patience = timeouts["read"]
        reply = await self._exchange(head, request.content)
        return httpx.Response(reply.status, headers=reply.headers, stream=self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        reply, unused = self._reply, 0
        while not reply.pieces:
            if reply.complete:
                raise StopAsyncIteration
            unused = await self._read(unused)
        piece = b"".join(reply.pieces)
        reply.pieces.clear()
        return piece

    async def aclose(self) -> None:
        """Close the socket, even when cancelled."""
        if self._socket is not None:
            # asyncio closes only on its next turn, and the server should stop now. uvloop refuses this.
            with suppress(OSError, TypeError):
                self._raw.shutdown(socket.SHUT_RDWR)
            self._reply.parser = None  # see `feed`
            with anyio.CancelScope(shield=True):
                await self._socket.aclose()

    async def _exchange(self, head: bytes, body: bytes = b"") -> _Reply:
        reply = self._reply = _Reply()
        # A server may refuse a request and hang up before it has read it all. Its reply says why.
        with self._while_patient() as scope, suppress(*_LOST):
            for piece in (head + body,) if len(body) < _WORTH_A_COPY else (head, body):
                await self._stream.send(piece)
        if scope.cancelled_caught:
            raise silent()
        unused = 0
        while not reply.status:
            unused = await self._read(unused)
        return reply

    async def _read(self, unused: int) -> int:
        """Read once. `unused` counts the bytes that have brought nothing for the caller so far."""
        if unused > _LONGEST_HEAD:
            raise cut_off()
        with self._while_patient():
            try:
                data = await self._stream.receive()
            except anyio.EndOfStream:
                self._reply.feed_end()
                return unused
            except _LOST:
                raise cut_off() from None
            self._reply.feed(data)
            return unused + len(data)
        raise silent()

    def _while_patient(self) -> anyio.CancelScope:
        return anyio.move_on_after(math.inf if self._patience is None else self._patience)

    async def _connect(self, url: httpx.URL) -> None:
        proxy = self._proxy
        self._stream = self._socket = await anyio.connect_tcp(*_address(proxy or url))
        self._raw: socket.socket = self._socket.extra(SocketAttribute.raw_socket)
        if proxy and proxy.scheme == "https":
            await self._start_tls(proxy, self._proxy_tls)
        if proxy and proxy.scheme.startswith("socks"):
            await _through_socks(self._stream, proxy, url)
        elif proxy and url.scheme == "https":
            await self._tunnel(proxy, url)
        if url.scheme == "https":
            await self._start_tls(url, self._tls)

    async def _start_tls(self, url: httpx.URL, tls: ssl.SSLContext) -> None:
        tls.set_alpn_protocols(["http/1.1"])
        self._stream = await TLSStream.wrap(
            self._stream, hostname=_address(url)[0], ssl_context=tls, standard_compatible=False
        )

    async def _tunnel(self, proxy: httpx.URL, url: httpx.URL) -> None:
        target = url.netloc if url.port else url.netloc + b":443"
        try:
            reply = await self._exchange(_head(b"CONNECT", target, [(b"Host", target), *_credentials(proxy)]))
        except HttpError:
            raise HttpError("connect", "the proxy refused to connect") from None
        if reply.status >= 300:
            raise HttpError("connect", f"the proxy refused to connect (HTTP {reply.status})")


def _address(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or _PORTS[url.scheme]


def _head(method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]) -> bytes:
    names, values = zip(*headers, strict=True)
    if not all(map(_NAME.fullmatch, names)) or _CONTROL.search(b"".join(values)):
        raise bad_header()
    return b"%b %b HTTP/1.1\r\n%b\r\n\r\n" % (method, target, b"\r\n".join(map(b": ".join, headers)))


def _credentials(proxy: httpx.URL) -> list[tuple[bytes, bytes]]:
    secret = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
    return [(b"Proxy-Authorization", b"Basic " + secret)] if proxy.userinfo else []


async def _through_socks(stream: ByteStream, proxy: httpx.URL, url: httpx.URL) -> None:
    from socksio import SOCKSError, socks5

    async def ask(request: Any) -> Any:
        session.send(request)
        await stream.send(session.data_to_send())
        return session.receive_data(await stream.receive())

    session, methods = socks5.SOCKS5Connection(), socks5.SOCKS5AuthMethod
    method = methods.USERNAME_PASSWORD if proxy.userinfo else methods.NO_AUTH_REQUIRED
    log_in = socks5.SOCKS5UsernamePasswordRequest(proxy.username.encode(), proxy.password.encode())
    connect = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, _address(url))
    with suppress(SOCKSError):
        if (
            (await ask(socks5.SOCKS5AuthMethodsRequest([method]))).method == method
            and (not proxy.userinfo or (await ask(log_in)).success)
            and (await ask(connect)).reply_code == socks5.SOCKS5ReplyCode.SUCCEEDED
        ):
            return
    raise HttpError("connect", "the proxy refused to connect")
