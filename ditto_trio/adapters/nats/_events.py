"""An event fabric on NATS."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio

from ditto_trio._support.kept import kept, uninterrupted
from ditto_trio._support.wire_text import dump, load
from ditto_trio.contracts import ContractError, TransportError, from_json, to_json
from ditto_trio.runtime import Event, EventFabric, EventFailure, LocalEventFabric

from ._link import Link, Msg, open_link
from ._subjects import Subjects

logger = logging.getLogger("ditto_trio.nats")


def create_nats_event_fabric(
    url: str, *, prefix: str = "ditto", connect_options: Mapping[str, Any] | None = None
) -> AbstractAsyncContextManager[EventFabric]:
    """Give a fabric for `Runtime(events=...)`, for `async with`. Options are as for `create_nats_transport`.

    An event reaches each subscriber that is connected at the time, at most once, with its payload as JSON.
    """
    return kept(_open(url, Subjects(prefix), connect_options))


@asynccontextmanager
async def _open(
    url: str, subjects: Subjects, options: Mapping[str, Any] | None
) -> AsyncIterator[EventFabric]:
    async with open_link(url, options) as link, anyio.create_task_group() as group:
        fabric = _Fabric(link, subjects)
        group.start_soon(uninterrupted(fabric.listen))
        yield fabric
        group.cancel_scope.cancel()


class _Fabric:
    def __init__(self, link: Link, subjects: Subjects) -> None:
        self._link, self._subjects = link, subjects
        self._local = LocalEventFabric()
        self._subscriptions: dict[str, set[object]] = {}  # by subject

    async def listen(self) -> None:
        while True:
            if isinstance(news := await self._link.receive(), Msg):
                try:
                    event = from_json(Event, load(news.data), ignore_unknown=True)
                except ContractError:
                    logger.warning("A message on %r is not an event", news.subject)
                else:
                    if self._subjects.event(event.type) == news.subject:  # NATS's permissions go by subject
                        await self._local.emit(event)

    async def emit(self, event: Event) -> None:
        data = to_json(event)
        try:
            text = dump(data, self._link.max_payload)
        except ContractError:
            limit = self._link.max_payload
            raise ContractError(f"An event of type {event.type!r} is over NATS's {limit} bytes.") from None
        await self._link.room()
        if not self._link.connected:
            message = f"An event of type {event.type!r} was not sent: there is no connection to NATS."
            raise TransportError(message, status="not_sent")
        self._link.publish(self._subjects.event(event.type), text)

    def subscribe(self, type: str, receiver: Callable[[Event], Awaitable[None]]) -> Callable[[], None]:
        remove, subject = self._local.subscribe(type, receiver), self._subjects.event(type)
        self._subscriptions.setdefault(subject, set()).add(remove)
        self._link.join(subject)

        def unsubscribe() -> None:
            remove()
            self._subscriptions.get(subject, set()).discard(remove)
            if not self._subscriptions.get(subject):
                self._subscriptions.pop(subject, None)
                self._link.leave(subject)

        return unsubscribe

    async def drain(self) -> Sequence[EventFailure]:
        if self._link.connected:
            await self._link.flush()
        return await self._local.drain()
