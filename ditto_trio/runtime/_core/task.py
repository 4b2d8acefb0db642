"""The tasks of a call, and how each is cancelled."""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from .call import Call
    from .lifecycle import Engine
    from .step import StepRun


class CallTask:
    """One task of a call. It runs steps one after another, or a body such as a plan's function.

    While `busy` it is in a handler or a body, and has a right to its grace. Otherwise it is only waiting to
    start something, and any halt cancels it at once.
    """

    __slots__ = ("began", "busy", "call", "cancel_at", "ended", "grace", "scope", "step")

    def __init__(self, call: "Call") -> None:
        self.call = call
        self.scope = call.engine.make.scope()
        self.cancel_at = math.inf  # the scope's deadline again, because threads cannot read a scope
        self.busy = False
        self.grace: float | None = None  # that of the step in progress, if it has its own
        self.step: StepRun | None = None
        self.began = self.ended = False

    def cancel_after(self, grace: float) -> None:
        """Cancel this task in `grace` seconds, unless it is due sooner."""
        self.cancel_at = min(self.cancel_at, anyio.current_time() + grace)
        if grace:
            self.scope.deadline = self.cancel_at
        else:
            self.scope.cancel()


current_task: ContextVar[CallTask | None] = ContextVar("ditto_trio.task", default=None)


def enclosing_tasks(engine: "Engine") -> Iterator[CallTask]:
    """Give the tasks of this runtime that the current task works for, innermost first."""
    task = current_task.get()
    while task is not None and not task.ended:
        if task.call.engine is engine:
            yield task
        task = task.call.origin
