"""The life of a runtime: which work it accepts, and the order in which it shuts down.

Invariants:

1. Every call is in `calls` from its acceptance until its last task has ended.
2. While the runtime drains, a new call is accepted only if a running one makes it. So `calls` empties.
3. The runtime has a task group of its own, for event handlers, streams, replicas' resources and the shutdown.
   All are shielded: cancelling the `async with` block halts calls, and then the usual order still applies.
4. That order is: refuse new calls, wait for calls, wait for event handlers, stop listening for events, close
   the workers' resources. One task goes through it once, and every `close` only waits for that task.
5. One of the runtime's own tasks can be ended before its first line: by Ctrl-C under trio, or when asyncio
   cancels all its tasks. It is then spawned again, because somebody waits for what it was to do.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import anyio
import anyio.lowlevel
import sniffio

from ditto_trio._support.threads import thread_safe_access
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import GraphError, RuntimeClosedError

from .._describe.instrument import Instrument
from .._describe.ports import ArtifactStore
from .._describe.services import RuntimeServices
from .._events.fabric import Event
from .._watch import current_watcher
from .._workers.replica import Keeper, Replica
from .._workers.router import Router
from .call import Call
from .drain_log import SLOW_DRAIN, log_wait
from .failures import take_apart
from .makers import makers
from .task import current_task, enclosing_tasks

RuntimeState: TypeAlias = Literal["new", "open", "draining", "cancelling", "closed"]
"""A closing runtime is `"draining"` until its deadline, and `"cancelling"` what is left after that."""

_Job: TypeAlias = functools.partial[Awaitable[None]]


class Events(Protocol):
    """The runtime's inbox of events, which takes part in opening and closing."""

    def open(self) -> None: ...
    async def emit(self, event: Event) -> None: ...
    async def take_in_transit(self) -> None: ...
    def refuse_outsiders(self) -> None: ...
    def close(self) -> None: ...


class Engine:
    """The state behind a `Runtime`."""

    # `Runtime` sets these, as they are built on the engine.
    events: Events
    inline: Replica  # stands in for a worker where a step has its own handler
    make_context: Callable[[Any], object]

    def __init__(
        self,
        services: RuntimeServices,
        artifacts: ArtifactStore | None,
        instruments: Sequence[Instrument],
        drain_timeout: float,
    ) -> None:
        self.services = services
        self.artifacts = artifacts
        self.instruments = instruments
        self.drain_timeout = drain_timeout
        self.router = Router()
        self.calls: set[Call] = set()
        self.keepers: dict[Keeper, None] = {}  # in the order of registration
        self.opened = False
        self.draining = False
        self.aborted = False  # the close deadline has passed
        self.last_task, self.slice_ends = 0, 0.0  # the scheduler's time slice
        self._unbegun: set[_Job] = set()
        self._closing = False
        self._call_ended = Wakeup()
        self._disposal_failure: BaseException | None = None
        self._interrupt: BaseException | None = None
        self._reported = False

    @property
    def state(self) -> RuntimeState:
        if not self.draining:
            return "open" if self.opened else "new"
        if not self.opened or self._closed.is_set():
            return "closed"
        return "cancelling" if self.aborted else "draining"

    async def open(self) -> None:
        if self.opened:
            raise RuntimeClosedError("A runtime can be entered only once. Make a new one.")
        self.make = makers()
        self.watcher = current_watcher.get()
        self.cancelled_class = anyio.get_cancelled_exc_class()
        self._call_soon, self.clock = thread_safe_access()
        self._loop: Any = anyio.lowlevel.current_token().native_token
        self._is_asyncio = sniffio.current_async_library() == "asyncio"
        self._closed = anyio.Event()
        self._patience = anyio.CancelScope()  # its deadline is the close deadline
        self._nursery = anyio.create_task_group()
        await self._nursery.__aenter__()
        self.events.open()
        self.opened = True

    async def exit(self, error: BaseException | None) -> None:
        """Leave the `async with` block. The nursery is not told of `error`, which it would wrap."""
        self.begin_close(self.drain_timeout if error is None or isinstance(error, Exception) else 0)
        try:
            await self._closed.wait()
        except BaseException:
            self.begin_close(0)
            raise
        finally:
            try:
                # This waits for the shutdown task even if it is natively cancelled again and again.
                await self._nursery.__aexit__(None, None, None)
            except BaseExceptionGroup as group:  # Ctrl-C hit anyio's own code around one of the tasks
                self._interrupt = self._interrupt or take_apart(group, self.cancelled_class).interrupt
                raise
            finally:
                raised = error and take_apart(error, self.cancelled_class).interrupt
                if interrupt := raised or self._interrupt:
                    raise interrupt
        if self._disposal_failure is not None and not self._reported:
            if error is None:
                raise self._disposal_failure
            error.add_note(f"Closing the runtime also failed: {self._disposal_failure!r}")

    def spawn(self, fn: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Run `fn` in the runtime's nursery, shielded, and exactly once (invariant 5)."""
        job = functools.partial(fn, *args)
        self._unbegun.add(job)
        self._start(job)

    def _start(self, job: _Job) -> None:
        self._nursery.start_soon(self.run_job, job, name=job.func.__qualname__)
        if self._is_asyncio:  # asyncio keeps order: this comes after the task's first turn
            self._loop.call_soon(self._restart_if_lost, job)

    def _restart_if_lost(self, job: _Job) -> None:
        if job in self._unbegun:
            sniffio.current_async_library_cvar.set("asyncio")  # anyio cannot tell, outside a task
            self._start(job)

    async def run_job(self, job: _Job) -> None:
        if job in self._unbegun:
            self._unbegun.remove(job)
            with anyio.CancelScope(shield=True):
                await job()

    def call_soon(self, fn: Callable[[], None]) -> None:
        """Run `fn` on the event loop. Safe from threads and signal handlers."""
        with contextlib.suppress(RuntimeError):  # the loop has finished, and so has whatever `fn` would stop
            self._call_soon(fn)

    # Accepting work

    def admit(self) -> Call | None:
        """Refuse new work unless it may start now. Give the stream that it is part of, if any."""
        around = next(enclosing_tasks(self), None) if current_task.get() else None
        if around is not None:
            return around.call if around.call.kind == "stream" else None
        if self.draining:
            raise RuntimeClosedError("The runtime is closing or closed, and takes no new work.")
        if not self.opened:
            raise RuntimeClosedError("The runtime is not open. Use `async with Runtime(...) as runtime`.")
        return None

    def enter(self, call: Call) -> None:
        self.calls.add(call)
        if (owner := call.owner) is not None:
            owner.nested = owner.nested or set()
            owner.nested.add(call)
        if self.aborted:
            self._abort_call(call)

    def leave(self, call: Call) -> None:
        self.calls.discard(call)
        if call.owner is not None and call.owner.nested:
            call.owner.nested.discard(call)
        if self.draining:
            self._call_ended.notify()

    # Closing

    async def close(self, timeout: float) -> None:
        if any(enclosing_tasks(self)):
            raise GraphError(
                "close() waits for all work, so work cannot wait for it. Call request_close() here instead.",
                code="CLOSE_FROM_INSIDE",
            )
        self.draining = True
        if self.opened:
            self.begin_close(timeout)
            await self._closed.wait()
            if self._disposal_failure is not None:
                self._reported = True
                raise self._disposal_failure

    async def wait_closed(self) -> None:
        await self._closed.wait()

    def request_close(self, timeout: float) -> None:
        self.draining = True
        if self.opened:
            self.call_soon(lambda: self.begin_close(timeout))

    def interrupt(self, interrupt: BaseException) -> None:
        """Pass on a Ctrl-C or an exit that hit a task with no caller, by cancelling the `async with` body."""
        self._interrupt = self._interrupt or interrupt
        self._nursery.cancel_scope.cancel()

    def begin_close(self, timeout: float) -> None:
        if self._closed.is_set():
            return
        self.draining = True
        self._patience.deadline = min(self._patience.deadline, anyio.current_time() + timeout)
        if not timeout:
            self._abort()
            for job in self._unbegun:
                self._start(job)
        if not self._closing:
            self._closing = True
            for stream in {stream for call in self.calls for stream in call.streams}:
                stream.writable.notify()
            self.spawn(self._shut_down)

    async def _shut_down(self) -> None:
        current_task.set(None)  # a handler may have asked for this, but it is not that handler's work
        try:
            with self._patience:
                await self._wait_for(lambda: any(call.kind != "event handler" for call in self.calls))
                await self.events.take_in_transit()
                self.events.refuse_outsiders()
                await self._wait_for(lambda: bool(self.calls))
            self._abort()
            await self._wait_for(lambda: bool(self.calls))
            self.events.close()
            await self._dispose()
        finally:
            self._closed.set()

    def _abort(self) -> None:
        if not self.aborted:
            self.aborted = True
            self.events.refuse_outsiders()
            for call in self.calls:
                self._abort_call(call)

    def _abort_call(self, call: Call) -> None:
        call.waive_graces()
        if call.follows_stops:
            call.halt("shutdown", 0)

    async def _wait_for(self, unfinished: Callable[[], bool]) -> None:
        patience = SLOW_DRAIN
        while unfinished():
            with anyio.move_on_after(patience):
                while unfinished():
                    await self._call_ended.wait()
                return
            names = [name for call in self.calls for name in call.running_steps()]
            names = names or [f"The {call.kind} {call.name!r}" for call in self.calls]
            log_wait("The runtime is closing", names)
            patience *= 2

    async def _dispose(self) -> None:
        failures = []
        while self.keepers:
            # The newest first, as it may use what an older one holds.
            keeper, _ = self.keepers.popitem()
            self.router.remove(keeper.replica)
            await keeper.close()
            if keeper.failure is not None and keeper.started:
                failures.append(keeper.failure)
        for remote in list(self.router.replicas.values()):
            self.router.remove(remote)
        if failures:
            self._disposal_failure = BaseExceptionGroup("Some workers' resources failed to close", failures)
