"""Watching a call while it runs.

The work runs in the runtime's nursery, and the reader opens no cancel scope, so the reader may be an async
generator that yields to a web framework.
"""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Generic, Self, TypeVar

import anyio
import anyio.lowlevel

from ditto_trio._support.waiting import wait_despite_cancel
from ditto_trio.contracts import MisuseError, RunStoppedError

from ._core.body import run_body
from ._core.call import Call
from ._core.lifecycle import Engine
from ._core.watching import Buffer
from ._describe.options import DEFAULT_OPTIONS
from ._describe.step_event import StepEvent

T = TypeVar("T")


class Stream(Generic[T]):
    """What `runtime.stream` gives: enter it, iterate over its `StepEvent`s, then read `result`.

    If the work fails, its error is raised after the last event. Leaving early cancels the work and waits.
    """

    def __init__(
        self, engine: Engine, name: str, work: Callable[[], Awaitable[T]], buffer: float, watch: bool
    ) -> None:
        self._engine = engine
        self._name = name
        self._watch = watch
        self._work = work
        self._buffer = Buffer(buffer)
        self._finished: anyio.Event | None = None
        self._outcome: tuple[T] | BaseException | None = None
        self._raised = False

    @property
    def dropped(self) -> int:
        """How many events were lost, as they did not fit the buffer during a stop or a drain."""
        return self._buffer.dropped

    @property
    def result(self) -> T:
        """What the work returned. Raises its error if it failed, and `RunStoppedError` if it was left."""
        if self._finished is None or not self._finished.is_set():
            raise MisuseError("The stream has no result yet. Read its events to the end first.")
        if self._outcome is None:
            raise RunStoppedError("The stream was left before its work had ended.", reason="cancelled")
        if isinstance(self._outcome, BaseException):
            self._raised = True
            raise self._outcome
        return self._outcome[0]

    async def __aenter__(self) -> Self:
        if self._finished is not None:
            raise MisuseError("A stream can be entered only once.")
        call = Call(self._engine, "stream", self._name, DEFAULT_OPTIONS, self._engine.admit())
        call.streams += (self._buffer,) if self._watch else ()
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
        if not self._finished.is_set():
            self._scope.cancel()
            await wait_despite_cancel(self._finished)
        if error is None and isinstance(self._outcome, BaseException) and not self._raised:
            raise self._outcome

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StepEvent:
        if self._finished is None:
            raise MisuseError("Enter the stream first: `async with runtime.stream(...) as events`.")
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._buffer.events:
            if self._finished.is_set():
                _ = self.result
                raise StopAsyncIteration
            await self._buffer.wait_for_event()
        return self._buffer.take()

    async def _produce(self, call: Call, finished: anyio.Event) -> None:
        # The work gets a child task like any call's. If it leaves a cancel scope open, as an async generator
        # can, only this stream is broken, and not the runtime's nursery.
        try:
            with self._scope:
                self._outcome = (await run_body(call, self._work),)
        except self._engine.cancelled_class:
            raise
        except BaseException as error:
            self._outcome = error
        finally:
            del self._work  # which often refers back to the reader
            finished.set()
            self._buffer.close()
