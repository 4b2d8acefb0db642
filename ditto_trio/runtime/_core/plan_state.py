"""Counting the calls that a plan makes, and keeping it from going on once it must end.

A plan's own function has a `PlanState`, and so has each of its branches. The *budget* is `max_graphs`.

Invariants:

1. A function may catch a graph's error and go on. It cannot go on after an *ending*: a stop, a pause, a
   failure of its checkpoint, or a spent budget. Every later call raises that error again, and the plan
   raises it even if its function returns.
2. A stop is raised only once the plan's other graphs have ended. Otherwise, if the plan has opened a task
   group, the exception would cancel them.
3. A function that catches its ending 20 times gets an exception that `except Exception` lets through.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from ditto_trio._support.rules import LIMIT, TEXT
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import (
    DittoError,
    LoopLimitError,
    MisuseError,
    NodeType,
    RunStoppedError,
)

from .._describe.options import PlanTerms, RunOptions
from .._durable import Journal
from .._records.record import PlanRecord
from .body import run_body
from .call import STOPS, Call
from .failures import is_pause, stop_error
from .launch import Launcher, Pins
from .task import current_task

T = TypeVar("T")

_MOST_REFUSALS = 20  # for one task


class _Unwind(BaseException):
    """See invariant 3."""


_running: "ContextVar[PlanState | None]" = ContextVar("ditto_trio.plan", default=None)


class PlanState:
    ending: DittoError | None = None
    diverted = False  # of the outermost plan: a stop or a pause has been raised in some function
    _spent = 0
    has_returned = False
    _last_call_raised = False
    _refusals: Counter[int] | None = None

    def __init__(
        self,
        call: Call,
        journal: Journal | None,
        outer: "PlanState | None",
        budget: float,
        concurrency: float | None,
        pins: Mapping[str, Pins],
    ) -> None:
        self.call = call
        self.journal = journal
        self.budget = budget
        self.concurrency = concurrency
        self.pins = pins
        self.launcher = Launcher(call.engine, call, journal)
        is_branch = outer is not None and outer.call is call
        starts_a_run = outer is None or (call.options.checkpoint is not None and not is_branch)
        self._outermost: PlanState | None = None if starts_a_run or outer is None else outer.outermost
        # The counts of running graphs that this function adds to: its plan's, then those around that.
        self.counts: tuple[_Running, ...] = outer.counts if outer else ()
        if not is_branch:
            self.counts = (_Running(), *self.counts)

    @property
    def outermost(self) -> "PlanState":
        return self._outermost or self

    def current(self) -> "PlanState":
        """Give the function that is calling. A branch may use its plan's `Plan` in place of its own."""
        running = _running.get()
        return (
            running
            if running is not None and running.call is self.call and not running.has_returned
            else self
        )

    def branch(self, journal: Journal | None) -> "PlanState":
        budget = max(self.budget, self.call.engine.services.config.loop_max_iterations)
        return PlanState(self.call, journal, self, budget, self.concurrency, self.pins)

    async def run(self, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await the function, and raise its ending if it has one."""
        watcher = self.call.engine.watcher
        _running.set(self)
        if self.journal is not None:
            self.journal.begin(self)
        try:
            result = await (fn(*args) if watcher is None else watcher.run_plan(self.call.name, fn, *args))
        except Exception as error:
            if self.ending is None or error is self.ending:
                raise
            raise self.ending from error
        except (_Unwind, BaseExceptionGroup) as raised:
            if BaseExceptionGroup("", [raised]).split((_Unwind, Exception))[1] or self.ending is None:
                raise
        finally:
            self.has_returned = True
            if self.ending is not None and is_pause(self.ending):
                self.call.reason = self.call.reason or "paused"
        if self.ending is not None:
            raise self.ending
        if self.journal is not None:
            self.journal.returned()
        return result

    @property
    def name(self) -> str:
        return self.call.name

    def node_type(self, name: str) -> NodeType[Any, Any]:
        return self.call.engine.router.declared(NodeType(name))

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Surround a wait. A stop ends it at once, since there is no step that it could cut short."""
        call = self.call
        call.waits = call.waits or set()
        with anyio.CancelScope() as scope:
            if call.stopping() and call.reason in STOPS:
                scope.cancel()
            call.waits.add(scope)
            try:
                yield
            finally:
                call.waits.discard(scope)
        if scope.cancelled_caught:
            raise stop_error(call.reason or "stopped", call.kind, call.name)

    def check_running(self) -> None:
        if self.has_returned:
            raise MisuseError(
                "This plan has returned. Await all its graphs before returning.", code="PLAN_CLOSED"
            )

    async def spend(self, start: Callable[[], Awaitable[T]], *, graphs: int = 0) -> T:
        """Make one call of the budget. `graphs` is 1 if that call is a graph."""
        if self._last_call_raised or self.has_returned:
            # A call can fail without ever waiting, and trying again for ever must not freeze the event loop.
            self._last_call_raised = False
            await anyio.lowlevel.cancel_shielded_checkpoint()
            if self.ending is None:
                await anyio.lowlevel.checkpoint_if_cancelled()
        self.check_running()
        if self.ending is None and self._spent >= self.budget:
            self.ending = LoopLimitError(
                f"The plan {self.call.name!r} has run its {self._spent} graphs. Raise max_graphs."
            )
        if self.ending is None:
            self._spent += 1
            for count in self.counts:
                count.graphs += graphs
            try:
                return await start()
            except Exception as error:
                self._last_call_raised = True
                if not isinstance(error, DittoError) or not self._is_ending(error):
                    raise
                self.ending = self.ending or error
                self.outermost.diverted = True
            finally:
                for count in self.counts:
                    count.graphs -= graphs
                    if not count.graphs:
                        count.none_left.notify()
        raise await self._refuse(self.ending)

    def _is_ending(self, error: DittoError) -> bool:
        if isinstance(error, RunStoppedError):
            return self.call.reason in STOPS  # and not only a signal of that one graph
        return self.journal is not None and self.journal.ends_run(error)

    async def _refuse(self, ending: DittoError) -> BaseException:
        self._last_call_raised = True
        task = anyio.get_current_task().id
        self._refusals = self._refusals or Counter()
        self._refusals[task] += 1
        stubborn = self._refusals[task] > _MOST_REFUSALS
        # Only in the plan's own function: a handler that was handed the plan would wait for itself.
        if current_task.get() not in self.call.tasks:
            return ending
        if stubborn or self.call.reason in STOPS:
            running = self.counts[0]
            try:
                while running.graphs:
                    await running.none_left.wait()
            except self.call.engine.cancelled_class:
                if self.call.cancelled or not self.call.is_cut_short():
                    raise
        return _Unwind() if stubborn else ending


class _Running:
    """The graphs of one plan that are running, with those of the plans inside it."""

    def __init__(self) -> None:
        self.graphs = 0
        self.none_left = Wakeup()


def start_plan(
    launcher: Launcher,
    outer: PlanState | None,
    name: str,
    args: tuple[Any, ...],
    terms: PlanTerms,
    options: RunOptions,
    body: Callable[[PlanState], Awaitable[T]],
) -> Awaitable[T]:
    """Check a plan's options, and await `body` as a call."""
    budget, concurrency, workers, _, strict, hint = terms
    name = name if terms.name is None else TEXT.check("name", terms.name)
    if concurrency is None and outer is not None:
        concurrency = outer.concurrency
    pins = workers or (outer.pins if outer else {})
    most = launcher.engine.services.config.loop_max_iterations if budget is None else budget
    LIMIT.check("max_graphs", most)
    launcher.limit(concurrency)
    launcher.check_workers(pins)

    async def run(call: Call, journal: Journal | None) -> T:
        state = PlanState(call, journal, outer, most, concurrency, pins)
        record = call.plan_record = PlanRecord(name=name, parent=call.plan_record, started_at=time.time())
        try:
            return await run_body(call, lambda: body(state))
        except BaseException as error:
            if call.records:  # with nobody to read it, it would only keep its frames alive
                record.error = error
            raise
        finally:
            record.ended_at = time.time()

    def main(call: Call, journal: Journal | None) -> Awaitable[T]:
        if journal is None or call.options.checkpoint is not None:
            return run(call, journal)
        return journal.plan(name, args, lambda inner: run(call, inner), strict=strict, hint=hint)

    return launcher.launch("plan", name, args, options, main, strict=strict, hint=hint)
