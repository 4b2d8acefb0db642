"""All that the cancellation kit sees of the runtime.

A runtime that is opened while `current_watcher` is set hands the application's code to that watcher to run,
instead of awaiting it itself. That is how `testing.check_cancellation` finds the places to cancel at.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from ditto_trio.contracts import NodeType

T = TypeVar("T")


class WatchedStep(Protocol):
    """One step of one graph run."""

    @property
    def path(self) -> str:
        """Its name, after those of the steps that it runs inside: `"job/a > inner/leaf"`."""

    @property
    def node(self) -> NodeType[Any, Any]:
        """The node that it calls."""

    def describe(self) -> str:
        """Name it for the start of a sentence."""


class Watcher(Protocol):
    """Runs handlers, remote calls and plans' functions. Each gives or raises what `fn(*args)` does."""

    async def run_handler(self, step: WatchedStep, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Make one attempt at a step in this process."""

    async def run_remote(self, step: WatchedStep, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Make one attempt at a step through a transport."""

    async def run_plan(self, name: str, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run the function of a plan, or of one of its branches."""

    async def before_report(self, step: WatchedStep) -> None:
        """Hear that a step is about to report progress."""


current_watcher: ContextVar[Watcher | None] = ContextVar("ditto_trio.watcher", default=None)
