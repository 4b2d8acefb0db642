"""Plans: ordinary async functions that decide which graph runs next."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from typing import Any, TypeAlias, TypeVar, TypeVarTuple, Unpack, overload

import anyio

from ditto_trio._support.nodes import InputT, OutputT, result_in
from ditto_trio._support.rules import DELAY, LIMIT, TEXT, whole
from ditto_trio.contracts import JsonValue, MisuseError, NodeType, StepTimeoutError, to_json

from ._core.call import Call
from ._core.fork import Fork, Unstored
from ._core.launch import Launcher, Pins, execute, name_of_function
from ._core.plan_state import PlanState, start_plan
from ._core.scheduler import GraphRun
from ._core.step import not_durable
from ._core.watching import Listener, report
from ._describe.graph import Graph, Results, RunInputT
from ._describe.options import PlanTerms, RunOptions
from ._describe.services import RuntimeServices
from ._describe.step_event import StepEvent
from ._durable import Asking, ForkJournal, Journal
from ._workers.registry import WorkerInfo, describe_workers

T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
Args = TypeVarTuple("Args")

_Branch: TypeAlias = Callable[["Plan"], Awaitable[T]]


class Plan:
    """The first argument of a plan's function, and of each of its branches: `async def branch(plan)`.

    A plan may catch a graph's error and go on. It cannot go on after a stop, a pause or the end of its
    budget: every later call raises that error again, and so does the plan itself.
    """

    def __init__(self, state: PlanState) -> None:
        self._own = state
        self._call = state.call

    @property
    def _state(self) -> PlanState:
        return self._own.current()

    @property
    def _journal(self) -> Journal | None:
        return self._state.journal

    @property
    def _launcher(self) -> Launcher:
        return self._state.launcher

    # Graphs

    async def run(
        self,
        graph: Graph[RunInputT],
        input: RunInputT,
        *,
        concurrency: float | None = None,
        workers: Mapping[str, str] | None = None,
        **options: Unpack[RunOptions],
    ) -> Results:
        """Run a graph. Options override the plan's, except that both signals and both records apply."""
        limit = self._state.concurrency if concurrency is None else concurrency
        pins = workers or self._pins_of(graph)
        return await self._state.spend(
            lambda: self._launcher.run(graph, input, limit, pins, options), graphs=1
        )

    @overload
    async def invoke(
        self,
        node: NodeType[InputT, OutputT],
        input: InputT | Mapping[str, Any],
        *,
        worker_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> OutputT: ...
    @overload
    async def invoke(
        self, node: str, input: object, *, worker_id: str | None = None, **options: Unpack[RunOptions]
    ) -> Any: ...
    async def invoke(
        self,
        node: NodeType[Any, Any] | str,
        input: Any,
        *,
        worker_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Call one node, as a graph of one step. Records and pins know both by the node's name."""
        if worker_id is None and self._state.pins:
            worker_id = self._state.pins.get(str(node), {}).get(str(node))
        return await self._state.spend(
            lambda: self._launcher.invoke(node, input, worker_id, options), graphs=1
        )

    async def plan(
        self,
        fn: Callable[["Plan", *Args], Awaitable[T]],
        *args: *Args,
        max_graphs: float | None = None,
        concurrency: float | None = None,
        workers: Mapping[str, Mapping[str, str]] | None = None,
        name: str | None = None,
        strict: bool = True,
        hint: object = None,
        **options: Unpack[RunOptions],
    ) -> T:
        """Run another plan inside this one. It has a budget of its own, and counts as one graph here."""
        terms = PlanTerms(max_graphs, concurrency, workers, name, strict, hint)
        return await self._state.spend(
            lambda: run_plan(self._launcher, self._state, fn, args, terms, options)
        )

    async def cleanup(self, graph: Graph[RunInputT], input: RunInputT, *, timeout: float) -> Results:
        """Run a graph even after a stop, a cancellation or the close deadline, outside the budget.

        After `timeout` seconds its steps are cancelled, with no grace, and `StepTimeoutError` is raised.
        A checkpoint stores it like any graph, unless a stop, a cancellation or a pause has led to it.
        """
        self._state.check_running()
        pins, limit = self._pins_of(graph), self._launcher.limit(self._state.concurrency)
        self._launcher.check(graph, pins)
        diverted = self._state.outermost.diverted

        def main(call: Call, journal: Journal | None) -> Awaitable[Results]:
            call.graceless, call.hidden_deadline = True, math.inf
            journal = journal and journal.for_cleanup(diverted=diverted)
            return execute(GraphRun(call, graph, input, pins), limit, journal)

        with anyio.move_on_after(DELAY.check("timeout", timeout), shield=True):
            return await self._launcher.launch("cleanup", graph.id, (), {}, main)
        raise StepTimeoutError(f"The cleanup {graph.id!r} was cancelled after its timeout of {timeout:g} s.")

    def _pins_of(self, graph: Graph[Any]) -> Pins | None:
        return self._state.pins.get(getattr(graph, "id", ""))

    # Branches

    @overload
    async def gather(self, a: _Branch[A], b: _Branch[B], /) -> tuple[A, B]: ...
    @overload
    async def gather(self, a: _Branch[A], b: _Branch[B], c: _Branch[C], /) -> tuple[A, B, C]: ...
    @overload
    async def gather(
        self, a: _Branch[A], b: _Branch[B], c: _Branch[C], d: _Branch[D], /
    ) -> tuple[A, B, C, D]: ...
    @overload
    async def gather(self, *branches: _Branch[T]) -> tuple[T, ...]: ...
    async def gather(self, *branches: _Branch[Any]) -> tuple[Any, ...]:
        """Run branches side by side, and give all results. An error is raised once the rest have ended."""
        return tuple(await self._fork("gather", branches, len(branches)))

    async def map(
        self, fn: Callable[["Plan", A], Awaitable[T]], items: Iterable[A], concurrency: float | None = None
    ) -> list[T]:
        """As `gather`, of `fn(plan, item)` for each item, with at most `concurrency` branches at a time."""
        name_of_function(fn, "map")
        if isinstance(items, Set) and not isinstance(items, type({}.keys()) | type({}.items())):
            raise MisuseError("map takes no set, whose order differs between processes. Pass sorted(items).")
        listed = list(items)
        branches = [lambda plan, item=item: fn(plan, item) for item in listed]
        limit = math.inf if concurrency is None else LIMIT.check("concurrency", concurrency)
        return await self._fork("map", branches, listed, limit=limit)

    async def race(self, *branches: _Branch[T]) -> T:
        """Give the first success, once the others are cancelled. If all fail, raise the first error.

        A failed `NodeResult` is no success, and counts as the error that its `unwrap` raises.
        """
        if not branches:
            raise MisuseError("race needs at least one branch.")
        winners: list[T] = await self._fork("race", branches, len(branches), winners=1)
        return winners[0]

    async def first(self, count: int, *branches: _Branch[T]) -> list[T]:
        """As `race`, for the first `count` successes, in the order they came."""
        whole(1, max(len(branches), 1)).check("The count of first", count)
        if not branches:
            raise MisuseError("first needs at least as many branches as its count.")
        return await self._fork("first", branches, [count, len(branches)], winners=count)

    async def timeout(self, seconds: float, branch: _Branch[T]) -> T:
        """Give a branch's result, or cancel it and raise `StepTimeoutError`. A resume keeps the deadline."""
        winners: list[T] = await self._fork(
            "timeout", [branch], None, winners=1, seconds=DELAY.check("seconds", seconds)
        )
        return winners[0]

    async def _fork(
        self,
        method: str,
        branches: "list[Any] | tuple[Any, ...]",
        given: object,
        *,
        winners: int | None = None,
        limit: float = math.inf,
        seconds: float = math.inf,
    ) -> list[Any]:
        for branch in branches:
            name_of_function(branch, method)

        def run_branch(index: int, journal: Journal | None) -> Awaitable[Any]:
            state = self._state.branch(journal)
            branch = branches[index]
            return state.run(_raising(branch) if method in ("race", "first") else branch, Plan(state))

        def too_late() -> StepTimeoutError:
            return StepTimeoutError(f"A branch of {self._call.name!r} was cancelled after {seconds:g} s.")

        def run(journal: ForkJournal) -> Awaitable[list[Any]]:
            grace = self._call.options.error_grace
            return Fork(run_branch, len(branches), winners, limit, grace, journal).run(too_late)

        if (stored := self._journal) is None:
            return await self._state.spend(lambda: run(Unstored(seconds)))
        return await self._state.spend(
            lambda: stored.fork(method, given, run, winners=winners, seconds=seconds)
        )

    # Waiting

    async def sleep(self, seconds: float) -> None:
        """Wait, until a stop at most. A resume waits only for what is left."""
        DELAY.check("seconds", seconds)

        async def wait() -> None:
            if self._journal is not None:
                return await self._journal.sleep(seconds)
            with self._state.stoppable():
                await anyio.sleep(seconds)

        await self._state.spend(wait)

    async def receive(self, topic: str, type: Any = Any, timeout: float | None = None) -> Any:
        """Give the next value that `Checkpoint.send` has stored for `topic`, as a `type`. See `ask`."""
        TEXT.check("topic", topic)
        DELAY.check("timeout", timeout or 0)
        if (journal := self._journal) is None:
            raise not_durable(f"The plan {self._call.name!r} called receive")
        return await self._state.spend(lambda: journal.receive(topic, type, timeout))

    async def ask(self, question: JsonValue, *, type: Any = Any, timeout: float | None = None) -> Any:
        """Give a person's answer, as a `type`. The durable run pauses once all its branches wait.

        `timeout` seconds after it first began to wait, this raises a `StepTimeoutError` (`WAIT_TIMEOUT`).
        """
        asked = asking(question, type, timeout)
        if (journal := self._journal) is not None:
            return await self._state.spend(lambda: journal.ask(asked))
        if self._call.within is None:
            raise not_durable(f"The plan {self._call.name!r} asked a question")
        return self._call.within.ask(asked)

    # For flows

    @property
    def services(self) -> RuntimeServices:
        """The runtime's configuration, sandbox and model providers."""
        return self._call.engine.services

    def workers(self) -> list[WorkerInfo]:
        """As `Runtime.workers`."""
        return describe_workers(self._call.engine)

    def node_type(self, name: str) -> NodeType[Any, Any]:
        """As `Runtime.node_type`."""
        return self._state.node_type(name)

    def listen(self, listener: Callable[[StepEvent], None]) -> None:
        """Call `listener` with each event of this plan's later graphs, but not of the plans inside it.

        It is called at once, in the step's own task, so no stop can come in between. It must not raise.
        """
        self._call.listeners += (Listener(self._call, listener),)

    async def report(self, payload: Any) -> None:
        """Send progress to the streams that watch this plan, if any. Waits while a reader is behind."""
        name = self._call.name
        await report(
            self._call,
            StepEvent(
                kind="report",
                graph_id=name,
                run_id="",
                step_id="",
                node="",
                status="running",
                payload=payload,
            ),
        )

    @property
    def key(self) -> str | None:
        """Names this plan in its durable run: the same on every resume. `None` without a checkpoint."""
        return None if self._journal is None else self._journal.key

    def remember(self, name: str, value: JsonValue) -> None:
        """Store a note for later resumes, before any later step runs. Without a checkpoint, do nothing."""
        if self._journal is not None:
            self._journal.remember(name, to_json(value))

    def recall(self, name: str, default: Any = None) -> Any:
        """Give the latest note of this name that this plan has stored, in this call or an earlier one."""
        return default if self._journal is None else self._journal.recall(name, default)


def _raising(branch: _Branch[T]) -> _Branch[T]:
    """Keep a branch from winning with a failed result."""

    async def checked(plan: Plan) -> T:
        output = await branch(plan)
        if (result := result_in(output)) is not None:
            result.unwrap()
        return output

    return checked


def asking(question: JsonValue, type: Any, timeout: float | None) -> Asking:
    DELAY.check("timeout", timeout or 0)
    return Asking(to_json(question), type, timeout)


def run_plan(
    launcher: Launcher,
    outer: PlanState | None,
    fn: Callable[..., Awaitable[T]],
    args: tuple[Any, ...],
    terms: PlanTerms,
    options: RunOptions,
) -> Awaitable[T]:
    name = name_of_function(fn, "plan")
    return start_plan(
        launcher, outer, name, args, terms, options, lambda state: state.run(fn, Plan(state), *args)
    )
