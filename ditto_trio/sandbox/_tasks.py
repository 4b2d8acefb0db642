"""Work that a cancellation asks to stop, and then waits for."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")


async def in_child_task(async_fn: Callable[[], Awaitable[T]]) -> T:
    """Await `async_fn` where its shields hold: asyncio's `task.cancel()` goes through the caller's own."""
    results: list[T] = []
    errors: list[Exception] = []

    async def run() -> None:
        try:
            results.append(await async_fn())
        except Exception as error:
            errors.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run)
    if not results:
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise errors.pop()
    return results[0]


async def in_thread(fn: Callable[[], T]) -> T:
    """Call `fn` in a thread that is never abandoned."""
    return await in_child_task(lambda: anyio.to_thread.run_sync(fn))
