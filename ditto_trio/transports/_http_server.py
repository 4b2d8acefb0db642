"""The worker's end of HTTP, as an ASGI application."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.wire_text import is_id, load
from ditto_trio.contracts import ContractError, JsonValue
from ditto_trio.runtime import Runtime

from ._artifacts import INLINE_LIMIT
from ._checks import BODY_LIMIT, check_token
from ._receiver import OutgoingReply, Receiver
from ._replies import TOO_LARGE

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_METHODS = {"/ditto/invoke": "POST", "/ditto/cancel": "POST", "/ditto/workers": "GET", "/ditto/health": "GET"}
_JSON, _LINES = b"application/json", b"application/x-ndjson"
_SKIP_TIMEOUT = 2.0  # seconds for which the body of a rejected request may go on arriving


def create_worker_http_handler(
    runtime: Runtime,
    *,
    token: str,
    max_body_bytes: float = BODY_LIMIT,
    inline_limit_bytes: float = INLINE_LIMIT,
) -> Callable[[Message, Receive, Send], Awaitable[None]]:
    """Give an ASGI application that serves the public nodes of `runtime`'s own workers, under `/ditto/`.

    Every route but `/ditto/health` needs `token`. `max_body_bytes` bounds each request, report and reply. If
    the runtime has an artifact store, results over `inline_limit_bytes` go through it.
    """
    receiver = Receiver(
        runtime, max_body_bytes=max_body_bytes, inline_limit_bytes=inline_limit_bytes, paced=False
    )
    return _Handler(runtime, receiver, _digest(f"Bearer {check_token(token)}".encode()))


class _Rejection(Exception):
    def __init__(self, status: int, error: str, *, unread: bool = False) -> None:
        self.status, self.error, self.unread = status, error, unread


class _Handler:
    def __init__(self, runtime: Runtime, receiver: Receiver, authorization: bytes) -> None:
        self._runtime = runtime
        self._receiver = receiver
        self._authorization = authorization

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            try:
                await self._route(scope, receive, send)
            except _Rejection as rejection:
                await _reject(rejection, receive, send)

    async def _route(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in _METHODS:  # mounted under a prefix
            path = path.removeprefix(scope.get("root_path", ""))
        if _METHODS.get(path) != scope["method"] or scope.get("query_string"):
            raise _Rejection(404, "Not found", unread=True)
        if path == "/ditto/health":
            ready = self._runtime.state == "open"
            return await _respond(send, 200 if ready else 503, {"status": "ok" if ready else "draining"})

        headers = dict(scope["headers"])
        if not hmac.compare_digest(_digest(headers.get(b"authorization", b"")), self._authorization):
            raise _Rejection(401, "Unauthorized", unread=True)
        if headers.get(b"x-ditto-protocol") != b"1":
            raise _Rejection(400, "Unsupported protocol", unread=True)
        if path == "/ditto/workers":
            return await _respond(send, 200, self._receiver.list_workers())

        body = await self._read_body(receive)
        cancel = path == "/ditto/cancel"
        if type(body) is not dict or not is_id(body.get("id")):
            raise _Rejection(400, "Invalid request" if cancel else "Invalid invocation")
        if cancel:
            self._receiver.cancel(body["id"])
            return await _respond(send, 202, {})
        await self._invoke(body, receive, send)

    async def _read_body(self, receive: Receive) -> JsonValue:
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                raise _Rejection(400, "Invalid request")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._receiver.max_body_bytes:
                raise _Rejection(413, "Request too large", unread=more)
        try:
            return load(body)
        except ContractError:
            raise _Rejection(400, "Invalid JSON") from None

    async def _invoke(self, envelope: dict[str, Any], receive: Receive, send: Send) -> None:
        async def watch_caller() -> None:
            while (await receive())["type"] != "http.disconnect":
                await anyio.lowlevel.checkpoint()
            response.unheard = True
            if answer is None:
                self._receiver.lose_caller(envelope["id"])

        answer = None
        async with anyio.create_task_group() as group:
            response = _Response(send, group)
            group.start_soon(watch_caller)
            answer = await self._receiver.answer(envelope, response.report)
            if response.unheard:
                await self._receiver.discard(answer)
            await response.finish(answer)
            group.cancel_scope.cancel()


class _Response:
    """A call's reports as they come, then its reply. The first report makes the body a stream of lines."""

    def __init__(self, send: Send, group: TaskGroup) -> None:
        self.unheard = False  # the caller has hung up
        self._send, self._group = send, group
        self._outbox: MemoryObjectSendStream[bytes] | None = None

    async def report(self, text: bytes) -> None:
        # A task of its own writes, so that cancelling the handler cannot cut a line in two.
        if self._outbox is None:
            self._outbox, lines = anyio.create_memory_object_stream[bytes](1)
            self._written = anyio.Event()
            self._group.start_soon(self._write, self._outbox, lines)
        await self._outbox.send(text)

    async def finish(self, answer: OutgoingReply) -> None:
        if self._outbox is not None:
            await self._outbox.send(answer.text)
            self._outbox.close()
            await self._written.wait()
        elif answer.node is None:
            await _respond(self._send, 400, {"error": "Invalid invocation"})
        elif "droppedReports" in answer.message:  # a bare result has no room for the count
            await _respond_with(self._send, 200, answer.text + b"\n", _LINES)
        elif "result" in answer.message:
            await _respond_with(self._send, 200, answer.text[len(b'{"result":') : -1])
        else:
            await _respond_with(self._send, 413 if answer.message["error"] == TOO_LARGE else 500, answer.text)

    async def _write(
        self, outbox: MemoryObjectSendStream[bytes], lines: MemoryObjectReceiveStream[bytes]
    ) -> None:
        with outbox, lines:
            await _quietly(self._send, _start(200, _LINES))
            async for line in lines:
                await _quietly(
                    self._send, {"type": "http.response.body", "body": line + b"\n", "more_body": True}
                )
            await _quietly(self._send, {"type": "http.response.body"})
        self._written.set()


def _digest(header: bytes) -> bytes:
    # Digests have one length, so comparing them tells nothing of the token's.
    return hashlib.sha256(header).digest()


def _start(status: int, content_type: bytes, *more: tuple[bytes, bytes]) -> Message:
    headers = [(b"content-type", content_type), (b"x-ditto-protocol", b"1"), *more]
    return {"type": "http.response.start", "status": status, "headers": headers}


async def _reject(rejection: _Rejection, receive: Receive, send: Send) -> None:
    text = dump_json({"error": rejection.error})
    await _respond_with(send, rejection.status, text, more=rejection.unread)
    if rejection.unread:
        # Closing on unread data resets the connection, and the caller would not learn that nothing ran.
        with anyio.move_on_after(_SKIP_TIMEOUT):
            while (await receive()).get("more_body"):
                await anyio.lowlevel.checkpoint()
        await _quietly(send, {"type": "http.response.body"})


async def _respond(send: Send, status: int, body: JsonValue) -> None:
    await _respond_with(send, status, dump_json(body))


async def _respond_with(
    send: Send, status: int, text: bytes, kind: bytes = _JSON, *, more: bool = False
) -> None:
    await _quietly(send, _start(status, kind, (b"content-length", b"%d" % len(text))))
    await _quietly(send, {"type": "http.response.body", "body": text, "more_body": more})


async def _quietly(send: Send, message: Message) -> None:
    with suppress(OSError):  # how some servers say that the caller has gone
        await send(message)
