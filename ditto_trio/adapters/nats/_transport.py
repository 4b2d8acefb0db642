"""The caller's end of NATS."""

import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Unpack

import anyio

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.kept import kept, uninterrupted
from ditto_trio._support.wire_text import dump, load
from ditto_trio.contracts import ContractError, JsonObject, NoWorkerAvailableError
from ditto_trio.transports import RemoteCall, RemoteTransport, TransportOptions

from ._link import HEARTBEAT, TICK, Link, Msg, is_bounce, open_link
from ._subjects import ANYWHERE, Subjects

_SILENCE = 5.0  # seconds without a heartbeat after which a worker counts as gone
_OFFERS = (
    64  # times that one call is offered to a queue group. Each replica that refuses it leaves the group.
)
_BUSY = NoWorkerAvailableError.code


def create_nats_transport(
    *,
    id: str,
    url: str,
    prefix: str = "ditto",
    connect_options: Mapping[str, Any] | None = None,
    **options: Unpack[TransportOptions],
) -> AbstractAsyncContextManager[RemoteTransport]:
    """Give a transport to the workers that serve under `prefix`, for `async with`. It reconnects by itself.

    `url` may list several servers, with commas. `connect_options` go to nats-py, for TLS, credentials
    and the `inbox_prefix` under which replies come.
    """
    return kept(NatsTransport(id, Subjects(prefix), **options).open(url, connect_options))


@dataclass(slots=True)
class _Flight:
    """The `state` of a call that has been sent."""

    subject: str
    offers: int = 0
    silent_ticks: int = 0
    worker: str = ""  # the subject of the process that has reported


class NatsTransport(RemoteTransport):
    _link: Link

    def __init__(self, id: str, subjects: Subjects, **options: Unpack[TransportOptions]) -> None:
        super().__init__(id, **options)
        self._subjects = subjects

    @asynccontextmanager
    async def open(self, url: str, options: Mapping[str, Any] | None) -> AsyncIterator[RemoteTransport]:
        async with open_link(url, options) as self._link, anyio.create_task_group() as group:
            self._open_inbox()
            group.start_soon(uninterrupted(self._listen))
            yield self
            self.close()
            group.cancel_scope.cancel()

    def _open_inbox(self) -> None:
        self._inbox = f"{self._link.inbox_prefix}.{uuid.uuid4().hex}"
        self._link.join(f"{self._inbox}.*")

    async def _listen(self) -> None:
        while True:
            news = await self._link.receive()
            if isinstance(news, Msg):
                id = news.subject.rpartition(".")[2]
                if (call := self.calls.get(id)) and call.state:
                    self._hear(call, call.state, news)
                elif news.reply and news.data != HEARTBEAT:  # a report, whose handler must not wait for us
                    self._link.publish(news.reply, dump_json({"more": id}))
            elif news == "tick":
                self._count_silence()
            elif news == "connected":
                self.mark_connected()
            else:
                self.mark_disconnected("COMMUNICATION_ERROR", "the connection to NATS is lost")
                # Heartbeats to the old inbox bounce, which tells the workers that those calls are given up.
                self._link.leave(f"{self._inbox}.*")
                self._open_inbox()

    def _hear(self, call: RemoteCall, flight: _Flight, message: Msg) -> None:
        flight.silent_ticks = 0
        if message.data == HEARTBEAT or call.ended:
            return
        if is_bounce(message):
            return call.refuse(_BUSY, "no worker on NATS has room for it")
        try:
            data = load(message.data)
        except ContractError as error:
            return call.lose("INVALID_RESPONSE", f"its reply was refused, as {error}")
        flight.worker = message.reply
        busy = type(data) is dict and (data.get("outcome"), data.get("code")) == ("refused", _BUSY)
        if busy and call.target.process_id == ANYWHERE and flight.offers < _OFFERS and not call.stopping:
            return self._offer(call, flight)
        call.hear(data)

    def _count_silence(self) -> None:
        # Ticks queue up with the messages, so a busy caller does not take its own delay for the worker's.
        for call in self.calls.values():
            if call.state and not call.ended:
                call.state.silent_ticks += 1
                if call.state.silent_ticks > _SILENCE / TICK:
                    self.give_up(call, "WORKER_EXITED", f"its worker has been silent for {_SILENCE:g} s")

    def dump_request(self, envelope: JsonObject) -> bytes:
        return dump(envelope, self._link.max_payload)

    async def wait_for_room(self, call: RemoteCall) -> None:
        await self._link.room()

    def send_request(self, call: RemoteCall) -> None:
        call.state = _Flight(self._subjects.call(call.node, call.target))
        self._offer(call, call.state)

    def _offer(self, call: RemoteCall, flight: _Flight) -> None:
        flight.offers += 1
        self._link.publish(flight.subject, call.request, f"{self._inbox}.{call.id}")

    def send_cancel(self, call: RemoteCall) -> None:
        # To every replica, as only the one that NATS picked knows that it has the call.
        self._link.publish(self._subjects.cancels, dump_json({"cancel": call.id}))

    def send_more(self, call: RemoteCall) -> None:
        if call.state.worker:
            self._link.publish(call.state.worker, dump_json({"more": call.id}))
