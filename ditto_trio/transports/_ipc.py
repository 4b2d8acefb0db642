"""Both ends of IPC, on a channel that a parent and its child share."""

import socket
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Unpack

import anyio
from anyio.abc import TaskGroup, TaskStatus

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.kept import kept, uninterrupted
from ditto_trio._support.wakeup import Wakeup
from ditto_trio._support.wire_text import dump
from ditto_trio.contracts import ContractError, JsonObject, JsonValue, TransportError
from ditto_trio.runtime import Runtime

from ._artifacts import INLINE_LIMIT
from ._call import RemoteCall
from ._caller import RemoteTransport, TransportOptions
from ._channel import LINE_LIMIT, Channel, open_channel, packet
from ._checks import SOME_BYTES
from ._receiver import Receiver
from ._replies import invalid_reply

_STARTUP = 60.0  # seconds that a child may take to list its workers, as it may still be importing


def create_ipc_transport(
    *,
    id: str,
    channel: socket.socket | None = None,
    max_body_bytes: float = LINE_LIMIT,
    **options: Unpack[TransportOptions],
) -> AbstractAsyncContextManager[RemoteTransport]:
    """Give a transport on one end of a socket pair, for `async with`. The socket stays its owner's to close.

    By default it uses the channel that this process inherited. `max_body_bytes` bounds each packet.
    """
    return kept(IpcTransport(id, max_body_bytes, **options).open(channel))


class IpcTransport(RemoteTransport):
    _channel: Channel

    def __init__(self, id: str, limit: float, **options: Unpack[TransportOptions]) -> None:
        super().__init__(id, **options)
        self._limit = SOME_BYTES.check("max_body_bytes", limit)
        self._listed: JsonValue = None
        self._listing = Wakeup()  # true while somebody waits for the list

    @asynccontextmanager
    async def open(self, sock: socket.socket | None) -> AsyncIterator[RemoteTransport]:
        async with open_channel(sock) as self._channel, anyio.create_task_group() as group:
            group.start_soon(uninterrupted(self._listen))
            yield self
            self.close()
            group.cancel_scope.cancel()

    async def _listen(self) -> None:
        await self._channel.read(self._limit, self._hear)
        self.mark_disconnected("WORKER_EXITED", "the worker's process has ended or closed its channel")
        self._listing.notify()

    def _hear(self, kind: str, id: str, data: dict[str, Any] | ContractError) -> None:
        if kind in ("response", "report") and (call := self._pending.get(id)):
            if isinstance(data, ContractError):
                call.end(invalid_reply(str(data)))
            else:
                call.hear(_with_value(data, "result"))
        elif kind == "report":  # nobody waits for this call any more, and its handler must not wait for us
            self._channel.send(dump_json(packet("more", id)))
        elif kind == "workers":
            self._listed = data
            self._listing.notify()

    def dump_request(self, envelope: JsonObject) -> bytes:
        return dump(packet("request", envelope["id"], envelope=envelope), self._limit)

    async def wait_for_room(self, call: RemoteCall) -> None:
        await self._channel.room()

    def send_request(self, call: RemoteCall) -> None:
        self._channel.send(call.request)

    def send_cancel(self, call: RemoteCall) -> None:
        self._channel.send(dump_json(packet("cancel", call.id)))

    def send_more(self, call: RemoteCall) -> None:
        self._channel.send(dump_json(packet("more", call.id)))

    async def list_workers(self, nodes: Sequence[str]) -> JsonValue:
        if not self._listing:
            self._channel.send(dump_json(packet("list", str(uuid.uuid4()))))
        code, why = "TIMEOUT", "it did not answer. For a peer that keeps no list, use register_remote"
        with anyio.move_on_after(max(self._timeout, _STARTUP)):
            if self._broken is None:
                await self._listing.wait()
            if self._broken is None:
                return self._listed
            code, why = self._broken.code, self._broken.why
        message = f"Cannot list the workers behind transport {self.id!r}: {why}."
        raise TransportError(message, code=code, status="not_sent")


async def serve_worker_ipc(
    runtime: Runtime,
    channel: socket.socket | None = None,
    *,
    max_body_bytes: float = LINE_LIMIT,
    inline_limit_bytes: float = INLINE_LIMIT,
    task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `runtime`'s own workers on a socket, by default the channel that this process inherited.

    Returns once the runtime has closed and its last reply is sent, or the peer has gone. Cancelling it, or
    losing the peer, cancels the calls in flight and waits for them.
    """
    receiver = Receiver(runtime, max_body_bytes=max_body_bytes, inline_limit_bytes=inline_limit_bytes)
    receiver.check_open()
    async with kept(_open_server(runtime, receiver, channel)) as ended:
        task_status.started()
        await ended.wait()


@asynccontextmanager
async def _open_server(
    runtime: Runtime, receiver: Receiver, sock: socket.socket | None
) -> AsyncIterator[anyio.Event]:
    ended = anyio.Event()

    async def listen(server: _Server) -> None:
        await channel.read(receiver.max_body_bytes, server.hear)
        ended.set()

    async def watch_runtime() -> None:
        await runtime.wait_closed()
        ended.set()

    async with open_channel(sock) as channel, anyio.create_task_group() as group:
        group.start_soon(uninterrupted(listen), _Server(receiver, channel, group))
        group.start_soon(watch_runtime)
        yield ended
        await receiver.close()
        group.cancel_scope.cancel()


class _Server:
    def __init__(self, receiver: Receiver, channel: Channel, group: TaskGroup) -> None:
        self._receiver, self._channel, self._group = receiver, channel, group

    def hear(self, kind: str, id: str, data: dict[str, Any] | ContractError) -> None:
        if kind == "cancel":
            self._receiver.cancel(id)
        elif kind == "more":
            self._receiver.more(id)
        elif kind == "list":
            self._channel.send(dump_json(packet("workers", id, **self._receiver.list_workers())))
        elif kind == "request":
            envelope = (
                None if isinstance(data, ContractError) else _with_value(data, "envelope").get("envelope")
            )
            if type(envelope) is not dict or envelope.get("id") != id:
                envelope = None
            self._group.start_soon(uninterrupted(self._answer), id, envelope, name=id)

    async def _answer(self, id: str, envelope: JsonValue) -> None:
        def frame(message: dict[str, Any]) -> JsonObject:
            return packet("report" if "report" in message else "response", id, **message)

        answer = await self._receiver.answer(envelope, self._send_report, frame)
        self._channel.send(answer.text)
        if not self._channel.open:
            await self._receiver.discard(answer)

    async def _send_report(self, text: bytes) -> None:
        await self._channel.room()
        self._channel.send(text)


def _with_value(data: dict[str, Any], key: str) -> dict[str, Any]:
    """Put null in the inline payload under `key` if it has no value: Node leaves `undefined` out."""
    payload = data[key].get("payload") if type(data.get(key)) is dict else None
    if type(payload) is dict and payload.get("kind") == "inline":
        payload.setdefault("value", None)
    return data
