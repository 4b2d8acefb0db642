"""Waits that no cancellation cuts short. asyncio's `task.cancel()` goes through an anyio shield."""

from collections.abc import Awaitable, Callable

import anyio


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


async def run_despite_cancel(async_fn: Callable[[], Awaitable[object]]) -> None:
    """Run a cleanup to its end. A native cancellation that arrives meanwhile is raised afterwards."""
    errors: list[Exception] = []

    async def run() -> None:
        with anyio.CancelScope(shield=True):
            try:
                await async_fn()
            except Exception as error:
                errors.append(error)

    # A task group waits for its child however often the parent is cancelled.
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as group:
            group.start_soon(run)
    if errors:
        raise errors[0]
