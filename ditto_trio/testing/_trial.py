"""One run of a scenario, with a cancellation injected at one of its points.

Invariants:

1. A point's name says only which step or plan it is in, and how far that has come. It never counts what
   others did meanwhile, so it means the same under every schedule.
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
from typing import Any, TypeVar, cast

import anyio
import anyio.lowlevel
import anyio.to_thread

from ditto_trio.runtime._watch import WatchedStep, current_watcher

from ._leftovers import Leftovers
from ._stacks import calling_frames, place, show, waiting_frames

T = TypeVar("T")

BY_SCOPE, NATIVELY, TWICE = "by scope", "by task.cancel()", "by task.cancel() twice"

_LONG_AGO = -1e300  # before any real deadline, and not the -inf of a scope that is cancelled already
_DELIVERY_TURNS = 10  # of the event loop, for a native cancellation to get from the scenario to a handler


class Trial:
    """Runs a scenario, and cancels it on reaching `target`. With no target it only finds the points.

    It is the `Watcher` of every runtime that the scenario opens.
    """

    def __init__(self, target: str | None = None, way: str = BY_SCOPE) -> None:
        self.points: dict[str, str] = {}  # each point that was reached, and the kind of place that it is
        self.problems: list[str] = []
        self.error: BaseException | None = None
        self.injected_at: str | None = None  # in words
        self.unshielded = False  # the injection reached the very task that it was made from
        self.leftovers = Leftovers()
        self.visits: Counter[str] = Counter()
        self.running: list[_Visit] = []
        self._handlers: dict[WatchedStep, _Visit] = {}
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
        # The newest first, as a plan mostly waits for its steps.
        waits = [f"\n{visit.subject} was at{show(visit.frames())}" for visit in reversed(self.running)]
        if not waits:
            places = map(self.leftovers.frames_of, self.leftovers.tasks())
            waits = [f"\nA task was at{show(at)}" for at in places if at]
        self.problems.append(problem + "".join(waits[:10]))
        self._target = None
        # Nothing can end a thread, and the failure is raised only once the scenario has ended.
        print(f"check_cancellation: {self.problems[-1]}", file=sys.stderr)

    async def _play(self, scenario: Callable[[], Awaitable[object]]) -> None:
        current_watcher.set(self)
        self._task = self.leftovers.current_task()
        try:
            with self._scope:
                await scenario()
        except BaseException as raised:
            group = BaseExceptionGroup("", [raised])
            if group.subgroup(KeyboardInterrupt):
                raise
            _, rest = group.split((anyio.get_cancelled_exc_class(), asyncio.CancelledError))
            if rest and not self.problems:  # or it is what forcing the scenario to end has caused
                self.error = rest.exceptions[0]
        finally:
            self._ended.set()
            self._injected_or_ended.set()

    async def run_handler(self, step: WatchedStep, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        visit = self._handlers[step] = _Visit(self, step.path, step.node.name, step.describe())
        try:
            output = await visit.run(fn, args, last_point="as it ends")
        finally:
            del self._handlers[step]
        visit.check_nothing_swallowed("handler")
        return output

    async def run_remote(self, step: WatchedStep, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        # A cancelled transport may give the output of a handler that had finished, which swallows nothing.
        visit = _Visit(self, step.path, step.node.name, step.describe())
        return await visit.run(fn, args, last_point="as it ends")

    async def run_plan(self, name: str, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        visit = _Visit(self, f"plan {name}", "plan", f"The plan {name!r}")
        result = await visit.run(fn, args, last_point="as it returns")
        visit.check_nothing_swallowed("plan")
        return result

    async def before_report(self, step: WatchedStep) -> None:
        # A report waits only for a reader that is behind, so it is made to wait here.
        if visit := self._handlers.get(step):
            callers = calling_frames()
            await visit.hold_at(f"reporting at {place(callers)}", callers)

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
    """One attempt at a step, or one run of a plan. It drives the coroutine by hand, to see each wait."""

    def __init__(self, trial: Trial, name: str, kind: str, subject: str) -> None:
        self.subject = subject
        self._trial = trial
        self._name = _numbered(name, trial.visits)
        self._kind = kind
        self._seen: Counter[str] = Counter()
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._cancelled_at: str | None = None

    def frames(self) -> list[types.FrameType]:
        return waiting_frames(self._coroutine)

    async def run(self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...], *, last_point: str) -> T:
        async def call() -> T:
            return await fn(*args)

        await self.hold_at("before it starts", [])
        self._coroutine = call()
        self._trial.running.append(self)
        try:
            with self._trial.leftovers.driving(self._coroutine):
                return await self._drive(self._coroutine)
        finally:
            self._trial.running.remove(self)
            self._reach(last_point, [])

    def check_nothing_swallowed(self, what: str) -> None:
        if self._cancelled_at is not None:
            self._trial.problems.append(
                f"{self.subject} swallowed the cancellation: it was raised at {self._cancelled_at}, and "
                f"the {what} returned as if it had finished. Raise it again after cleaning up."
            )

    def _reach(self, where: str, frames: list[types.FrameType]) -> bool:
        return self._trial.reach(
            f"{self._name} {_numbered(where, self._seen)}",
            f"{self._kind} {where}",
            lambda: f"{self.subject}, {where}{show(frames)}",
        )

    async def hold_at(self, where: str, frames: list[types.FrameType]) -> None:
        if self._reach(where, frames):
            for _ in range(_DELIVERY_TURNS):
                await anyio.lowlevel.checkpoint()

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        resume: Callable[[Any], Any] = coroutine.send
        value: Any = None
        trial = self._trial
        exposed = None  # the await that the injected cancellation can reach, while the handler is still there
        while True:
            try:
                message = resume(value)
            except StopIteration as stop:
                return cast(T, stop.value)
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


def _numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return name if seen[name] == 1 else f"{name} #{seen[name]}"


async def _wait(event: threading.Event, seconds: float) -> bool:
    # In a thread, as a virtual clock would stand still while a task spins, and jump while one does real I/O.
    wait = functools.partial(event.wait, min(seconds, threading.TIMEOUT_MAX))
    limiter = anyio.CapacityLimiter(1)
    return event.is_set() or await anyio.to_thread.run_sync(wait, abandon_on_cancel=True, limiter=limiter)
