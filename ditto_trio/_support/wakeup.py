"""Telling waiting tasks to look again."""

import math
from collections import OrderedDict

import anyio


class Wakeup:
    """An event that can be used again and again. A waiter checks its own condition, in a loop.

    A `notify` with nobody waiting is not remembered. The object is true while somebody waits.
    """

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: OrderedDict[anyio.Event, None] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._waiters)

    def notify(self, count: float = math.inf) -> None:
        """Wake the `count` tasks that have waited longest, or all of them."""
        while self._waiters and count >= 1:
            self._waiters.popitem(last=False)[0].set()
            count -= 1

    async def wait(self) -> None:
        """Wait for the next `notify`."""
        event = anyio.Event()
        self._waiters[event] = None
        try:
            await event.wait()
        except BaseException:
            if event.is_set():  # this task can no longer use its turn
                self.notify(1)
            self._waiters.pop(event, None)
            raise
