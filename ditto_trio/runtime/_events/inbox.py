"""A runtime's subscriptions, and the bounded queue in front of their handlers.

Each subscription handles its events one at a time, in order. While it has any, it is a call of the runtime,
so a drain waits for it and a shutdown cancels it.
"""

import contextvars
import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import anyio
import anyio.lowlevel

from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import DittoError, GraphError, MisuseError, RunStoppedError

from .._core.body import run_body
from .._core.call import Call
from .._core.failures import take_apart
from .._core.lifecycle import Engine
from .._core.task import enclosing_tasks
from .._describe.options import DEFAULT_OPTIONS
from .fabric import FAILURES_KEPT, Event, EventFabric, EventFailure, logger

QUEUE_LIMIT = 1024

# Draining a shared fabric waits for the handlers of every runtime on it.
_inboxes_by_fabric: "dict[int, set[Inbox]]" = {}


@dataclass(slots=True, eq=False)
class _Subscription:
    type: str
    handler: Callable[[Event], object]
    queue: deque[Event] = field(default_factory=deque)  # the first is the one being handled


class Inbox:
    def __init__(self, engine: Engine, fabric: EventFabric) -> None:
        self._engine = engine
        self._fabric = fabric
        self._unsubscribers: set[Callable[[], None]] = set()
        self.failures: deque[EventFailure] = deque(maxlen=FAILURES_KEPT)
        self.queued = 0
        self._room = Wakeup()
        self.emptied = Wakeup()
        self._open_to_all = False

    def open(self) -> None:
        self._variables = contextvars.copy_context()  # handlers see these, and never an emitter's
        self._open_to_all = True
        _inboxes_by_fabric.setdefault(id(self._fabric), set()).add(self)

    async def take_in_transit(self) -> None:
        try:
            self.failures += await self._fabric.drain()
        except Exception:
            logger.exception("The event fabric could not be drained")

    def refuse_outsiders(self) -> None:
        """From now on take only what this runtime's own work emits, so that a drain can end."""
        self._open_to_all = False

    def close(self) -> None:
        for unsubscribe in list(self._unsubscribers):
            try:
                unsubscribe()
            except Exception:  # the workers must still be disposed of
                logger.exception("The event fabric could not end a subscription")
        _inboxes_by_fabric[id(self._fabric)].discard(self)
        if not _inboxes_by_fabric[id(self._fabric)]:
            del _inboxes_by_fabric[id(self._fabric)]

    def subscribe(self, type: str, handler: Callable[[Event], object]) -> Callable[[], None]:
        if not isinstance(type, str) or not callable(handler):
            raise MisuseError("subscribe takes an event type, which is a string, and then a function.")
        remove = self._fabric.subscribe(type, partial(self.accept, _Subscription(type, handler)))

        def unsubscribe() -> None:
            if unsubscribe in self._unsubscribers:
                self._unsubscribers.remove(unsubscribe)
                remove()

        self._unsubscribers.add(unsubscribe)
        return unsubscribe

    async def emit(self, event: Event) -> None:
        if not isinstance(event, Event):
            raise MisuseError(f"emit takes an Event(type=..., payload=...), not {type(event).__name__}.")
        await anyio.lowlevel.checkpoint()
        await self._fabric.emit(event)

    async def drain(self) -> list[EventFailure]:
        if self._in_handler():
            raise GraphError(
                "An event handler cannot wait for drain_events, which would wait for the handler."
            )
        await anyio.lowlevel.checkpoint()
        while True:
            self.failures += await self._fabric.drain()
            inboxes = {self, *_inboxes_by_fabric.get(id(self._fabric), ())}
            busy = next((inbox for inbox in inboxes if inbox.queued), None)
            if busy is None:
                return [inbox.failures.popleft() for inbox in inboxes for _ in range(len(inbox.failures))]
            while busy.queued:
                await busy.emptied.wait()

    def _in_handler(self) -> bool:
        return any(task.call.kind == "event handler" for task in enclosing_tasks(self._engine))

    async def accept(self, subscription: _Subscription, event: Event) -> None:
        while self.queued >= QUEUE_LIMIT:
            if self._in_handler():  # it might be waiting for itself
                message = f"An event handler emitted {event.type!r} while {QUEUE_LIMIT} events were queued."
                raise DittoError(message, code="EVENT_QUEUE_FULL")
            await self._room.wait()
        if not self._open_to_all and not any(enclosing_tasks(self._engine)):
            return self._room.notify(1)
        self.queued += 1
        subscription.queue.append(event)
        if len(subscription.queue) == 1:
            self._variables.run(self._start, subscription)

    def _start(self, subscription: _Subscription) -> None:
        call = Call(self._engine, "event handler", subscription.type, DEFAULT_OPTIONS, None)
        self._engine.enter(call)
        self._engine.spawn(self._handle, subscription, call)

    async def _handle(self, subscription: _Subscription, call: Call) -> None:
        event = subscription.queue[0]

        async def body() -> None:
            if inspect.isawaitable(pending := subscription.handler(event)):
                await pending

        try:
            await run_body(call, body)
        except self._engine.cancelled_class:
            raise
        except BaseException as error:
            self.failures.append(EventFailure(event=event, error=error))
            if interrupt := take_apart(error, self._engine.cancelled_class).interrupt:
                self._engine.interrupt(interrupt)
            elif not isinstance(error, RunStoppedError):
                logger.error("A handler of %r events failed", event.type, exc_info=error)
        finally:
            self.queued -= 1
            subscription.queue.popleft()
            self._room.notify(1)
            if not self.queued:
                self.emptied.notify()
        if subscription.queue:
            self._start(subscription)
