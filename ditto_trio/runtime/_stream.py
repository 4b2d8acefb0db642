"""Watching a call while it runs.

The work runs in the runtime's nursery, and the reader opens no cancel scope, so the reader may be an async
generator that yields to a web framework. A full buffer holds the work back, except while it is stopping or
the runtime is draining: then what does not fit is dropped and counted, so that no reader can block a stop.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

import anyio
import anyio.lowlevel

from ditto_trio._support.contract import Contract
from ditto_trio._support.waiting import wait_despite_cancel
from ditto_trio.contracts import GraphError, RunStoppedError

from ._core.call import Call
from ._describe.options import DEFAULT_OPTIONS
from ._records.record import StepStatus

if TYPE_CHECKING:
    from ._core.lifecycle import Engine

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class StepEvent(Contract):
    """A step has started, has reported something, or has ended.

    `payload` is what the handler gave to `ctx.report`, or the output of a step that has ended with one.
    A step that is skipped, is restored from a checkpoint, or fails before it reaches a worker, ends without
    having started.
    """

    kind: Literal["started", "report", "ended"]
    graph_id: str
    run_id: str
    step_id: str
    node: str
    worker_id: str | None = None
    status: StepStatus
    payload: Any = None


class Listener:
    """Stands among a plan's streams, and passes on the events of that plan's own graphs as they happen.

    It has no buffer, so it misses nothing during a stop. `hear` must not raise.
    """

    def __init__(self, plan: Call, hear: Callable[[StepEvent], None]) -> None:
        self._plan = plan
        self._hear = hear

    async def _room(self, call: Call) -> None:
        pass

    def _put(self, event: StepEvent, call: Call) -> None:
        if call.owner is self._plan:
            self._hear(event)

    def _wake_writers(self) -> None:
        pass


class Stream(Generic[T]):
    """What `runtime.stream` gives: enter it, iterate over its `StepEvent`s, then read `result`.

    If the work fails, its error is raised after the last event. Leaving early cancels the work and waits.
    """

    def __init__(self, engine: "Engine", name: str, work: Callable[[], Awaitable[T]], buffer: float) -> None:
        self.dropped = 0
        """How many events did not fit the buffer during a stop or a drain."""
        self._engine = engine
        self._name = name
        self._work = work
        self._capacity = buffer
        self._buffer: deque[StepEvent] = deque()
        self._finished: anyio.Event | None = None
        self._readable: anyio.Event | None = None  # exists while the reader waits
        self._writable: anyio.Event | None = None  # exists while a writer waits
        self._outcome: tuple[T] | BaseException | None = None
        self._raised = False

    @property
    def result(self) -> T:
        """What the work returned. Raises its error if it failed, and `RunStoppedError` if it was left."""
        if self._finished is None or not self._finished.is_set():
            raise GraphError("The stream has no result yet. Read its events to the end first.")
        if self._outcome is None:
            raise RunStoppedError("The stream was left before its work had ended.", reason="cancelled")
        if isinstance(self._outcome, BaseException):
            self._raised = True
            raise self._outcome
        return self._outcome[0]

    async def __aenter__(self) -> Self:
        if self._finished is not None:
            raise GraphError("A stream can be entered only once.")
        call = Call(self._engine, "stream", self._name, DEFAULT_OPTIONS, self._engine.admit())
        call.streams += (self,)
        call.hidden_deadline = min(call.hidden_deadline, anyio.current_effective_deadline())
        self._scope = anyio.CancelScope()
        self._finished = anyio.Event()
        self._engine.enter(call)
        self._engine.spawn(self._produce, call, self._finished)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._finished is not None
        self._scope.cancel()
        await wait_despite_cancel(self._finished)
        if error is None and isinstance(self._outcome, BaseException) and not self._raised:
            raise self._outcome

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StepEvent:
        if self._finished is None:
            raise GraphError("Enter the stream first: `async with runtime.stream(...) as events`.")
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._buffer:
            if self._finished.is_set():
                _ = self.result
                raise StopAsyncIteration
            readable = self._readable = self._readable or anyio.Event()
            try:
                await readable.wait()
            finally:
                readable.set()  # another reader may share it, and must not be left waiting on a stale one
                if self._readable is readable:
                    self._readable = None
        event = self._buffer.popleft()
        if len(self._buffer) <= self._capacity / 2:  # not for each event, as every writer wakes
            self._wake_writers()
        return event

    async def _produce(self, call: Call, finished: anyio.Event) -> None:
        try:
            with self._scope:
                self._outcome = (await call.run_body(self._work),)
        except self._engine.cancelled_class:
            raise
        except BaseException as error:
            self._outcome = error
        finally:
            finished.set()
            self._wake_writers()
            if self._readable is not None:
                self._readable.set()

    def _lossy(self, call: Call) -> bool:
        assert self._finished is not None
        return (
            self._engine.draining
            or call.kind == "cleanup"
            or call.advised_to_stop()
            or self._finished.is_set()
        )

    async def _room(self, call: Call) -> None:
        while len(self._buffer) >= self._capacity:
            if not self._lossy(call):
                self._writable = self._writable or anyio.Event()
                await self._writable.wait()
            elif self._readable is not None:  # the reader keeps up, and only needs its turn
                await anyio.lowlevel.checkpoint()
            else:
                return

    def _put(self, event: StepEvent, call: Call) -> None:
        # A step waits for room before it starts but not when it ends, so running steps may each add one more.
        if len(self._buffer) >= self._capacity and self._readable is None and self._lossy(call):
            self.dropped += 1
            return
        self._buffer.append(event)
        if self._readable is not None:
            self._readable.set()

    def _wake_writers(self) -> None:
        if self._writable is not None:
            self._writable.set()
            self._writable = None
