"""Events, and the fabric that carries them from emitters to subscribers."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ditto_trio._support.contract import Contract

logger = logging.getLogger("ditto_trio.events")

FAILURES_KEPT = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Event(Contract):
    """Something that happened. It goes to the subscribers of exactly its `type`."""

    type: str
    payload: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class EventFailure:
    """An event, and what a handler raised for it."""

    event: Event
    error: BaseException


class EventFabric(Protocol):
    """Carries events. The application owns it, and several runtimes may share it.

    The receivers that a runtime subscribes only queue the event, so a fabric awaits them directly.
    """

    async def emit(self, event: Event) -> None:
        """Accept an event for delivery."""

    def subscribe(self, type: str, receiver: Callable[[Event], Awaitable[None]]) -> Callable[[], None]:
        """Deliver events of `type` to `receiver`, until the function that is returned is called."""

    async def drain(self) -> Sequence[EventFailure]:
        """Wait until the events accepted so far have reached their receivers, and hand over the failures."""


class LocalEventFabric:
    """The default fabric, for runtimes on one event loop."""

    def __init__(self) -> None:
        self._receivers: dict[str, dict[object, Callable[[Event], Awaitable[None]]]] = {}
        self._failures: deque[EventFailure] = deque(maxlen=FAILURES_KEPT)

    async def emit(self, event: Event) -> None:
        """Hand the event to each receiver of its type."""
        for receiver in list(self._receivers.get(event.type, {}).values()):
            try:
                await receiver(event)
            except Exception as error:
                logger.error("An event of type %r was not delivered", event.type, exc_info=error)
                self._failures.append(EventFailure(event=event, error=error))

    def subscribe(self, type: str, receiver: Callable[[Event], Awaitable[None]]) -> Callable[[], None]:
        """Add a receiver, and give the function that removes it."""
        key = object()
        self._receivers.setdefault(type, {})[key] = receiver

        def unsubscribe() -> None:
            receivers = self._receivers.get(type, {})
            if receivers.pop(key, None) and not receivers:
                del self._receivers[type]

        return unsubscribe

    async def drain(self) -> Sequence[EventFailure]:
        """Hand over the failures so far. Nothing is ever in transit here."""
        failures = list(self._failures)
        self._failures.clear()
        return failures
