"""The call of a stream. Nobody awaits it, so it needs no task to wait in, and runs in the one it is given.

That task is the runtime's. Only asyncio's cancelling of all tasks can reach it from outside, and that would
reach a child task as well.
"""

import sys
from collections.abc import Awaitable, Callable

import sniffio

from .call import Call
from .failures import Unwinding
from .task import CallTask


class Left(Exception):
    """The reader left before the work had ended."""


class StreamCall(Call):
    __slots__ = ()

    def cancel(self) -> None:
        """Do what the cancellation of a caller does to another call."""
        self._caller_cancelled()

    async def _wait_for_tasks(self, main: Callable[[CallTask], Awaitable[None]]) -> None:
        self._caller = None  # a cancel scope in this task is the body's own affair
        task = CallTask(self)
        self.tasks.add(task)
        await self.run_task(main, task)
        if self.cancelled and self._interrupt is None:
            self._log_errors()
            raise Left

    def absorb(self, raised: BaseException, task: CallTask) -> Unwinding:
        if sniffio.current_async_library() == "asyncio":
            asyncio = sys.modules["asyncio"]
            if isinstance(raised, asyncio.CancelledError) and asyncio.current_task().cancelling():
                self.cancel()
        return super().absorb(raised, task)
