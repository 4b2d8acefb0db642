"""Knowing which tasks and processes a scenario started, and ending those that it left behind.

Something belongs to a scenario if it was started under the scenario's context variables, which tasks and
worker threads inherit. So what a test's fixtures start meanwhile is neither blamed nor touched.
"""

import asyncio
import functools
import gc
import linecache
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar
from types import FrameType
from typing import Any, NoReturn

import anyio
import anyio.lowlevel
import anyio.to_thread
import trio

from ._stacks import show, waiting_frames

_SETTLING_TURNS = 10  # of the event loop, for tasks that are only finishing
_DYING = 0.5  # seconds for a process that has been killed but not waited for
_POLITENESS = 1.0  # seconds before every task is forced
_LAST_RESORT = 5.0  # seconds before leaked tasks that resist even that are left alone

_owner: ContextVar["Leftovers | None"] = ContextVar("ditto_trio.testing.owner", default=None)


class _Forced(asyncio.CancelledError):
    """Raised in a task that no cancellation ends. Under trio, `_contained` catches it."""


class Leftovers(trio.abc.Instrument):
    """The tasks and processes of one run of a scenario."""

    def __init__(self) -> None:
        self.on_asyncio = anyio.get_cancelled_exc_class() is asyncio.CancelledError
        self.processes: list[subprocess.Popen[Any]] = []
        # By task. The trial drives these by hand, so a task's own chain of awaits does not lead into them.
        self.handlers: dict[Any, Coroutine[Any, Any, Any]] = {}
        self._trio_tasks: dict[trio.lowlevel.Task, trio.CancelScope] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_noting_processes())
            if not self.on_asyncio:
                trio.lowlevel.add_instrument(self)
                stack.callback(trio.lowlevel.remove_instrument, self)
            yield

    @contextmanager
    def owning(self) -> Iterator[None]:
        """Claim whatever is started in this block, and whatever that starts."""
        token = _owner.set(self)
        try:
            yield
        finally:
            _owner.reset(token)

    def current_task(self) -> Any:
        return asyncio.current_task() if self.on_asyncio else trio.lowlevel.current_task()

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        # trio cannot cancel one task of somebody else's nursery, so each gets a scope before it starts.
        if _owner.get() is self:
            scope = self._trio_tasks[task] = trio.CancelScope()
            task.coro = _contained(task.coro, scope)  # type: ignore[assignment]

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        self._trio_tasks.pop(task, None)

    def tasks(self) -> list[Any]:
        if self.on_asyncio:
            return [task for task in asyncio.all_tasks() if _context_of(task).get(_owner) is self]
        return list(self._trio_tasks)

    def frames_of(self, task: Any) -> list[FrameType]:
        own = waiting_frames(task.get_coro() if self.on_asyncio else task.coro)
        return own + waiting_frames(self.handlers.get(task))

    async def clear(self) -> list[str]:
        """End whatever is left, and describe it."""
        for _ in range(_SETTLING_TURNS):
            if self.tasks():
                await anyio.lowlevel.checkpoint()
        tasks = self.tasks()
        found = [f"The task {_name(task)!r} was left running.{show(self.frames_of(task))}" for task in tasks]
        for task in tasks:
            (_handle_of(task) if self.on_asyncio else self._trio_tasks[task]).cancel()
        if tasks:
            deadline = time.monotonic() + _LAST_RESORT
            await self.force(until=lambda: not self.tasks() or time.monotonic() > deadline)
        for process in self.processes:
            if process.returncode is None and await anyio.to_thread.run_sync(_kill_if_running, process):
                program = process.args[0] if isinstance(process.args, list | tuple) else "a shell command"
                found.append(f"The child process {process.pid} ({program!s}) was left running.")
        return found

    async def force(self, *, until: Callable[[], bool]) -> None:
        """End tasks that resist cancellation: those in handlers, and after a while all the others too."""
        began, tracer = time.monotonic(), sys.gettrace()
        try:
            while not until():
                for task in list(self.handlers) if time.monotonic() < began + _POLITENESS else self.tasks():
                    for frame in self.frames_of(task):
                        frame.f_trace = _leave_loop
                    sys.settrace(lambda *_: None)  # frames' own tracers run only while there is a global one
                    _interrupt(task)
                await anyio.to_thread.run_sync(time.sleep, 0.01)  # a virtual clock stops for busy tasks
        finally:
            sys.settrace(tracer)


def _handle_of(task: Any) -> Any:
    """Give what cancels this asyncio task alone: in an anyio group, `task.cancel()` ends its siblings too."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    handle = frame and frame.f_locals.get("self")
    return handle if isinstance(handle, anyio.TaskHandle) else task


def _name(task: Any) -> str:
    return str(task.get_name() if isinstance(task, asyncio.Task) else task.name)


def _context_of(task: Any) -> Context:
    # Python 3.11 has no `get_context`, but shows a task's context to the garbage collector.
    found = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    return next((each for each in found if isinstance(each, Context)), Context())


async def _contained(coroutine: Any, scope: trio.CancelScope) -> None:
    try:
        with scope:
            await coroutine
    except* _Forced:
        pass


def _interrupt(task: Any) -> None:
    """Wake a task with an exception, even behind a shield."""
    if isinstance(task, asyncio.Task):
        task.cancel()
    elif task._abort_func is not None:  # trio has no public way; this is how it delivers Ctrl-C
        task._attempt_abort(_raise_forced)


def _raise_forced() -> NoReturn:
    raise _Forced


def _leave_loop(frame: FrameType, event: str, _: object) -> Any:
    """Raise where a loop begins its next turn, which is outside the `try` that swallows everything."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if event == "line" and line.lstrip().startswith(("while ", "for ")):
        raise _Forced
    return _leave_loop


def _kill_if_running(process: "subprocess.Popen[Any]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_DYING)
        return False
    process.kill()
    process.wait()
    return True


_watchers: list[Any] = []  # `Popen.__init__` as it was, once for each check in progress


@contextmanager
def _noting_processes() -> Iterator[None]:
    """Note what `Popen` starts, which is also what trio, asyncio and anyio start."""
    start = _watchers[0] if _watchers else subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_note(process: "subprocess.Popen[Any]", *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs)
        if owner := _owner.get():
            owner.processes.append(process)

    _watchers.append(start)
    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        _watchers.pop()
        if not _watchers:
            subprocess.Popen.__init__ = start  # type: ignore[method-assign]
