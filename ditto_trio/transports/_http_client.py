"""The caller's end of HTTP."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Unpack
from urllib.parse import urljoin, urlsplit

import anyio
from anyio.abc import TaskGroup

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.http import HttpClient, HttpError, HttpResponse
from ditto_trio._support.kept import uninterrupted
from ditto_trio._support.wire_text import dump, load
from ditto_trio.contracts import ConfigError, ContractError, JsonObject, JsonValue, TransportError

from ._call import Pending, RemoteCall
from ._caller import RemoteTransport, TransportOptions
from ._checks import BODY_LIMIT, SOME_BYTES, check_token
from ._replies import BUSY, Reply, invalid_reply, read_reply
from ._wire import REPORT_WINDOW

if TYPE_CHECKING:
    import ssl

_CONNECTIONS = 512  # calls past this many wait their turn

# What a worker's server answers before it looks at the envelope.
_REJECTIONS = {
    400: Reply("refused", "INVALID_REQUEST", "the server could not read the request (HTTP 400)"),
    401: Reply("refused", "UNAUTHORIZED", "the server has another token (HTTP 401)"),
    404: Reply("refused", "INVALID_REQUEST", "the server has no worker endpoint at that URL (HTTP 404)"),
    413: Reply("refused", "INVALID_REQUEST", "the request is over the server's max_body_bytes (HTTP 413)"),
}


@asynccontextmanager
async def create_http_transport(
    *,
    id: str,
    url: str,
    token: str,
    max_body_bytes: float = BODY_LIMIT,
    tls: "ssl.SSLContext | None" = None,
    **options: Unpack[TransportOptions],
) -> AsyncIterator[RemoteTransport]:
    """Give a transport to one worker server, for `async with`. It connects on demand.

    `url` is the endpoint, which ends in `/ditto/invoke`, or just the server's origin. `max_body_bytes` bounds
    each request, report and reply. `tls` replaces the default trust.
    """
    # Cancels have a client of their own, so that they never queue behind the calls that they are to stop.
    async with HttpClient(tls=tls, max_connections=_CONNECTIONS) as calls, HttpClient(tls=tls) as errands:
        transport = HttpTransport(id, url, token, max_body_bytes, calls, errands, **options)
        try:
            yield transport
        finally:
            # Hanging up stops the calls.
            transport.mark_disconnected("CHANNEL_CLOSED", "its transport is closed")


class _Exchange:
    """The tasks of one call. A cancellation must not reach them, as an interrupted read cannot go on."""

    def __init__(self, call: Pending, group: TaskGroup) -> None:
        self.call = call
        self.scopes: list[anyio.CancelScope] = []
        self.has_connection = False
        self._group = group

    def start(self, async_fn: Callable[[Pending], Awaitable[None]]) -> None:
        scope = anyio.CancelScope(shield=True)

        async def shielded() -> None:
            with scope:
                await async_fn(self.call)

        self.scopes.append(scope)
        self._group.start_soon(uninterrupted(shielded), name=async_fn.__qualname__)


class HttpTransport(RemoteTransport):
    def __init__(
        self,
        id: str,
        url: str,
        token: str,
        limit: float,
        calls: HttpClient,
        errands: HttpClient,
        **options: Unpack[TransportOptions],
    ) -> None:
        super().__init__(id, **options)
        self._url = _endpoint(url)
        self._limit = int(min(SOME_BYTES.check("max_body_bytes", limit), 2**62))
        self._headers = {
            "authorization": f"Bearer {check_token(token)}",
            "content-type": "application/json",
            "x-ditto-protocol": "1",
        }
        self._calls, self._errands = calls, errands
        self._connections = anyio.Semaphore(_CONNECTIONS, fast_acquire=True)
        self._going_away = False

    def dump_request(self, envelope: JsonObject) -> bytes:
        return dump(envelope, self._limit)

    async def _converse(self, call: Pending) -> None:
        async with anyio.create_task_group() as group:
            exchange = call.state = _Exchange(call, group)
            try:
                await super()._converse(call)
            finally:
                call.state = None
                for scope in exchange.scopes:
                    scope.cancel()
                if exchange.has_connection:
                    self._connections.release()

    async def wait_for_room(self, call: RemoteCall) -> None:
        await self._connections.acquire()
        call.state.has_connection = True
        # A request that meets the server's exit would have an unknown outcome. A health check risks nothing.
        if self._going_away and self._broken is None:
            with suppress(HttpError):
                async with self._errand("GET", "health") as response:
                    await response.read(self._limit)
                    self._going_away = response.status != 200
            if self._going_away:
                call.refuse(BUSY, "the server is draining or gone")

    def send_request(self, call: RemoteCall) -> None:
        call.state.start(self._post)

    def send_cancel(self, call: RemoteCall) -> None:
        call.state.start(self._post_cancel)

    def send_more(self, call: RemoteCall) -> None:
        call.state.call.changed.notify()  # the connection's own flow control does the rest

    async def _post(self, call: Pending) -> None:
        try:
            async with self._calls.stream(
                "POST", self._url, headers=self._headers, content=call.request
            ) as got:
                reply = await self._read(call, got)
        except HttpError as error:
            code = "INVALID_RESPONSE" if error.kind == "too_large" else "COMMUNICATION_ERROR"
            reply = Reply("unknown" if error.sent else "refused", code, str(error))
        except ContractError as error:
            reply = invalid_reply(str(error))
        self._going_away |= reply.draining
        call.end(reply)

    async def _read(self, call: Pending, response: HttpResponse) -> Reply:
        status, ours = response.status, response.headers.get("x-ditto-protocol") == "1"
        if status == 200 and not ours:
            return invalid_reply("it lacks the x-ditto-protocol header")
        if status == 200 and response.headers.get("content-type") == "application/x-ndjson":
            return await self._read_lines(call, response)
        if status == 200:
            return read_reply(call.id, {"result": load(await response.read(self._limit))})
        body = None
        if ours:
            with suppress(ContractError):
                body = load(await response.read(self._limit))
        if type(body) is dict and "outcome" in body and "error" in body:
            return read_reply(call.id, body)
        # A plain peer also answers 413 to a result that is too large, after its handler has run.
        if status in _REJECTIONS and (status != 413 or body == {"error": "Request too large"}):
            return _REJECTIONS[status]
        return Reply("unknown", "REMOTE_ERROR", f"the server answered HTTP {status}")

    async def _read_lines(self, call: Pending, response: HttpResponse) -> Reply:
        rest, reply = bytearray(), None
        while piece := await response.receive():
            if reply is not None:
                return invalid_reply("it goes on after the result")
            rest += piece
            lines = rest.split(b"\n") if b"\n" in piece else [rest]
            if max(map(len, lines)) > self._limit:
                return invalid_reply(f"it is larger than {self._limit} bytes")
            rest = lines.pop()
            for message in map(load, lines):
                if type(message) is not dict or "report" not in message:
                    reply = read_reply(call.id, message)
                    break
                while len(call.reports) >= REPORT_WINDOW and not call.stopping:
                    await call.changed.wait()
                call.hear(message)
        return reply or invalid_reply("it ends before the result")

    async def _post_cancel(self, call: Pending) -> None:
        with suppress(HttpError):  # whatever becomes of this, only the call's own reply counts
            async with self._errand("POST", "cancel", dump_json({"id": call.id})) as response:
                await response.read(self._limit)

    async def list_workers(self, nodes: Sequence[str]) -> JsonValue:
        code, why = "TIMEOUT", "the server did not answer in time"
        try:
            with anyio.move_on_after(self._timeout):
                async with self._errand("GET", "workers") as response:
                    if response.status == 200:
                        return load(await response.read(self._limit))
                    other = Reply("refused", "REMOTE_ERROR", f"the server answered HTTP {response.status}")
                    rejection = _REJECTIONS.get(response.status, other)
                    code, why = rejection.code, rejection.why
        except HttpError as error:
            code, why = "COMMUNICATION_ERROR", str(error)
        except ContractError as error:
            code, why = "INVALID_RESPONSE", invalid_reply(str(error)).why
        raise TransportError(f"Cannot list the workers at {self._url}: {why}.", code=code, status="not_sent")

    def _errand(
        self, method: str, route: str, content: bytes | None = None
    ) -> AbstractAsyncContextManager[HttpResponse]:
        return self._errands.stream(method, urljoin(self._url, route), headers=self._headers, content=content)


def _endpoint(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if plain and parts.scheme in ("http", "https") and not parts.query and not parts.fragment:
            return url if parts.path.strip("/") else urljoin(url, "/ditto/invoke")
    # Not quoted, as it may hold a password.
    raise ConfigError(
        "A transport's url must begin with http:// or https://, and have no user name or query."
    )
