"""A call: one piece of awaited work, such as `runtime.run(...)`, until nothing of it is running.

A call runs either the steps of a graph or a *body*: a function, such as a plan's, that makes calls of its
own.

Invariants:

1. The caller's task only waits, and child tasks do the work. asyncio's `task.cancel()` ignores the shielded
   cancel scopes of the task that it hits, so cleanup is safe only in another task.
2. Those tasks never raise. They hand what they catch to `absorb`, and the caller gets one thing: Ctrl-C or an
   exit, else its own cancellation, else whichever came first of an error and a stop.
3. An error, a cancellation, Ctrl-C, a `StopSignal` and a shutdown all lead to `halt`. After it, no step
   starts, and each task has a time at which it is cancelled, if ever. Later halts only bring that forward.
4. A call that a handler makes through `ctx` is part of that step, which may have been given time to finish.
   So it goes on until the step is cancelled. A call that a body makes is halted when the body is.
5. No call outlives the handler or the body that made it: `reap` in `body.py` ends any that are left.
"""

import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from ditto_trio._support.waiting import first_error
from ditto_trio.contracts import MisuseError, RunStoppedError

from .._describe.instrument import entered
from .._describe.options import Options
from .._describe.ports import Invocation
from .._durable import GraphJournal
from .._records.record import GraphRecord, PlanRecord, RunRecord, StopReason
from .drain_log import log_slow_drain
from .failures import (
    Unwinding,
    first_of,
    is_pause,
    note_others,
    stop_error,
    take_apart,
    unexpected_cancellation,
)
from .task import CallTask, current_task, enclosing_tasks
from .watching import Buffer, Listener

if TYPE_CHECKING:
    from .lifecycle import Engine
    from .step import StepRun

logger = logging.getLogger("ditto_trio.runtime")

STOPS = ("stopped", "shutdown")
_DEEPEST = 100  # cancellation recurses through nested calls, and must not run out of stack
_INSTRUMENTED = frozenset({"invoke", "run", "loop", "plan", "cleanup", "receive"})


@dataclass(slots=True, eq=False, repr=False)
class Call:
    engine: "Engine"
    kind: str
    name: str
    options: Options
    owner: "Call | StepRun | None"

    reason: StopReason | None = None
    complete: bool = False  # nothing was left undone
    cancelled: bool = False  # the caller's task has been cancelled, for whatever reason
    graceless: bool = False
    depth: int = 0
    journal: GraphJournal | None = None  # of the graph that it is running
    within: "StepRun | None" = None  # the innermost step that it runs inside
    records: tuple[RunRecord, ...] = ()  # every record that gets this call's graphs
    top_records: tuple[RunRecord, ...] = ()  # those for which they are top-level graphs
    graph_record: GraphRecord | None = None  # of its latest graph
    plan_record: PlanRecord | None = None
    streams: tuple[Buffer, ...] = ()
    listeners: tuple[Listener, ...] = ()
    received: Invocation | None = None  # from a remote caller, who gets the reports
    trace: Mapping[str, str] = field(default_factory=dict)
    hidden_deadline: float = math.inf  # for `ctx.deadline`, where a grace or a stream hides the caller's
    nested: "set[Call] | None" = None
    _interrupt: BaseException | None = None
    # The error of the latest graph of its body. If the body passes that on, it counts as before any stop.
    inner_error: BaseException | None = None
    halted_at: float | None = None
    waits: set[anyio.CancelScope] | None = None  # of its body, which a stop ends at once
    _signal_grace: float | None = None
    step: "StepRun | None" = field(init=False)  # the step that made this call through `ctx`
    parent: "Call | None" = field(init=False)
    origin: CallTask | None = field(init=False)  # the task that made it
    tasks: set[CallTask] = field(init=False)
    errors: list[tuple[str, BaseException]] = field(init=False)
    done: anyio.Event = field(init=False)
    deadline: float = field(init=False)
    _caller: anyio.TaskInfo = field(init=False)
    _context: contextvars.Context = field(init=False)
    _group: TaskGroup = field(init=False)

    def __post_init__(self) -> None:
        engine, options, owner = self.engine, self.options, self.owner
        self.step = None if isinstance(owner, Call) else owner
        self.parent = owner if owner is None or isinstance(owner, Call) else owner.call
        self.origin, self.tasks, self.errors, self.done = current_task.get(), set(), [], engine.make.event()
        if self.parent is not None:
            self._inherit(self.parent)
        if self.origin is not None and (around := next(enclosing_tasks(engine), None)):
            self.streams, self.received = around.call.streams, around.call.received
            self.hidden_deadline = (
                around.call.deadline if around.scope.shield else around.call.hidden_deadline
            )
        if options.record is not None:
            self.records += (options.record,)
            self.top_records += (options.record,)

    def _inherit(self, parent: "Call") -> None:
        self.depth = parent.depth + 1
        if self.depth > _DEEPEST:
            raise MisuseError(
                f"The {self.kind} {self.name!r} is nested over {_DEEPEST} calls deep. To repeat, use a loop.",
                code="NESTED_TOO_DEEP",
            )
        self.records, self.streams, self.received = parent.records, parent.streams, parent.received
        self.graceless, self.within = parent.graceless, self.step or parent.within
        if self.step is None:
            self.top_records, self.plan_record = parent.top_records, parent.plan_record
            if self.kind != "plan":
                self.listeners = parent.listeners

    @property
    def follows_stops(self) -> bool:
        """Whether a shutdown, or a stop of its owner, halts this call (invariant 4)."""
        return self.step is None and self.kind != "cleanup"

    # In the caller's task

    async def supervise(self, main: Callable[[CallTask], Awaitable[None]]) -> None:
        """Run `main` in a task, wait for all tasks, and raise unless the call is complete."""
        self.engine.enter(self)
        failure = None
        try:
            if (instruments := self.engine.instruments) and self.kind in _INSTRUMENTED:
                with entered(each.call(self.kind, self.name, self.trace) for each in instruments):
                    await self._supervise(main)
            else:
                await self._supervise(main)
        except Exception as error:
            failure = error
            raise
        finally:
            self.engine.leave(self)
            self.listeners = ()  # they refer back to their plan
            if self.options.record is not None:
                self.options.record.error = failure
            del failure  # or this frame and the error would keep each other alive
            for record in (self.options.record, self.graph_record):
                if record is not None:
                    record.stop_reason = self.reason
                    record.stopped_at = (self.halted_at or time.time()) if self.reason else None

    async def _supervise(self, main: Callable[[CallTask], Awaitable[None]]) -> None:
        self._caller = anyio.get_current_task()
        self._context = contextvars.copy_context()
        self.deadline = min(anyio.current_effective_deadline(), self.hidden_deadline)
        signal = self.options.signal
        unsubscribe = signal and signal.subscribe(self._on_signal)
        try:
            await self._wait_for_tasks(main)
        except self.engine.cancelled_class:
            self._caller_cancelled()
            # A stop that cancels a body reaches the calls in it as the stop that it is.
            if not (self._interrupt and self.parent is None) and not self._stop_behind_cancel():
                self.reason = "cancelled"
                self._log_errors()
                raise
        finally:
            if unsubscribe:
                unsubscribe()
        if self._interrupt is not None:
            self._log_errors()
            raise self._interrupt
        if not self.complete:
            raise self._error()
        self.reason = None

    async def _wait_for_tasks(self, main: Callable[[CallTask], Awaitable[None]]) -> None:
        cancellation = None
        try:
            async with self.engine.make.group() as self._group:
                self.spawn(main)
                try:
                    await self.done.wait()
                except (KeyboardInterrupt, SystemExit) as interrupt:
                    self.interrupted(interrupt)
                except BaseException as raised:
                    if self.halted_at is None and isinstance(raised, self.engine.cancelled_class):
                        await self._cancel_and_drain()
                    else:
                        self._caller_cancelled()
                    raise
        except BaseExceptionGroup as group:
            parts = take_apart(group, self.engine.cancelled_class)
            if parts.interrupt is None and parts.error is None:
                cancellation = first_error(group)  # trio's nursery wraps even a cancellation
            else:  # trio delivered Ctrl-C while the group was closing
                self.interrupted(parts.interrupt or group)
        try:
            if cancellation is not None:
                raise cancellation
        finally:
            del cancellation  # see `supervise`

    async def _cancel_and_drain(self) -> None:
        """Log a slow drain from this task. The task that `halt` would start for that delays every Stop."""
        self.halted_at = time.time()  # with this set, `halt` starts none
        self._caller_cancelled()
        try:
            if self._is_in_a_step():
                await log_slow_drain(self, "cancelled")
        finally:
            if self._is_in_a_step():  # this task was interrupted again
                self._group.start_soon(log_slow_drain, self, "cancelled", name=self.name)

    def _error(self) -> BaseException:
        if self.reason is None:  # nothing was halted, and yet steps are left: they wait for paused ones
            if self.journal is None:
                assert self.within is not None
                self.reason = "paused"
                return self.within.pause()
            error = self.journal.unfinished_error()
            self.reason = "paused" if is_pause(error) else "error"
            return error
        first = self.errors[0][1] if self.errors else None
        if first is not None and first is self.inner_error:
            self.reason = "error"
        if self.reason == "error" and isinstance(self.owner, Call):
            self.owner.inner_error = first
        if self.reason in ("error", "paused") or isinstance(first, RunStoppedError):
            return first_of(self.errors)
        return note_others(stop_error(self.reason, self.kind, self.name), self.errors)

    def _log_errors(self) -> None:
        for where, error in self.errors:
            logger.error("%s failed in a call that was cancelled", where, exc_info=error)

    # In tasks

    def spawn(self, fn: Callable[[CallTask], Awaitable[None]]) -> None:
        """Run `fn` in a new task, which sees the caller's context variables and no step's."""
        task = CallTask(self)
        start: Callable[..., object] = self._group.start_soon
        self._context.run(start, self.run_task, fn, task, name=self.name)
        self.tasks.add(task)

    async def run_task(self, fn: Callable[[CallTask], Awaitable[None]], task: CallTask) -> None:
        try:
            task.began = True
            current_task.set(task)
            with task.scope:
                await fn(task)
        except GeneratorExit:
            raise
        except BaseException as raised:
            if error := self.absorb(raised, task).error:
                self.fail(f"The {self.kind} {self.name!r}", error)
        finally:
            task.ended = True
            self.tasks.discard(task)
            if not self.tasks:
                self.done.set()

    def absorb(self, raised: BaseException, task: CallTask) -> Unwinding:
        """Sort out what a task caught. A cancellation ends here, as the caller's task gets its own."""
        parts = take_apart(raised, self.engine.cancelled_class)
        if parts.interrupt is not None:
            self.interrupted(parts.interrupt)
        elif parts.cancelled and parts.error is None:
            self.stopping()
            if not task.scope.cancel_called:
                return parts._replace(error=unexpected_cancellation(raised))
            raised.__traceback__ = None  # or a cycle in any frame would keep all of them alive
        return parts

    def fail(self, where: str, error: BaseException) -> None:
        self.stopping()  # a stop or a cancellation that came first must count as first
        self.errors.append((where, error))
        if len(self.errors) == 1:  # a later error could bring no deadline forward
            self.halt("error", self.options.error_grace)

    # From any task

    def stopping(self) -> bool:
        """Say whether no more steps may start, without waiting for the event loop to pass the news on."""
        if (parent := self.parent) is not None:
            parent.stopping()
            if self.reason is None and parent.reason in STOPS and self.follows_stops:
                self.halt(parent.reason, 0)
        if self.options.signal is not None:
            self._check_signal()
        if not self.cancelled and self._caller.has_pending_cancellation():
            self._caller_cancelled()
        return self.reason is not None

    def advised_to_stop(self) -> bool:
        """Say whether this call or one around it is stopping. Changes nothing, so threads may ask."""
        signal = self.options.signal
        if self.reason is not None or (signal is not None and signal.stopped):
            return True
        return self.parent is not None and self.kind != "cleanup" and self.parent.advised_to_stop()

    def cannot_wait(self) -> bool:
        """Say whether a slow reader must lose events, and not hold this call up."""
        return self.engine.draining or self.kind == "cleanup" or self.advised_to_stop()

    def halt(self, reason: StopReason, grace: float) -> None:
        """Start no more steps, and cancel the running ones after `grace` seconds."""
        if self.halted_at is None:
            self.halted_at = time.time()
            if self._is_in_a_step():
                self._group.start_soon(log_slow_drain, self, self.reason or reason, name=self.name)
        self.reason = self.reason or reason
        for task in self.tasks:
            task.cancel_after(self._grace_of(task, reason, grace))
        if reason in STOPS:
            for scope in self.waits or ():
                scope.cancel()
            for call in self.nested or ():
                if call.follows_stops:
                    call.halt(reason, grace)
        for stream in self.streams:
            stream.writable.notify()

    def _grace_of(self, task: CallTask, reason: StopReason, grace: float) -> float:
        if not task.busy or reason == "shutdown":
            return 0
        if reason == "cancelled":
            # A body needs no grace of its own: the calls in it hold it up for theirs.
            if self.graceless or task.step is None:
                return 0
            return grace if task.grace is None else task.grace
        return grace if self.graceless or task.grace is None else max(grace, task.grace)

    def waive_graces(self) -> None:
        """Let a cancellation of the caller through to every step, now and later."""
        self.graceless = True
        for task in self.tasks:
            task.scope.shield = False
        if self.cancelled:
            self.halt("cancelled", 0)

    def _caller_cancelled(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            stop = self._stop_behind_cancel()
            self.reason = (self.reason or stop) if stop else "cancelled"
            self.halt("cancelled", self.options.cancel_grace)
            # These would start nothing. If asyncio is cancelling all its tasks, they never even begin.
            self.tasks = {task for task in self.tasks if task.began}
            if not self.tasks:
                self.done.set()

    def _stop_behind_cancel(self) -> StopReason | None:
        body = self.parent
        if body is None or not self.follows_stops or body.reason not in STOPS:
            return None
        return body.reason if body.is_cut_short() else None

    def is_cut_short(self) -> bool:
        """Say whether a halt's grace has run out, so that a cancellation in a body comes from that halt."""
        return any(task.scope.cancel_called for task in self.tasks)

    def interrupted(self, interrupt: BaseException) -> None:
        self._interrupt = self._interrupt or interrupt
        self.cancelled = True
        self.reason = "cancelled"
        self.waive_graces()
        # Only the outermost call raises it. Raised in a task of a plan's own, it would stop asyncio's loop.
        if self.parent is not None:
            self.parent.interrupted(interrupt)

    def _on_signal(self) -> None:
        self.engine.call_soon(self._check_signal)

    def _check_signal(self) -> None:
        assert self.options.signal is not None
        grace = self.options.signal.grace
        if grace != self._signal_grace and grace is not None and not self.done.is_set():
            self._signal_grace = grace
            self.halt("stopped", grace)

    def _is_in_a_step(self) -> bool:
        return any(task.step and task.busy for task in self.tasks)

    def running_steps(self) -> list[str]:
        return [task.step.describe() for task in self.tasks if task.step and task.busy]
