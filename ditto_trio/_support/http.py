"""The HTTP client behind model providers, the HTTP transport, web search and embeddings.

httpx's pool scans all its connections for each request, which collapses at a few hundred. So each request
here borrows one connection, and gives it back only after a complete exchange. Any other ending closes it.

Redirects are never followed, and nothing is retried. Errors quote neither the request nor the reply.
"""

import functools
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, cast

import anyio

from .http_errors import HttpError as HttpError
from .http_errors import translate
from .http_routes import Origin, is_loaded, load, parse_url
from .waiting import in_thread, run_despite_cancel

if TYPE_CHECKING:
    import ssl

    import httpx

    from .http_connection import Connection

# Under the five seconds after which common servers hang up, so that a request does not race with that.
_KEEP_ALIVE = 4.0
_PIECE = 65536
_DEFAULT_HEADERS = {"accept-encoding": "identity", "user-agent": "ditto-trio"}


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

    def receive(self) -> Awaitable[bytes]:
        """Give the next piece of the body, decompressed, or `b""` at its end."""
        return self._receive_raw() if self._inflater is None else self._receive_inflated()

    async def _receive_inflated(self) -> bytes:
        assert self._inflater is not None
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
            raise translate(error) from None
        return b""

    async def abandon(self) -> None:
        """Let go, at any point, of a body that comes from the user's own httpx client."""
        # The body is a chain of async generators, and closing the outermost leaves the rest to the garbage
        # collector. A cancellation raised at the innermost's next read unwinds them all.
        with anyio.CancelScope() as scope, suppress(HttpError):
            scope.cancel()
            skipped = 0
            while skipped <= 4 * _PIECE and (chunk := await self._receive_raw()):
                skipped += len(chunk)
        await self._response.aclose()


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
        max_connections: int = 1000,
    ) -> None:
        self._client = client
        self._tls = tls
        self._slots = anyio.Semaphore(max_connections)
        self._preparing = anyio.Lock()
        self._origins: dict[tuple[str, bytes], Origin] = {}
        self._routes: dict[str, tuple[httpx.URL, Origin]] = {}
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
        connection = response = None
        try:
            target, origin = self._routes.get(url) or await self._route(url)
            timeout = {"connect": connect_timeout, "read": idle_timeout, "write": idle_timeout, "pool": None}
            if self._client is None:
                connection = await _borrow(origin)
            headers = {**_DEFAULT_HEADERS, **(headers or {})}
            response = await self._send(connection, method, target, headers, content, timeout)
            del content  # which may be large, while the reply may take minutes
            yield response
            if connection is not None and connection.reusable and not self._closed:
                origin.idle.append((time.monotonic(), connection))
                connection = None
        finally:
            try:
                if connection is not None:
                    await connection.aclose()
                elif self._client is not None and response is not None:
                    await run_despite_cancel(response.abandon)
            finally:
                self._slots.release()

    async def aclose(self) -> None:
        """Close the idle connections, even when cancelled. One in use closes when its request ends."""
        self._closed = True

        async def close_idle() -> None:
            for origin in list(self._origins.values()):
                while origin.idle:
                    await origin.idle.pop()[1].aclose()

        if any(origin.idle for origin in self._origins.values()):
            await run_despite_cancel(close_idle)

    async def __aenter__(self) -> "HttpClient":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _route(self, url: str) -> "tuple[httpx.URL, Origin]":
        if not is_loaded(url):
            async with self._preparing:
                if not is_loaded(url):
                    await in_thread(functools.partial(load, url))
        target = parse_url(url)
        key = (target.scheme, target.netloc)
        if key not in self._origins:
            self._origins[key] = Origin(target, self._tls)
        if len(self._routes) >= 256:
            self._routes.clear()
        route = self._routes[url] = (target, self._origins[key])
        return route

    async def _send(
        self,
        connection: "Connection | None",
        method: str,
        url: "httpx.URL",
        headers: Mapping[str, str],
        content: bytes | None,
        timeout: Mapping[str, float | None],
    ) -> HttpResponse:
        import httpx

        build = httpx.Request if self._client is None else self._client.build_request
        try:
            request = build(method, url, headers=headers, content=content, extensions={"timeout": timeout})
            if connection is not None:
                return HttpResponse(await connection.handle_async_request(request))
            assert self._client is not None
            request.stream = _body_type()(content)
            return HttpResponse(await self._client.send(request, stream=True, follow_redirects=False))
        except Exception as error:
            raise translate(error) from None


async def _borrow(origin: Origin) -> "Connection":
    idle = origin.idle
    while idle and idle[0][0] < time.monotonic() - _KEEP_ALIVE:
        await idle.popleft()[1].aclose()
    while idle and not idle[-1][1].is_quiet():
        await idle.pop()[1].aclose()
    return idle.pop()[1] if idle else origin.new_connection()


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
