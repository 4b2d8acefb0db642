"""Knowing which tasks and processes a scenario started, and ending those that it left behind.

Something belongs to a scenario if it was started under the scenario's context variables, which tasks and
worker threads inherit. So what a test's fixtures start meanwhile is neither blamed nor touched.

Python does not list child processes, and trio can neither cancel one task of a nursery nor reach behind a
shield. So while a check runs, the public functions that start a process, start a trio task or enter a trio
scope are wrapped, to note what is needed later.
"""

import asyncio
import gc
import inspect
import subprocess
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar
from functools import partial, wraps
from types import FrameType
from typing import Any
from weakref import WeakSet

import anyio
import anyio.lowlevel
import sniffio
import trio

from ditto_trio._support.waiting import in_thread

from ._last_resort import Forced, breaking_loops
from ._stacks import show, waiting_frames

_SETTLING_TURNS = 10  # of the event loop, for tasks that are only finishing
_DYING = 0.5  # seconds for a process that has been killed but not waited for
_CANCELLING = 0.1  # seconds for cancelling to work, before loops are broken too
_POLITENESS = 1.0  # seconds before every task is forced
_GIVING_UP = 5.0  # seconds before leaked tasks that resist even that are left alone

_owner: ContextVar["Leftovers | None"] = ContextVar("ditto_trio.testing.owner", default=None)


class _TrioTask:
    def __init__(self) -> None:
        self.whole = trio.CancelScope()  # around all of the task
        self.entered: WeakSet[trio.CancelScope] = WeakSet()


class Leftovers(trio.abc.Instrument):
    """The tasks and processes of one run of a scenario."""

    def __init__(self) -> None:
        self.on_asyncio = sniffio.current_async_library() == "asyncio"
        self.processes: list[subprocess.Popen[Any]] = []
        self.trio_tasks: dict[trio.lowlevel.Task, _TrioTask] = {}
        self._driven: dict[Coroutine[Any, Any, Any], Any] = {}  # the task of each

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_wrapping_for(self))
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

    @contextmanager
    def driving(self, coroutine: Coroutine[Any, Any, Any]) -> Iterator[None]:
        """Note a coroutine that this task runs by hand, so that its chain of awaits does not lead into it."""
        self._driven[coroutine] = self.current_task()
        try:
            yield
        finally:
            del self._driven[coroutine]

    def current_task(self) -> Any:
        return asyncio.current_task() if self.on_asyncio else trio.lowlevel.current_task()

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        if _owner.get() is self:
            self.trio_tasks[task] = _TrioTask()

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        self.trio_tasks.pop(task, None)

    def tasks(self) -> list[Any]:
        if self.on_asyncio:
            return [task for task in asyncio.all_tasks() if _context_of(task).get(_owner) is self]
        return list(self.trio_tasks)

    def frames_of(self, task: Any) -> list[FrameType]:
        own = task.get_coro() if self.on_asyncio else task.coro
        driven = [coroutine for coroutine, driver in self._driven.items() if driver is task]
        return [frame for coroutine in (own, *driven) for frame in waiting_frames(coroutine)]

    async def clear(self) -> list[str]:
        """End whatever is left, and describe it."""
        for _ in range(_SETTLING_TURNS):
            if self.tasks():
                await anyio.lowlevel.checkpoint()
        tasks = self.tasks()
        found = [f"The task {_name(task)!r} was left running.{show(self.frames_of(task))}" for task in tasks]
        for task in tasks:
            (_handle_of(task) if self.on_asyncio else self.trio_tasks[task].whole).cancel()
        if tasks:
            deadline = time.monotonic() + _GIVING_UP
            await self.force(until=lambda: not self.tasks() or time.monotonic() > deadline)
        for process in self.processes:
            if process.returncode is None and await in_thread(partial(_kill_if_running, process)):
                program = process.args[0] if isinstance(process.args, list | tuple) else "a shell command"
                found.append(f"The child process {process.pid} ({program!s}) was left running.")
        return found

    async def force(self, *, until: Callable[[], bool]) -> None:
        """End cancelled tasks that go on: those in handlers and plans, and after a while all the others."""
        began = time.monotonic()
        with breaking_loops() as break_loops:
            while not until():
                waited = time.monotonic() - began
                for task in set(self._driven.values()) if waited < _POLITENESS else self.tasks():
                    if waited > _CANCELLING:
                        break_loops(self.frames_of(task))
                    self._get_past_shields(task)
                await in_thread(partial(time.sleep, 0.01))  # a virtual clock stops for busy tasks

    def _get_past_shields(self, task: Any) -> None:
        if self.on_asyncio:
            task.cancel()
        elif task in self.trio_tasks:
            for scope in self.trio_tasks[task].entered:
                scope.shield = False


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


def _kill_if_running(process: "subprocess.Popen[Any]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_DYING)
        return False
    process.kill()
    process.wait()
    return True


# The wrappers. Each takes the function that it stands in for, and then that function's arguments.


def _open_process(original: Any, process: "subprocess.Popen[Any]", /, *args: Any, **kwargs: Any) -> None:
    original(process, *args, **kwargs)
    if owner := _owner.get():
        owner.processes.append(process)


def _enter_scope(original: Any, scope: trio.CancelScope, /) -> Any:
    for leftovers in _in_progress:
        if task := leftovers.trio_tasks.get(trio.lowlevel.current_task()):
            task.entered.add(scope)
    return original(scope)


def _start_in_nursery(original: Any, nursery: trio.Nursery, /, *args: Any, **kwargs: Any) -> Any:
    return _start_task(partial(original, nursery), *args, **kwargs)


def _start_task(original: Any, /, async_fn: Any, *args: Any, name: object = None, **kwargs: Any) -> Any:
    owner = _owner.get()
    if owner is None or not callable(async_fn):
        return original(async_fn, *args, name=name, **kwargs)

    def begin(*args: Any, **kwargs: Any) -> Any:
        coroutine = async_fn(*args, **kwargs)
        return _in_own_scope(coroutine, owner) if inspect.iscoroutine(coroutine) else coroutine

    return original(begin, *args, name=async_fn if name is None else name, **kwargs)


async def _in_own_scope(coroutine: Coroutine[Any, Any, Any], owner: Leftovers) -> None:
    try:
        with owner.trio_tasks.get(trio.lowlevel.current_task(), _TrioTask()).whole:
            await coroutine
    except* Forced:
        pass


_WRAPPERS: list[tuple[object, str, Callable[..., Any]]] = [
    (subprocess.Popen, "__init__", _open_process),  # which trio, asyncio and anyio use too
    (trio.CancelScope, "__enter__", _enter_scope),
    (trio.Nursery, "start_soon", _start_in_nursery),
    (trio.Nursery, "start", _start_in_nursery),
    (trio.lowlevel, "spawn_system_task", _start_task),
]
_in_progress: list[Leftovers] = []
_unwrap = ExitStack()


@contextmanager
def _wrapping_for(leftovers: Leftovers) -> Iterator[None]:
    """Keep the wrappers in place from the start of the first check in progress to the end of the last."""
    if not _in_progress:
        for holder, name, wrapper in _WRAPPERS:
            _wrap(holder, name, wrapper)
    _in_progress.append(leftovers)
    try:
        yield
    finally:
        _in_progress.remove(leftovers)
        if not _in_progress:
            _unwrap.close()


def _wrap(holder: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(holder, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(holder, name, wrapped)
    _unwrap.callback(setattr, holder, name, original)
