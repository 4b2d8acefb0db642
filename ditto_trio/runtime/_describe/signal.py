"""Asking calls to stop, from anywhere."""

import math
from collections.abc import Callable

from ditto_trio._support.rules import DELAY


class StopSignal:
    """Pass it as `signal=` to any number of calls. Once stopped, it stays stopped."""

    __slots__ = ("_grace", "_listeners")

    def __init__(self) -> None:
        # No lock, because a signal handler may interrupt its holder. Each use of these is one atomic step.
        self._grace: float | None = None
        self._listeners: set[Callable[[], None]] = set()

    @property
    def stopped(self) -> bool:
        """Whether `stop` has been called."""
        return self._grace is not None

    def stop(self, grace: float = math.inf) -> None:
        """Start no more steps, and cancel those that are still running after `grace` seconds.

        Safe from other threads and from signal handlers. Calling it again can only shorten the wait.
        """
        DELAY.check("grace", grace)
        self._grace = grace if self._grace is None else min(grace, self._grace)
        for listener in self._listeners.copy():
            listener()

    @property
    def grace(self) -> float | None:
        """The shortest grace that `stop` has been given, or `None` if it has not been called."""
        return self._grace

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None]:
        """Call `listener` on every later `stop`, in the thread that stops. Returns an unsubscriber."""
        self._listeners.add(listener)
        return lambda: self._listeners.discard(listener)

    def __repr__(self) -> str:
        return f"<StopSignal, {'stopped' if self.stopped else 'not stopped'}>"
