"""An asyncio loop in a thread of its own, since Temporal's SDK runs on nothing else."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing
from contextvars import Context
from typing import Any, TypeVar

import anyio

from ditto_trio._support.threads import thread_safe_access
from ditto_trio._support.waiting import in_thread, wait_despite_cancel

T = TypeVar("T")


@asynccontextmanager
async def loop_in_a_thread() -> AsyncIterator[asyncio.AbstractEventLoop]:
    """Run a loop for the length of a block. Leaving waits for its thread."""
    leaving = asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(leaving.wait())

    async def host() -> None:
        with anyio.CancelScope(shield=True):  # calls that are queued on the loop need it to start
            await in_thread(run, anyio.CapacityLimiter(1))

    with closing(asyncio.new_event_loop()) as loop:
        async with anyio.create_task_group() as group:
            group.start_soon(host)
            try:
                yield loop
            finally:
                loop.call_soon_threadsafe(leaving.set)


async def call_on(loop: asyncio.AbstractEventLoop, async_fn: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Await `async_fn()` on the other thread's loop. A cancellation reaches it, and waits for its end."""
    ended, (call_here, _) = anyio.Event(), thread_safe_access()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(async_fn()))
        tasks[0].add_done_callback(lambda _: call_here(ended.set))

    loop.call_soon_threadsafe(start, context=Context())  # ours would say that this is trio
    try:
        await ended.wait()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        await wait_despite_cancel(ended)
        raise
    return tasks[0].result()
