"""Who hears the events of a call's steps: the buffers of streams, and the listeners of plans.

A full buffer holds the work back, except while that is stopping or the runtime is draining: then what does
not fit is dropped and counted, so that no reader can block a stop.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import anyio.lowlevel

from ditto_trio._support.wakeup import Wakeup

from .._describe.ports import Invocation
from .._describe.step_event import StepEvent


class Source(Protocol):
    """The call that an event comes from."""

    @property
    def owner(self) -> object: ...
    @property
    def kind(self) -> str: ...
    @property
    def listeners(self) -> "tuple[Listener, ...]": ...
    @property
    def streams(self) -> "tuple[Buffer, ...]": ...
    @property
    def received(self) -> Invocation | None: ...
    def cannot_wait(self) -> bool: ...


class Listener:
    """Passes on the events of one plan's own graphs as they happen. With no buffer, it misses nothing."""

    def __init__(self, plan: Source, hear: Callable[[StepEvent], None]) -> None:
        self._plan = plan
        self._hear = hear

    def put(self, event: StepEvent, source: Source) -> None:
        if source.owner is self._plan:
            self._hear(event)


class Buffer:
    """The events that a stream's reader has yet to take."""

    def __init__(self, capacity: float) -> None:
        self.events: deque[StepEvent] = deque()
        self.dropped = 0
        self.closed = False
        self.readable = Wakeup()
        self.writable = Wakeup()
        self._capacity = capacity
        self._reader_is_due = False  # it waits, or has been woken and has not run yet

    def is_full(self) -> bool:
        return len(self.events) >= self._capacity

    async def wait_for_room(self, source: Source) -> None:
        while self.is_full():
            if not (self.closed or source.cannot_wait()):
                await self.writable.wait()
            elif self._reader_is_due:  # it keeps up, and only needs its turn
                await anyio.lowlevel.checkpoint()
            else:
                return
        # This writer may have nothing to put just yet, and the reader wakes others only after an event.
        self.writable.notify(1)

    async def wait_for_event(self) -> None:
        self._reader_is_due = True
        try:
            await self.readable.wait()
        finally:
            self._reader_is_due = False

    def put(self, event: StepEvent, source: Source) -> None:
        # A step waits for room before it starts but not when it ends, so running steps may each add one more.
        if self.is_full() and not self._reader_is_due and (self.closed or source.cannot_wait()):
            self.dropped += 1
        else:
            self.events.append(event)
            self.readable.notify()

    def take(self) -> StepEvent:
        event = self.events.popleft()
        # Half the buffer at a time, and only as many writers as fit, or waking them would be quadratic.
        if self.writable and len(self.events) in (0, self._capacity // 2):
            self.writable.notify(self._capacity // 2 or 1)
        return event

    def close(self) -> None:
        self.closed = True
        self.writable.notify()
        self.readable.notify()


async def report(source: Source, event: StepEvent) -> None:
    """Pass on progress, waiting while a reader is behind."""
    for listener in source.listeners:
        listener.put(event, source)
    for stream in source.streams:
        if stream.is_full():
            await stream.wait_for_room(source)
        stream.put(event, source)
    if source.received is not None and source.received.report is not None:
        await source.received.report(event.payload)
