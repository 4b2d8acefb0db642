"""One run of a scenario, with a cancellation injected at one of its points.

Invariants:

1. A point's name says only which step it is in, and how far that step has come. It never counts what other
   steps did meanwhile, so it means the same under every schedule.
2. The scenario has a task of its own, and the caller's task only watches it, by the real clock.
"""

import asyncio
import functools
import math
import sys
import threading
import types
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread

from ditto_trio.runtime import Invocation, Transport
from ditto_trio.runtime._core.branch import current_branch
from ditto_trio.runtime._core.failures import take_apart
from ditto_trio.runtime._core.step import StepRun
from ditto_trio.runtime._workers.registry import on_new_replica
from ditto_trio.runtime._workers.replica import Replica

from ._leftovers import Leftovers
from ._stacks import calling_frames, place, show, waiting_frames

BY_SCOPE, NATIVELY, TWICE = "by scope", "by task.cancel()", "by task.cancel() twice"

_LONG_AGO = -1e300  # before any real deadline, and not the -inf of a scope that is cancelled already
_DELIVERY_TURNS = 10  # of the event loop, for a native cancellation to get from the scenario to a handler


class Trial:
    """Runs a scenario, and cancels it on reaching `target`. With no target it only finds the points."""

    def __init__(self, target: str | None = None, way: str = BY_SCOPE) -> None:
        self.points: dict[str, str] = {}  # each point that was reached, and the kind of place that it is
        self.problems: list[str] = []
        self.error: BaseException | None = None
        self.injected_at: str | None = None  # in words
        self.unshielded = False  # the injection reached the very task that it was made from
        self.leftovers = Leftovers()
        self.visits: Counter[str] = Counter()
        self._running: list[_Visit] = []
        self._target = target
        self._way = way
        self._scope = anyio.CancelScope()
        self._injected_or_ended = threading.Event()
        self._ended = threading.Event()

    async def run(
        self, scenario: Callable[[], Awaitable[object]], timeout: float, stop_within: float
    ) -> None:
        with self.leftovers.watching():
            try:
                async with anyio.create_task_group() as group:
                    with self.leftovers.owning():
                        group.start_soon(self._play, scenario)
                    try:
                        await self._watch(timeout, stop_within)
                    except BaseException:  # the test itself is being cancelled
                        self._scope.cancel()
                        with anyio.CancelScope(shield=True):
                            await _wait(self._ended, stop_within)
                        raise
                    finally:
                        self._scope.cancel()
                        with anyio.CancelScope(shield=True):
                            await self.leftovers.force(until=self._ended.is_set)
            finally:
                with anyio.CancelScope(shield=True):
                    self.problems += await self.leftovers.clear()

    async def _watch(self, timeout: float, stop_within: float) -> None:
        if not await _wait(self._injected_or_ended, timeout):
            self._overdue(f"The scenario had not ended after {timeout:g} s. It must end by itself.")
        elif not await _wait(self._ended, stop_within):
            self._overdue(f"The scenario was still running {stop_within:g} s after the cancellation.")

    def _overdue(self, problem: str) -> None:
        waits = [f"\n{visit.step.describe()} was at{show(visit.frames())}" for visit in self._running]
        if not waits:
            places = map(self.leftovers.frames_of, self.leftovers.tasks())
            waits = [f"\nA task was at{show(at)}" for at in places if at]
        self.problems.append(problem + "".join(waits[:10]))
        self._target = None
        # Nothing can end a thread, and the failure is raised only once the scenario has ended.
        print(f"check_cancellation: {self.problems[-1]}", file=sys.stderr)

    async def _play(self, scenario: Callable[[], Awaitable[object]]) -> None:
        on_new_replica.set(self._get_between)
        self._task = self.leftovers.current_task()
        try:
            with self._scope:
                await scenario()
        except BaseException as raised:
            parts = take_apart(raised, anyio.get_cancelled_exc_class())
            if isinstance(parts.interrupt, KeyboardInterrupt):
                raise
            if not self.problems:  # or it is what forcing the scenario to end has caused
                self.error = parts.error or parts.interrupt
        finally:
            self._ended.set()
            self._injected_or_ended.set()

    def _get_between(self, replica: Replica) -> None:
        replica.handlers = {node: functools.partial(self.call, fn) for node, fn in replica.handlers.items()}
        if replica.transport is not None:
            replica.transport = _WatchedTransport(replica.transport, self)

    async def call(self, handler: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        branch = current_branch.get()
        assert branch is not None and branch.step is not None
        visit = _Visit(self, branch.step)
        self._running.append(visit)
        try:
            return await visit.run(handler, args)
        finally:
            self._running.remove(visit)

    def reach(self, point: str, kind: str, describe: Callable[[], str]) -> bool:
        """Note a point, cancel the scenario if it is the target, and say whether it was."""
        self.points[point] = kind
        if point != self._target:
            return False
        self.injected_at = describe()
        if self._way == BY_SCOPE:
            self.unshielded = self._cancel_scope()
        else:
            self._task.cancel()
        if self._way == TWICE:  # two turns later, when the first has been raised and cleanup has begun
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._task.cancel)
        self._injected_or_ended.set()
        return True

    def _cancel_scope(self) -> bool:
        """Cancel the scenario, and say whether that is what cancels the running task."""
        if self.leftovers.on_asyncio:
            before = anyio.current_effective_deadline()
            self._scope.cancel()
            return before > anyio.current_effective_deadline() == -math.inf
        # Cancelling makes trio notice overdue deadlines behind shields too, so look before it.
        self._scope.deadline = _LONG_AGO
        unshielded = anyio.current_effective_deadline() == _LONG_AGO
        self._scope.cancel()
        return unshielded


class _Visit:
    """One attempt at one step. It drives the handler's coroutine by hand, to see each time that it waits."""

    def __init__(self, trial: Trial, step: StepRun) -> None:
        self.step = step
        self._trial = trial
        self._path = _path(step)
        self._name = _numbered(self._path, trial.visits)
        self._seen: Counter[str] = Counter()
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._cancelled_at: str | None = None

    def frames(self) -> list[types.FrameType]:
        return waiting_frames(self._coroutine)

    async def run(self, handler: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> Any:
        step, report = self.step, self.step.report

        async def watched_report(payload: Any) -> None:
            # A report waits only for a reader that is behind, so it is made to wait here.
            callers = calling_frames()
            await self._hold_at(f"reporting at {place(callers)}", callers)
            await report(payload)

        async def call() -> Any:
            return await handler(*args)

        await self._hold_at("before it starts", [])
        step.report = watched_report  # type: ignore[method-assign]
        try:
            self._coroutine = call()
            with self._trial.leftovers.driving(self._coroutine):
                output = await self._drive(self._coroutine)
        finally:
            del step.report
            self._reach("as it ends", [])
        # A transport may give the output of a remote handler that had finished.
        if self._cancelled_at is not None and step.replica and step.replica.transport is None:
            self._trial.problems.append(
                f"{step.describe()} swallowed the cancellation: it was raised at {self._cancelled_at}, and "
                "the handler returned as if it had finished. Raise it again after cleaning up."
            )
        return output

    def _reach(self, where: str, frames: list[types.FrameType]) -> bool:
        return self._trial.reach(
            f"{self._name} {_numbered(where, self._seen)}",
            f"{self.step.spec.node} {where}",
            lambda: f"{self.step.describe()}, {where}{show(frames)}",
        )

    async def _hold_at(self, where: str, frames: list[types.FrameType]) -> None:
        if self._reach(where, frames):
            for _ in range(_DELIVERY_TURNS):
                await anyio.lowlevel.checkpoint()

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        resume: Callable[[Any], Any] = coroutine.send
        value: Any = None
        trial = self._trial
        exposed = None  # the await that the injected cancellation can reach, while the handler is still there
        while True:
            try:
                message = resume(value)
            except StopIteration as stop:
                return stop.value
            frames = self.frames()
            here = place(frames)
            exposed = exposed if exposed == here else None
            # Only if ours is the scope that cancels this await is it wrong to go on after it.
            if trial.injected_at is None and self._reach(f"waiting at {here}", frames) and trial.unshielded:
                exposed = here
            del frames  # they would keep the handler's variables alive
            try:
                resume, value = coroutine.send, (yield message)
            except BaseException as raised:
                resume, value = coroutine.throw, raised
            # asyncio throws an exception in, and trio sends it in a box.
            if exposed and isinstance(getattr(value, "error", value), anyio.get_cancelled_exc_class()):
                self._cancelled_at = exposed


class _WatchedTransport:
    def __init__(self, transport: Transport, trial: Trial) -> None:
        self._transport = transport
        self._trial = trial

    @property
    def id(self) -> str:
        return self._transport.id

    @property
    def available(self) -> bool:
        return self._transport.available

    async def invoke(self, invocation: Invocation) -> Any:
        return await self._trial.call(self._transport.invoke, invocation)


def _path(step: StepRun) -> str:
    own = step.spec.id if step.run.single else f"{step.run.graph.id}/{step.spec.id}"
    return f"{_path(step.call.step)} > {own}" if step.call.step else own


def _numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return name if seen[name] == 1 else f"{name} #{seen[name]}"


async def _wait(event: threading.Event, seconds: float) -> bool:
    # In a thread, as a virtual clock would stand still while a task spins, and jump while one does real I/O.
    wait = functools.partial(event.wait, min(seconds, threading.TIMEOUT_MAX))
    limiter = anyio.CapacityLimiter(1)
    return event.is_set() or await anyio.to_thread.run_sync(wait, abandon_on_cancel=True, limiter=limiter)
