"""Context managers whose background tasks must outlive a cancellation of the block that uses them."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import anyio
import sniffio

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_protected: set[object] = set()  # trio marks a function's code, so once is enough


@asynccontextmanager
async def kept(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave `manager` in a shielded task of its own. Only entering it can be cancelled.

    The manager never sees the block's exception, so its nurseries cannot wrap that in a group. If it fails
    meanwhile, the block is cancelled and gets its error.
    """
    entered, leaving, scope = anyio.Event(), anyio.Event(), anyio.CancelScope(shield=True)
    block = anyio.CancelScope()
    values: list[T] = []
    errors: list[BaseException] = []

    async def hold() -> None:
        try:
            with scope:
                async with manager as value:
                    values.append(value)
                    entered.set()
                    await leaving.wait()
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
            errors.append(error)
            block.cancel()
        finally:
            entered.set()

    group = await anyio.create_task_group().__aenter__()
    try:
        group.start_soon(hold)
        await entered.wait()
        if values:
            with block:
                yield values[0]
    finally:
        leaving.set()
        if not values:
            scope.cancel()
        await group.__aexit__(None, None, None)
    if errors:
        raise without_groups(errors[0])


def uninterrupted(fn: F) -> F:
    """Make trio raise Ctrl-C in the main task and not in `fn`, which the calls that then stop still need."""
    if fn.__code__ not in _protected and sniffio.current_async_library() == "trio":
        from trio.lowlevel import enable_ki_protection

        enable_ki_protection(fn)
        _protected.add(fn.__code__)
    return fn


def without_groups(error: BaseException) -> BaseException:
    """Take a lone error out of the groups that nurseries have put it in."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
