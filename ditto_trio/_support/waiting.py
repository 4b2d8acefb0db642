"""Waits that no cancellation cuts short. asyncio's `task.cancel()` goes through an anyio shield."""

import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import anyio

from .threads import thread_safe_access

T = TypeVar("T")


async def wait_despite_cancel(event: anyio.Event) -> None:
    """Wait for `event`. A native cancellation that arrives meanwhile is raised afterwards."""
    cancellation: BaseException | None = None
    while not event.is_set():
        try:
            with anyio.CancelScope(shield=True):
                await event.wait()
        except anyio.get_cancelled_exc_class() as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


async def in_child_task(async_fn: Callable[[], Awaitable[T]]) -> T:
    """Await `async_fn` where its shields hold. A cancellation reaches it, waits, and wins over its error."""
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            results.append(await async_fn())
        except Exception as error:
            errors.append(error)  # raised in the group, it would replace a native cancellation

    # A task group waits for its child however often the parent is cancelled.
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(run)
    except BaseExceptionGroup as interrupts:
        errors.insert(0, first_error(interrupts))  # Ctrl-C must not come out as a group
    else:
        await anyio.lowlevel.checkpoint_if_cancelled()
    if errors:
        raise errors[0]
    return results[0]


async def in_thread(
    fn: Callable[[], T], limiter: anyio.CapacityLimiter | None = None, *, keep_result: bool = False
) -> T:
    """Call `fn` in a thread that is never abandoned: a cancellation prevents the call or waits for it.

    A cancel scope fires at the caller's next checkpoint, so the result is returned. A native cancellation
    fires only once, so it is raised. With `keep_result`, which is for a step's handler, the result is
    returned then too, provided that a cancel scope will stop the task instead.
    """
    outcome: Future[T] = Future()

    def run() -> T:
        if not outcome.set_running_or_notify_cancel():
            return outcome.result()  # raises, and nobody is waiting any more
        try:
            result = fn()
        except BaseException as error:
            outcome.set_exception(error)
            raise
        outcome.set_result(result)
        return result

    try:
        return await anyio.to_thread.run_sync(run, limiter=limiter)
    except anyio.get_cancelled_exc_class():
        if outcome.cancel():
            raise
        if not outcome.done():  # anyio has let go of the thread
            ended, (call_soon, _) = anyio.Event(), thread_safe_access()
            outcome.add_done_callback(lambda _: call_soon(ended.set))
            with suppress(anyio.get_cancelled_exc_class()):  # one cancellation is in hand already
                await wait_despite_cancel(ended)
        if keep_result and outcome.exception() is None and anyio.current_effective_deadline() == -math.inf:
            return outcome.result()
        raise


async def run_despite_cancel(async_fn: Callable[[], Awaitable[object]]) -> None:
    """Run a cleanup to its end. A native cancellation that arrives meanwhile is raised afterwards."""

    async def shielded() -> None:
        with anyio.CancelScope(shield=True):
            await async_fn()

    with anyio.CancelScope(shield=True):
        await in_child_task(shielded)


def first_error(error: BaseException) -> BaseException:
    """Give the first error inside any depth of exception groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
