"""Blocking database work in a thread, which a cancellation interrupts and then waits for."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from .waiting import run_despite_cancel

T = TypeVar("T")

# An interrupt that lands between two statements is lost, so it is repeated.
_REPEAT_INTERVAL = 0.02


class Interrupted(Exception):
    """Ends the work of a thread whose caller was cancelled. The caller gets its cancellation instead."""


class Gate:
    """Keeps interrupts inside a transaction's body, away from its COMMIT and its ROLLBACK."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = False
        self.cancelled = False

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """In the working thread: run a body, and raise if the caller was cancelled before it ended."""
        if self.cancelled:
            raise Interrupted
        self._open = True
        try:
            yield
        finally:
            with self._lock:
                self._open = False
        if self.cancelled:
            raise Interrupted

    def interrupt(self, stop_statement: Callable[[], object]) -> None:
        """In any other thread: call `stop_statement` if the body is running."""
        self.cancelled = True
        with self._lock:
            if self._open:
                stop_statement()


async def run_interruptibly(
    work: Callable[[], T], interrupt: Callable[[], Awaitable[object]], limiter: anyio.CapacityLimiter
) -> T:
    """Run `work` in a thread. On cancellation, call `interrupt` again and again until the thread has ended.

    Work that succeeds all the same has had its effect, so its result is returned, and the cancel scope
    fires at the caller's next checkpoint. A native asyncio cancellation fires only once, so it is raised.
    """
    ended = anyio.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        # In a task of its own, because a native cancellation would abandon the thread.
        with anyio.CancelScope(shield=True):
            try:
                results.append(await anyio.to_thread.run_sync(work, limiter=limiter))
            except BaseException as error:
                errors.append(error)
        ended.set()

    async def stop() -> None:
        while not ended.is_set():
            await interrupt()
            with anyio.move_on_after(_REPEAT_INTERVAL):
                await ended.wait()

    async def wait() -> None:
        try:
            await ended.wait()
        except BaseException as error:
            fires_again = (
                isinstance(error, anyio.get_cancelled_exc_class())
                and anyio.current_effective_deadline() == -math.inf
            )
            await run_despite_cancel(stop)
            if not (results and fires_again):
                errors.insert(0, error)

    try:
        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as group:
                group.start_soon(run)
                await wait()
                scope.shield = True
    except BaseExceptionGroup as wrapped:
        # Only a KeyboardInterrupt that arrives while the group closes gets here.
        raise wrapped.exceptions[0] from None
    if errors:
        raise errors[0]
    return results[0]


async def run_to_its_end(work: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
    """Run short `work` in a thread, with no task to watch it. A cancellation prevents it or waits for it."""
    turn = threading.Lock()  # whoever takes it first decides whether the work runs

    def run() -> T:
        if not turn.acquire(blocking=False):
            raise Interrupted
        try:
            return work()
        finally:
            turn.release()

    try:
        return await anyio.to_thread.run_sync(run, limiter=limiter)
    except BaseException:
        if not turn.acquire(blocking=False):  # a native asyncio cancellation has abandoned the thread
            await run_despite_cancel(lambda: anyio.to_thread.run_sync(turn.acquire, limiter=limiter))
        raise
