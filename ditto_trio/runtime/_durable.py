"""All that the runtime and `ditto_trio.checkpoints` see of each other.

The first half is what the runtime shows. The second is what a `Checkpoint` implements.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from ditto_trio.contracts import JsonValue, NodeType

from ._describe.graph import Graph, Results
from ._records.record import StepStatus

T = TypeVar("T")


def step_key(run_key: str, step_id: str) -> str:
    """Give a step's idempotency key. Checkpoints store steps under it, so it is part of their format."""
    import hashlib  # slow to load, and many programs never ask for a key

    return hashlib.sha256(f"{run_key}/{step_id}".encode(errors="backslashreplace")).hexdigest()[:32]


class Asking(NamedTuple):
    """A question, with the type of its answer and the seconds to wait for one."""

    content: JsonValue
    type: Any
    timeout: float | None


class DurableStep(Protocol):
    """A step whose input has been bound."""

    @property
    def id(self) -> str: ...
    @property
    def node(self) -> NodeType[Any, Any]: ...
    @property
    def input(self) -> Any: ...
    @property
    def idempotent(self) -> bool: ...
    @property
    def attempts(self) -> int: ...
    @property
    def marked_unknown(self) -> bool: ...
    def describe(self) -> str: ...

    async def perform(self) -> Any:
        """Make every attempt that the step is allowed, unless its call is stopping, and give the output."""

    def ending(self, raised: BaseException) -> Literal["paused", "failed", "unknown"]:
        """Say what is certain about a step that reached a handler, and whose `perform` has raised."""

    def mark_unknown(self) -> None:
        """Have the record say that the step may have had its effect, however it ends."""

    def pause(self) -> BaseException:
        """Give the exception that ends the step for now. Its graph goes on with the independent ones."""

    def hold(self, status: StepStatus) -> BaseException:
        """As `pause`, for a step that does not run this time and keeps the status that it had."""


class DurablePlan(Protocol):
    """A plan whose function is running."""

    @property
    def name(self) -> str: ...

    def node_type(self, name: str) -> NodeType[Any, Any]: ...

    def stoppable(self) -> AbstractContextManager[object]:
        """Surround a wait that a stop of the plan ends at once, with `RunStoppedError`."""


class Driver(Protocol):
    """The call that was given `checkpoint=`. `args` are what it is recognised by."""

    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def args(self) -> tuple[Any, ...]: ...
    @property
    def strict(self) -> bool: ...
    @property
    def hint(self) -> object: ...

    def stopping(self) -> str | None:
        """Give the reason why the whole run is stopping, if it is. A plan may stop a part by itself."""

    def cancel(self, error: Exception) -> None:
        """Cancel every step now, and end the call with `error`."""

    async def work(self, journal: "Journal") -> Any:
        """Make the call."""


class Checkpointer(Protocol):
    """What `checkpoint=` takes: a `ditto_trio.checkpoints.Checkpoint`."""

    async def __ditto_drive__(self, driver: Driver) -> Any:
        """Claim the run, await `driver.work`, and let go. Runs in a task of its own, where shields hold."""


class GraphJournal(Protocol):
    """What is stored of one run of a graph."""

    @property
    def key(self) -> str:
        """What the idempotency keys of its steps are made from: the same on every resume."""

    @property
    def withdrawn(self) -> bool:
        """Whether its branch has been given up, so that its questions need no answer."""

    async def step(self, step: DurableStep) -> Any:
        """Give a step's output: a stored one, or that of `await step.perform()`."""

    def ask(self, step: DurableStep, place: list[list[str]], asking: Asking) -> tuple[Any] | None:
        """Give the answer, or keep the question. `place` leads from the asking step out to `step`."""

    def earlier_answers(self, step: DurableStep) -> Sequence[tuple[JsonValue, JsonValue]]:
        """Give what the step has asked and been told so far, in this call or an earlier one."""

    async def wait(self) -> Collection[str]:
        """Only paused steps are left. Give the ids of those that can go on, or none once the run pauses."""

    def unfinished_error(self) -> Exception:
        """Give the error of a graph whose `wait` gave nothing."""


class Verdict(NamedTuple):
    """How a fork ended the first time, as far as that is stored."""

    winners: Sequence[int] = ()
    failed: int | None = None  # the branch whose error was raised
    started: int = 0  # how many branches had started by then
    timed_out: bool = False
    stored: int = 0  # how many branches must start for the replay to come to all their calls


class ForkJournal(Protocol):
    """What is stored of one call of `gather`, `map`, `race`, `first` or `timeout`."""

    @property
    def verdict(self) -> Verdict: ...
    @property
    def seconds_left(self) -> float: ...

    def begin(self, index: int) -> "Journal | None":
        """A branch is about to start."""

    def end(self, index: int) -> None:
        """A branch has ended, and the fork has drawn its conclusions."""

    async def catch_up(self, index: int | None) -> None:
        """Wait until the replay has come to everything stored. Nothing is decided before."""

    def win(self, index: int) -> None: ...
    def time_out(self) -> None: ...
    def fail(self, index: int) -> None: ...

    def conclude(self) -> None:
        """The fork's result or its error is certain."""

    async def drain(self) -> None:
        """Return once every branch that is left only waits."""

    def give_up(self, indexes: Collection[int]) -> None:
        """The branches that are left are about to be cancelled."""

    def diverged(self) -> Exception:
        """Give the error for branches that have all ended, and not as the verdict says."""


class Journal(Protocol):
    """What is stored of the calls of one function: a plan's, or a branch's."""

    @property
    def key(self) -> str:
        """Names the function: the same on every resume, and that of no other."""

    def begin(self, plan: DurablePlan) -> None:
        """The function starts, in the current task."""

    def returned(self) -> None:
        """The function has returned. Raises if it has left out a call that is stored."""

    def ends_run(self, error: Exception) -> bool:
        """Say whether this is an error of the whole run, which no plan may go on after."""

    def for_cleanup(self, *, diverted: bool) -> "Journal | None":
        """Give the journal of a cleanup: none if a stop or a pause led to it, as a resume goes another way.

        `diverted` says that one of those has been raised in a plan's function.
        """

    def round(self, graph: Graph[Any], number: int) -> GraphJournal:
        """A round of a loop starts."""

    async def graph(
        self,
        graph: Graph[Any],
        input: Any,
        execute: Callable[[GraphJournal], Awaitable[Results]],
        *,
        cleanup: bool,
    ) -> Results: ...

    async def plan(
        self,
        name: str,
        args: tuple[Any, ...],
        execute: Callable[["Journal"], Awaitable[T]],
        *,
        strict: bool,
        hint: object,
    ) -> T: ...

    async def fork(
        self,
        method: str,
        given: object,
        execute: Callable[[ForkJournal], Awaitable[T]],
        *,
        winners: int | None,
        seconds: float,
    ) -> T: ...

    async def sleep(self, seconds: float) -> None: ...
    async def receive(self, topic: str, type: Any, timeout: float | None) -> Any: ...
    async def ask(self, asking: Asking) -> Any: ...
    def remember(self, name: str, value: JsonValue) -> None: ...
    def recall(self, name: str, default: Any) -> Any: ...
