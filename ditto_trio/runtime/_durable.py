"""The port behind `checkpoint=`. It sees the scheduler's own objects, so only `Checkpoint` implements it."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ditto_trio.contracts import DittoError

if TYPE_CHECKING:
    from ._core.call import Call
    from ._core.scheduler import GraphRun
    from ._core.step import StepRun
    from ._describe.graph import Results

T = TypeVar("T")

# The codes of the errors that `Journal.pause_error` gives.
PAUSE_CODES = ("RUN_PAUSED", "UNKNOWN_OUTCOME")


class Paused(BaseException):
    """Unwinds a step that cannot go on in this call. `except Exception` in a handler must not catch it."""


def step_key(run_key: str, step_id: str) -> str:
    """Give a step's idempotency key. Checkpoints store steps under it, so it is part of their format."""
    return hashlib.sha256(f"{run_key}/{step_id}".encode(errors="backslashreplace")).hexdigest()[:32]


class Journal(Protocol):
    """One open durable run."""

    @property
    def key(self) -> str:
        """Names this run, or this plan in it: the same on every resume, and that of no other."""

    @property
    def paused(self) -> bool:
        """Whether steps of this run wait for an answer, or to be settled."""

    def nested(self, name: str, args: tuple[Any, ...]) -> "Journal":
        """Give the journal of a plan that this one's plan starts."""

    def for_cleanup(self, plan: "Call", *, diverted: bool) -> "Journal | None":
        """Give the journal of a cleanup: none if a stop or a pause led to it, as a resume goes another way.

        `diverted` says that one of those has been raised in the plan.
        """

    def leave_open(self) -> None:
        """Note that this plan returns a failure as its result, so that calling again tries again."""

    async def graph(self, run: "GraphRun", execute: Callable[[], Awaitable["Results"]]) -> "Results":
        """Surround a graph that is a call of its own, in the caller's task. A loop's rounds are not."""

    async def step(self, step: "StepRun") -> Any:
        """Give a bound step's output: a stored one, or that of `await step.perform()`."""

    async def ask(self, step: "StepRun", question: Any) -> Any:
        """Give the stored answer, or store the question and call `step.pause()`."""

    def pause_error(self) -> DittoError:
        """Give the error for a call that has ended because steps paused."""


class Checkpointer(Protocol):
    """What `checkpoint=` takes: a `ditto_trio.checkpoints.Checkpoint`."""

    async def _drive(
        self, holder: "Call", kind: str, args: tuple[Any, ...], work: Callable[[Journal], Awaitable[T]]
    ) -> T:
        """Claim the run, call `work`, and let go. Runs as the body of `holder`, where shields hold."""
