"""The three things that every call makes: a task group, a cancel scope and an event.

On trio it uses trio's own, which are quicker than anyio's and mix freely with them. On asyncio it uses
anyio's, which repeat a cancellation at every `await`, as the runtime needs.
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
