"""Watching a run while it happens.

Invariants:

1. The run is a task of its own, and is over before the `async with` block is left.
2. It never waits for the reader, so no reader can hold up a stop. The buffer cannot outgrow the history:
   an event only points to what the history holds, and once the reader is far behind, deltas are joined.
3. On a runtime that is already open, the task is the runtime's and the reader opens no cancel scope. So the
   reader may be an async generator that yields to a web framework.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any, Generic, Self

import anyio
import anyio.lowlevel

from ditto_trio._support.text import well_formed
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import ContractError, MisuseError, RunStoppedError, Usage

from ._conversation import Conversation
from ._events import AgentEvent, ReasoningDelta, TextDelta
from ._outcomes import AgentResult, Output_co
from ._run import Run

_FAR_BEHIND = 1024  # events


class AgentStream(Generic[Output_co]):
    """What `Agent.stream` gives: enter it, iterate over its events, then read `result`.

    If the run fails or pauses, that is raised after the last event. Leaving early cancels the run and waits.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._events: deque[AgentEvent | tuple[TextDelta | ReasoningDelta, list[str]]] = deque()
        self._joined: dict[object, list[str]] = {}  # pieces of the deltas at the end of `_events`
        self._readable = Wakeup()
        self._task: AbstractAsyncContextManager[Any] | None = None
        self._outcome: AgentResult[Output_co] | BaseException | None = None
        self._over = self._raised = False
        run.shared.emit = self._put

    @property
    def result(self) -> AgentResult[Output_co]:
        """The run's answer. Raises its error if it failed, and `RunStoppedError` if it was left."""
        if not self._over:
            raise MisuseError("The stream has no result yet. Read its events to the end first.")
        if self._outcome is None:
            raise RunStoppedError("The stream was left before its run had ended.", reason="cancelled")
        if isinstance(self._outcome, BaseException):
            self._raised = True
            raise self._outcome
        return self._outcome

    @property
    def usage(self) -> Usage:
        """What the model calls that have ended so far have used, those that were cut short too."""
        return self._run.shared.spending.usage

    @property
    def history(self) -> Conversation:
        """The conversation, which is valid at every moment."""
        return self._run.history

    def steer(self, text: str) -> None:
        """Add a user message to the next request, and stop nothing. Raises `MisuseError` after the end."""
        if not isinstance(text, str) or not text.strip():
            raise ContractError("steer takes a string that is not blank.")
        self._run.thread.steer(well_formed(text))

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise MisuseError("A stream can be entered only once.")
        runtime = self._run.runtime
        self._task = self._in_task_group() if runtime is None else runtime.stream(self._work, watch=False)
        await self._task.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._task is not None
        try:
            await self._task.__aexit__(None, None, None)  # a task group would wrap the reader's error
        finally:
            self._end()
        if error is None and isinstance(self._outcome, BaseException) and not self._raised:
            raise self._outcome

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentEvent:
        if self._task is None:
            raise MisuseError("Enter the stream first: `async with agent.stream(...) as run`.")
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._events:
            if self._over:
                _ = self.result
                raise StopAsyncIteration
            await self._readable.wait()
        event = self._events.popleft()
        if not isinstance(event, tuple):
            return event
        self._joined.clear()
        return replace(event[0], text="".join(event[1]))

    @asynccontextmanager
    async def _in_task_group(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as group:
            group.start_soon(self._work)
            yield
            group.cancel_scope.cancel()

    async def _work(self) -> None:
        try:
            self._outcome = await self._run.finish()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self._outcome = error
        finally:
            self._end()

    def _end(self) -> None:
        self._over = True
        self._run.shared.emit = None  # it refers back to this stream
        self._run.thread.end()
        self._readable.notify()

    def _put(self, event: AgentEvent) -> None:
        if len(self._events) >= _FAR_BEHIND and isinstance(event, TextDelta | ReasoningDelta):
            key = type(event), event.within, event.reply
            if key not in self._joined:
                self._events.append((event, self._joined.setdefault(key, [])))
            self._joined[key].append(event.text)
        else:
            self._joined.clear()
            self._events.append(event)
        if self._readable:
            self._readable.notify()
