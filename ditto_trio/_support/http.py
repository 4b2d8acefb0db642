"""The HTTP client behind model providers, the HTTP transport, web search and embeddings.

httpx's pool scans all its connections for each request, which collapses at a few hundred, and a request that
is cancelled at the wrong moment keeps its slot for ever. So each request here borrows a transport that holds
one connection, and gives it back only after a complete exchange. Any other ending closes it.

Redirects are never followed, and nothing is retried. Errors quote neither the request nor the reply.
"""

import functools
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, cast

import anyio

from .waiting import run_despite_cancel

if TYPE_CHECKING:
    import ssl

    import httpx

# Under the five seconds after which common servers hang up, so that a request does not race with that.
_KEEP_ALIVE = 4.0
_PIECE = 65536
_DEFAULT_HEADERS = {"accept-encoding": "identity", "user-agent": "ditto-trio"}

Failure = Literal["invalid", "connect", "silent", "broken", "too_large"]


class HttpError(Exception):
    """An exchange that failed. The message is a clause that is safe to show to anyone.

    `kind` is `"invalid"` (the URL or a header), `"connect"`, `"silent"` (`idle_timeout` passed), `"broken"`
    (cut off, or not HTTP) or `"too_large"`.
    """

    def __init__(self, kind: Failure, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def sent(self) -> bool:
        """Whether the server may have received the request."""
        return self.kind not in ("invalid", "connect")


class HttpResponse:
    """A status, case-insensitive headers, and a body that is read on demand."""

    def __init__(self, response: "httpx.Response") -> None:
        self.status = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self._response = response
        # httpx's own decoders inflate a chunk whole, however large it becomes.
        self._chunks = aiter(cast("httpx.AsyncByteStream", response.stream))
        self._encoding = response.headers.get("content-encoding", "identity").strip().lower()
        self._inflater = (
            None if self._encoding in ("identity", "") else zlib.decompressobj(32 + zlib.MAX_WBITS)
        )
        self._complete = False

    async def receive(self) -> bytes:
        """Give the next piece of the body, decompressed, or `b""` at its end."""
        if self._inflater is None:
            return await self._receive_raw()
        while True:
            await anyio.lowlevel.checkpoint()
            raw = self._inflater.unconsumed_tail or await self._receive_raw()
            try:
                piece = self._inflater.decompress(raw, _PIECE)
            except zlib.error:
                raise HttpError("broken", "the reply's compression is damaged or is not gzip") from None
            if self._inflater.unused_data or not (raw or piece or self._inflater.eof):
                raise HttpError("broken", "the compressed reply does not end where the body ends")
            if piece or not raw:
                return piece

    async def read(self, limit: int) -> bytes:
        """Give the rest of the body, or fail as `"too_large"` once it passes `limit` decompressed bytes."""
        declared = self.headers.get("content-length", "")
        too_large = declared.isdecimal() and int(declared) > limit
        pieces, size = [], 0
        while not too_large and (piece := await self.receive()):
            pieces.append(piece)
            size += len(piece)
            too_large = size > limit
        if too_large:
            raise HttpError("too_large", f"the reply is larger than {limit} bytes")
        return b"".join(pieces)

    async def _receive_raw(self) -> bytes:
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
        except Exception as error:
            raise _translate(error) from None
        self._complete = True
        return b""

    async def _abandon(self) -> None:
        # The body is a chain of async generators, and closing the outermost leaves the rest to the garbage
        # collector. A cancellation raised at the innermost's next read unwinds them all.
        with anyio.CancelScope() as scope, suppress(HttpError):
            scope.cancel()
            skipped = 0
            while skipped <= 4 * _PIECE and (chunk := await self._receive_raw()):
                skipped += len(chunk)
        await self._response.aclose()


class _Origin:
    """How to reach one scheme, host and port, and the idle transports that lead there, oldest first."""

    def __init__(self, url: "httpx.URL", tls: "ssl.SSLContext | None") -> None:
        """Import, and read certificates and the environment: this blocks."""
        import ssl
        import urllib.request

        import httpcore  # noqa: F401  (httpx would import it on the event loop)
        import httpx

        proxies = urllib.request.getproxies_environment()
        direct = url.host in ("localhost", "127.0.0.1", "::1")
        direct = direct or urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies)  # type: ignore[attr-defined]
        proxy = None if direct else proxies.get(url.scheme) or proxies.get("all")
        if tls is None:
            tls = _default_tls() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = deque()
        self.new_transport: Callable[[], httpx.AsyncHTTPTransport] = functools.partial(
            httpx.AsyncHTTPTransport,
            verify=tls,
            proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
            limits=httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE),
        )


class HttpClient:
    """Sends requests over kept-alive connections. Making one costs nothing; `aclose` it when done.

    Past `max_connections`, requests wait their turn. `tls` replaces the default trust. With `client`,
    requests go through that httpx client instead, and closing it stays its owner's job.
    """

    def __init__(
        self,
        *,
        client: "httpx.AsyncClient | None" = None,
        tls: "ssl.SSLContext | None" = None,
        max_connections: int = 512,
    ) -> None:
        self._client = client
        self._tls = tls
        self._slots = anyio.Semaphore(max_connections)
        self._preparing = anyio.Lock()
        self._origins: dict[tuple[str, bytes], _Origin] = {}
        self._routes: dict[str, tuple[httpx.URL, _Origin]] = {}
        self._closed = False

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        content: bytes | None = None,
        connect_timeout: float | None = 10.0,
        idle_timeout: float | None = None,
    ) -> AsyncIterator[HttpResponse]:
        """Send a request and give its response, whatever the status, or raise `HttpError`.

        Leaving before the body's end closes the connection, which tells the server to stop. `idle_timeout`
        bounds each wait for bytes; bound the whole with a cancel scope.
        """
        try:
            self._slots.acquire_nowait()
        except anyio.WouldBlock:
            await self._slots.acquire()
        exchange = _Exchange()
        try:
            target, origin = self._routes.get(url) or await self._route(url)
            timeout = {"connect": connect_timeout, "read": idle_timeout, "write": idle_timeout, "pool": None}
            if self._client is None:
                exchange.transport = await _borrow(origin)
            headers = {**_DEFAULT_HEADERS, **(headers or {})}
            response = await exchange.send(self._client, method, target, headers, content, timeout)
            yield response
            if response._complete:
                await response._response.aclose()
                if exchange.transport is not None and not self._closed:
                    origin.idle.append((time.monotonic(), exchange.transport))
                    exchange.transport = None
                exchange.finished = exchange.transport is None
        finally:
            try:
                if not exchange.finished:
                    await run_despite_cancel(exchange.abort)
            finally:
                self._slots.release()

    async def aclose(self) -> None:
        """Close the idle connections, even when cancelled. One in use closes when its request ends."""
        self._closed = True

        async def close_idle() -> None:
            for origin in list(self._origins.values()):
                while origin.idle:
                    await origin.idle.pop()[1].aclose()

        await run_despite_cancel(close_idle)

    async def __aenter__(self) -> "HttpClient":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _route(self, url: str) -> "tuple[httpx.URL, _Origin]":
        async with self._preparing:
            if url in self._routes:
                return self._routes[url]
            # The first parse imports httpx, which takes a tenth of a second.
            target = _parse(url) if self._origins else await anyio.to_thread.run_sync(_parse, url)
            key = (target.scheme, target.netloc)
            if key not in self._origins:
                self._origins[key] = await anyio.to_thread.run_sync(_Origin, target, self._tls)
            if len(self._routes) >= 256:
                self._routes.clear()
            route = self._routes[url] = (target, self._origins[key])
            return route


class _Exchange:
    """What one request holds, so that any ending can let go of it."""

    transport: "httpx.AsyncHTTPTransport | None" = None
    response: HttpResponse | None = None
    socket: Any = None
    finished = False

    async def send(
        self,
        client: "httpx.AsyncClient | None",
        method: str,
        url: "httpx.URL",
        headers: Mapping[str, str],
        content: bytes | None,
        timeout: Mapping[str, float | None],
    ) -> HttpResponse:
        import httpx

        extensions: dict[str, Any] = {"timeout": timeout}
        try:
            if client is not None:
                request = client.build_request(
                    method, url, headers=headers, content=content, extensions=extensions
                )
                request.stream = _body_type()(content)
                response = await client.send(request, stream=True, follow_redirects=False)
            else:
                assert self.transport is not None
                if url.scheme == "https":
                    extensions["trace"] = self._note_socket
                request = httpx.Request(method, url, headers=headers, content=content, extensions=extensions)
                request.stream = _body_type()(content)
                response = await self.transport.handle_async_request(request)
        except Exception as error:
            raise _translate(error) from None
        self.response = HttpResponse(response)
        return self.response

    async def _note_socket(self, event: str, details: Mapping[str, Any]) -> None:
        # httpcore forgets a socket whose TLS handshake is cancelled.
        if event == "connection.connect_tcp.complete":
            self.socket = details["return_value"]

    async def abort(self) -> None:
        try:
            if self.response is not None:
                await self.response._abandon()
        finally:
            for held in (self.transport, self.socket):
                if held is not None:
                    await held.aclose()


async def _borrow(origin: _Origin) -> "httpx.AsyncHTTPTransport":
    while origin.idle and origin.idle[0][0] < time.monotonic() - _KEEP_ALIVE:
        await origin.idle.popleft()[1].aclose()
    return origin.idle.pop()[1] if origin.idle else origin.new_transport()


@functools.cache
def _body_type() -> "Callable[[bytes | None], httpx.AsyncByteStream]":
    import httpx

    class Body(httpx.AsyncByteStream):
        """httpx's own is an async generator, which is left unfinished when sending is cut short."""

        def __init__(self, content: bytes | None) -> None:
            self._content = self._unsent = content

        def __aiter__(self) -> "Body":
            self._unsent = self._content
            return self

        async def __anext__(self) -> bytes:
            piece, self._unsent = self._unsent, None
            if not piece:
                raise StopAsyncIteration
            return piece

    return Body


@functools.cache
def _default_tls() -> "ssl.SSLContext":
    import httpx

    return httpx.create_ssl_context()


def _parse(url: str) -> "httpx.URL":
    import httpx

    with suppress(httpx.InvalidURL, UnicodeError):
        target = httpx.URL(url)
        if target.scheme in ("http", "https") and target.host and 0 <= (target.port or 0) < 65536:
            return target
    raise HttpError("invalid", "the address is not an http:// or https:// URL")


def _translate(error: Exception) -> Exception:
    """Put a failure in our own words: httpx's may quote a header that holds a key."""
    import socket
    import ssl

    import httpx

    if isinstance(error, httpx.LocalProtocolError | UnicodeError):
        return HttpError("invalid", "a header, such as the key, holds a character that HTTP does not allow")
    if isinstance(error, httpx.ConnectTimeout):
        return HttpError("connect", "the connection was not accepted in time")
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLError | socket.gaierror):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLError):
            return HttpError("connect", f"TLS failed ({cause.reason})")
        return HttpError(
            "connect", "the host's name was not found" if cause else "the connection was refused"
        )
    if isinstance(error, httpx.TimeoutException):
        return HttpError("silent", "the server went silent")
    if isinstance(error, httpx.TransportError | OSError):
        return HttpError("broken", "the connection ended before the reply did, or the reply is not HTTP")
    return error
