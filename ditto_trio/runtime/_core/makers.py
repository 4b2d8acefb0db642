"""The three things that every call makes: a task group, a cancel scope and an event.

On trio, anyio's are wrappers of trio's own and mix freely with them, so a call saves the wrapping. On asyncio
they are anyio's, which give asyncio the level cancellation that the runtime relies on.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

import anyio
import sniffio
from anyio.abc import TaskGroup


class Makers(NamedTuple):
    group: Callable[[], AbstractAsyncContextManager[TaskGroup]]
    scope: Callable[[], anyio.CancelScope]
    event: Callable[[], anyio.Event]


def makers() -> Makers:
    if sniffio.current_async_library() != "trio":
        return Makers(anyio.create_task_group, anyio.CancelScope, anyio.Event)
    import trio

    native: Any = trio.open_nursery, trio.CancelScope, trio.Event
    return Makers(*native)
