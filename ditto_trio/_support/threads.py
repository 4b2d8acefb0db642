"""Reaching the event loop from other threads and from signal handlers."""

from collections.abc import Callable
from contextvars import Context
from typing import Any

import anyio.lowlevel
import sniffio


def thread_safe_access() -> tuple[Callable[[Callable[[], None]], object], Callable[[], float]]:
    """Give the running loop's "call soon" and its clock. anyio's own way blocks the caller."""
    token: Any = anyio.lowlevel.current_token().native_token
    if sniffio.current_async_library() == "trio":
        import trio

        return token.run_sync_soon, trio.lowlevel.current_clock().current_time

    # A callback runs in no task, and without one anyio cannot tell which backend it is on.
    context = Context()
    context.run(sniffio.current_async_library_cvar.set, "asyncio")
    return lambda fn: token.call_soon_threadsafe(fn, context=context), token.time
