"""Blocking database work in a thread, which a cancellation interrupts and then waits for."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from .waiting import in_thread, run_despite_cancel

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
    began, ended = anyio.Event(), anyio.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        if ended.is_set():
            return
        began.set()
        with anyio.CancelScope(shield=True):
            try:
                results.append(await in_thread(work, limiter))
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
            if not began.is_set():  # and it never may, if asyncio has cancelled every task
                ended.set()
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
