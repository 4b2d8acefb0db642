"""The caller's end of NATS."""

import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Unpack

import anyio

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.kept import kept, uninterrupted
from ditto_trio.contracts import ConfigError, ContractError, JsonObject, JsonValue, NodeType
from ditto_trio.runtime import WorkerAddress
from ditto_trio.transports._caller import Pending, RemoteTransport, TransportOptions
from ditto_trio.transports._replies import BUSY, Reply, invalid_reply, read_reply
from ditto_trio.transports._wire import dump, load, write_address

from ._link import HEARTBEAT, TICK, Link, Msg, is_bounce, open_link
from ._subjects import ANYWHERE, Subjects

_SILENCE = 5.0  # seconds without a heartbeat after which a worker counts as gone
_OFFERS = (
    64  # times that one call is offered to a queue group. Each replica that refuses it leaves the group.
)


def create_nats_transport(
    *,
    id: str,
    url: str,
    prefix: str = "ditto",
    connect_options: Mapping[str, Any] | None = None,
    **options: Unpack[TransportOptions],
) -> AbstractAsyncContextManager[RemoteTransport]:
    """Give a transport to the workers that serve under `prefix`, for `async with`. It reconnects by itself.

    `url` may list several servers, with commas. `connect_options` go to nats-py, for TLS and credentials.
    """
    return kept(_open(NatsTransport(id, Subjects(prefix), **options), url, connect_options))


@asynccontextmanager
async def _open(
    transport: "NatsTransport", url: str, options: Mapping[str, Any] | None
) -> "AsyncIterator[NatsTransport]":
    async with open_link(url, options) as transport._link, anyio.create_task_group() as group:
        transport._open_inbox()
        group.start_soon(uninterrupted(transport._listen))
        yield transport
        transport._close()
        group.cancel_scope.cancel()


@dataclass(slots=True)
class _Flight:
    subject: str
    offers: int = 0
    silent_ticks: int = 0
    worker: str = ""  # the subject of the process that has reported


class NatsTransport(RemoteTransport):
    _link: Link

    def __init__(self, id: str, subjects: Subjects, **options: Unpack[TransportOptions]) -> None:
        super().__init__(id, **options)
        self._subjects = subjects
        self._flights: dict[str, _Flight] = {}

    def _open_inbox(self) -> None:
        self._inbox = f"_INBOX.{uuid.uuid4().hex}"
        self._link.join(f"{self._inbox}.*")

    async def _listen(self) -> None:
        while True:
            news = await self._link.receive()
            if isinstance(news, Msg):
                id = news.subject.rpartition(".")[2]
                if id in self._flights:
                    self._hear(self._pending[id], self._flights[id], news)
                elif news.reply and news.data != HEARTBEAT:  # a report, whose handler must not wait for us
                    self._link.publish(news.reply, dump_json({"more": id}))
            elif news == "tick":
                self._count_silence()
            elif news == "connected":
                self._broken = None
            else:
                self._break("COMMUNICATION_ERROR", "the connection to NATS is lost")
                # Heartbeats to the old inbox bounce, which tells the workers that those calls are given up.
                self._link.leave(f"{self._inbox}.*")
                self._open_inbox()

    def _hear(self, call: Pending, flight: _Flight, message: Msg) -> None:
        flight.silent_ticks = 0
        if message.data == HEARTBEAT or call.reply is not None:
            return
        if is_bounce(message):
            return call.end(Reply("refused", BUSY, "no worker on NATS has room for it"))
        try:
            data = load(message.data)
        except ContractError as error:
            return call.end(invalid_reply(str(error)))
        flight.worker = message.reply
        if type(data) is dict and data.get("outcome") == "refused" and read_reply(call.id, data).code == BUSY:
            shared = call.invocation.target.process_id == ANYWHERE
            if shared and flight.offers < _OFFERS and not call.stopping:
                return self._offer(call, flight)
        call.hear(data)

    def _count_silence(self) -> None:
        # Ticks queue up with the messages, so a busy caller does not take its own delay for the worker's.
        for id, flight in self._flights.items():
            flight.silent_ticks += 1
            if flight.silent_ticks > _SILENCE / TICK and (call := self._pending[id]).reply is None:
                call.end(Reply("unknown", "WORKER_EXITED", f"its worker has been silent for {_SILENCE:g} s"))
                if self._remote_cancel:
                    self._cancel(call)

    async def _converse(self, call: Pending) -> None:
        try:
            await super()._converse(call)
        finally:
            self._flights.pop(call.id, None)

    def _dump(self, envelope: JsonObject) -> bytes:
        return dump(envelope, self._link.max_payload)

    async def _room(self, call: Pending) -> None:
        await self._link.room()

    def _send(self, call: Pending) -> None:
        target = self._true_addresses.get(call.invocation.target, call.invocation.target)
        flight = self._flights[call.id] = _Flight(self._subjects.call(call.invocation.node.name, target))
        self._offer(call, flight)

    def _offer(self, call: Pending, flight: _Flight) -> None:
        flight.offers += 1
        self._link.publish(flight.subject, call.text, f"{self._inbox}.{call.id}")

    def _cancel(self, call: Pending) -> None:
        # To every replica, as only the one that NATS picked knows that it has the call.
        self._link.publish(self._subjects.cancels, dump_json({"cancel": call.id}))

    def _grant(self, call: Pending) -> None:
        if worker := self._flights[call.id].worker:
            self._link.publish(worker, dump_json({"more": call.id}))

    async def _directory(self, nodes: list[NodeType[Any, Any] | str]) -> JsonValue:
        if not nodes:
            raise ConfigError("NATS keeps no list of workers. Name the nodes to route there: nodes=[...].")
        address = WorkerAddress(
            worker_id=self.id, worker_type=ANYWHERE, host_id=ANYWHERE, process_id=ANYWHERE
        )
        return {"workers": [{"address": write_address(address), "capabilities": list(map(str, nodes))}]}
