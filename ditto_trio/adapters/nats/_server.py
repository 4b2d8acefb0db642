"""The worker's end of NATS: one queue group for each node.

NATS picks among a group's members and knows nothing of their capacity. So a replica that must refuse a call
leaves that node's group first, and the caller offers the call again, until one takes it or none is left. The
replica joins again, before it replies, as soon as it has room.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from ditto_trio._support.kept import kept, uninterrupted
from ditto_trio._support.wire_text import is_id, load
from ditto_trio.contracts import ContractError, JsonValue
from ditto_trio.runtime import Runtime
from ditto_trio.transports import Receiver

from ._link import Link, Msg, is_bounce, open_link
from ._subjects import QUEUE, Subjects


async def serve_worker_nats(
    runtime: Runtime,
    url: str,
    *,
    prefix: str = "ditto",
    connect_options: Mapping[str, Any] | None = None,
    inline_limit_bytes: float = 65536,
    task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `runtime`'s own workers on NATS. The options are those of `create_nats_transport`.

    Returns once the runtime has closed and its last reply is sent. Cancelling it cancels the calls in flight
    and waits for them.
    """
    receiver = Receiver(runtime, inline_limit_bytes=inline_limit_bytes)
    receiver.check_open()
    async with kept(_open(runtime, receiver, Subjects(prefix), url, connect_options)):
        task_status.started()
        await runtime.wait_closed()


@asynccontextmanager
async def _open(
    runtime: Runtime, receiver: Receiver, subjects: Subjects, url: str, options: Mapping[str, Any] | None
) -> AsyncIterator[None]:
    async with open_link(url, options) as link, anyio.create_task_group() as group:
        server = _Server(runtime, receiver, subjects, link, group)
        group.start_soon(uninterrupted(server.listen))
        await link.flush()
        yield
        server.leave()
        await receiver.close()
        await link.flush()  # so that requests on their way are refused, and not lost
        group.cancel_scope.cancel()


class _Server:
    def __init__(
        self, runtime: Runtime, receiver: Receiver, subjects: Subjects, link: Link, group: TaskGroup
    ) -> None:
        self._receiver, self._subjects = receiver, subjects
        self._link, self._group = link, group
        self._own = subjects.process(runtime.host_id, runtime.process_id)
        self._replica = link.bounces = subjects.new_replica()
        self._groups: set[str] = set()  # the nodes whose groups it is in
        self._waiting_for_room = False
        receiver.max_body_bytes = link.max_payload
        link.join(subjects.cancels)
        link.join(f"{self._replica}.*")
        link.join(self._own, QUEUE, requests=True)
        self._join_groups()

    async def listen(self) -> None:
        while True:
            news = await self._link.receive()
            if isinstance(news, Msg):
                self._hear(news)
            elif news == "disconnected":
                self._receiver.lose_callers()
            else:  # workers come and go, and the application's own calls take room too
                self._receiver.max_body_bytes = self._link.max_payload
                self._join_groups()

    def leave(self) -> None:
        self._link.leave(self._own)
        for node in list(self._groups):
            self._leave_group(node)

    def _hear(self, message: Msg) -> None:
        if is_bounce(message):
            return self._receiver.lose_caller(message.subject.rpartition(".")[2])
        try:
            data = load(message.data)
        except ContractError:
            data = None
        if not message.reply or message.subject == self._subjects.cancels:
            self._obey(data)
        else:
            self._group.start_soon(uninterrupted(self._answer), message, data)

    def _obey(self, order: JsonValue) -> None:
        if type(order) is dict and is_id(order.get("cancel")):
            self._receiver.cancel(order["cancel"])
        elif type(order) is dict and is_id(order.get("more")):
            self._receiver.more(order["more"])

    async def _answer(self, message: Msg, envelope: JsonValue) -> None:
        async def send_report(text: bytes) -> None:
            await self._link.room()
            self._link.publish(message.reply, text, f"{self._replica}.more")

        answer = await self._receiver.answer(envelope, send_report)
        node, refused = answer.node, answer.message.get("outcome") == "refused"
        if refused and node is not None and not self._receiver.workers_with_room(node):
            self._leave_group(node)
        elif self._waiting_for_room:
            self._join_groups()
        if answer.message.get("draining"):  # its successor may have the same address
            self._link.leave(self._own)
        self._link.answer(message, answer.text)
        if not self._link.connected:
            await self._receiver.discard(answer)

    def _join_groups(self) -> None:
        with_room = {node for worker in self._receiver.workers_with_room() for node in worker.capabilities}
        for node in with_room - self._groups:
            self._groups.add(node)
            self._link.join(self._subjects.node(node), QUEUE, requests=True)
        offered = {node for worker in self._receiver.workers() for node in worker.capabilities}
        self._waiting_for_room = not offered <= self._groups

    def _leave_group(self, node: str) -> None:
        if node in self._groups:
            self._groups.remove(node)
            self._link.leave(self._subjects.node(node))
            self._waiting_for_room = True
