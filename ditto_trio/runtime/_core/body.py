"""Running a *body*: a function, such as a plan's, that makes calls of its own.

Event handlers and the work of a stream are bodies too. No call outlives the body or the handler that made it.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar, cast

import anyio

from .call import Call
from .task import CallTask

T = TypeVar("T")


class Owner(Protocol):
    """A call that runs a body, or a step whose handler makes calls."""

    nested: set[Call] | None


async def run_body(call: Call, body: Callable[[], Awaitable[T]]) -> T:
    """Run `body` as the whole of `call`, and give its result."""
    result: T | None = None

    async def main(task: CallTask) -> None:
        nonlocal result
        if call.stopping():
            return
        task.busy = True
        try:
            result = await call_body(body)
            call.complete = True
        finally:
            await reap(call)

    await call.supervise(main)
    return cast(T, result)


async def call_body(body: Callable[[], Awaitable[T]]) -> T:
    """Await the application's code. This is a function so that `_interrupts.py` can let Ctrl-C into it."""
    return await body()


async def reap(owner: Owner) -> None:
    """End the calls that a handler or a body started in tasks of its own and did not wait for."""
    while owner.nested:
        call = next(iter(owner.nested))
        call.waive_graces()
        call.halt("stopped", 0)
        with anyio.CancelScope(shield=True):
            await call.done.wait()
        owner.nested.discard(call)
