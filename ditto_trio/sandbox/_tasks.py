"""Work that a cancellation asks to stop, and then waits for."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")


async def in_child_task(async_fn: Callable[[], Awaitable[T]]) -> T:
    """Await `async_fn` where its shields hold: asyncio's `task.cancel()` goes through the caller's own."""
    results: list[T] = []

    async def run() -> None:
        results.append(await async_fn())

    failure: BaseException
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(run)
    except BaseExceptionGroup as errors:
        failure = errors
    else:
        await anyio.lowlevel.checkpoint_if_cancelled()
        return results[0]
    # Also for Ctrl-C, which must not come out as a group. A cancellation wins over an error.
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    if isinstance(failure, Exception):
        await anyio.lowlevel.checkpoint_if_cancelled()
    raise failure


async def in_thread(fn: Callable[[], T]) -> T:
    """Call `fn` in a thread that is never abandoned."""
    return await in_child_task(lambda: anyio.to_thread.run_sync(fn))
