"""The interface through which tracing and metrics watch a runtime."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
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
