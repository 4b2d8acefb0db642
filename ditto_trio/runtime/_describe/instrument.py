"""The interface through which tracing and metrics watch a runtime."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from .._records.record import StepRecord


class Instrument(Protocol):
    """Watches calls and steps. Its methods run on the event loop, and must not block or raise."""

    def call(self, kind: str, name: str, trace: Mapping[str, str]) -> AbstractContextManager[object]:
        """Surround a call, in the caller's task. What the call raises passes through.

        `kind` is "invoke", "run", "loop", "plan", "cleanup" or "receive". `trace` is what the remote
        caller's `trace()` gave, and is otherwise empty.
        """

    def step(self, step: StepRecord) -> AbstractContextManager[object]:
        """Surround a step, in the task that runs it. Nothing is raised: on exit, `step` is final."""

    def trace(self) -> Mapping[str, str]:
        """Give the context that a remote call made now should carry."""


def entered(managers: Iterable[AbstractContextManager[object]]) -> AbstractContextManager[object]:
    """Enter all of them, and give what leaves them again."""
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        return stack.pop_all()
