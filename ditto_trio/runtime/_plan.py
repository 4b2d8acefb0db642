"""Plans: ordinary async functions that decide which graph runs next."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

import anyio

from ditto_trio._support.nodes import InputT, OutputT
from ditto_trio._support.rules import DELAY, LIMIT
from ditto_trio.contracts import (
    DittoError,
    GraphError,
    LoopLimitError,
    NodeType,
    RunStoppedError,
    StepTimeoutError,
)

from ._core.branch import current_branch
from ._core.call import STOPS, Call
from ._core.launch import Launcher, Pins, execute, name_of_function
from ._core.scheduler import GraphRun
from ._describe.graph import Graph, Results, RunInputT
from ._describe.options import RunOptions
from ._durable import PAUSE_CODES
from ._stream import Listener, StepEvent

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Plan:
    """The first argument of a plan's function. Its methods may be awaited concurrently.

    A plan may catch a graph's error and go on. It cannot go on after a stop, a pause or the end of its
    budget: every later graph raises that error again, and so does the plan itself.
    """

    def __init__(
        self,
        call: Call,
        outer: "Plan | None",
        budget: float,
        concurrency: float | None,
        pins: Mapping[str, Pins],
    ) -> None:
        self._call = call
        self._launcher = call.engine.launcher
        self._budget = budget
        self._concurrency = concurrency
        self._pins = pins
        self._spent = 0
        self._latched: DittoError | None = None
        self._returned = False
        # A pause concerns the whole durable run, so nested plans keep this state in the outermost one.
        self._root: Plan = outer._root if outer and call.options.checkpoint is None else self
        self._paused = False
        self._diverted = False  # a stop or a pause has been raised in a plan's function
        self._lineage: tuple[Plan, ...] = (self, *outer._lineage) if outer else (self,)
        self._graphs_running = 0  # those of nested plans too
        self._idle: anyio.Event | None = None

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
        limit = self._concurrency if concurrency is None else concurrency
        pins = workers or self._pins_of(graph)
        return await self._spend(
            lambda: self._launcher.run(self._call, graph, input, limit, pins, options), 1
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
        if worker_id is None and self._pins:
            worker_id = self._pins.get(str(node), {}).get(str(node))
        return await self._spend(
            lambda: self._launcher.invoke(self._call, node, input, worker_id, options), 1
        )

    async def plan(
        self,
        fn: Callable[["Plan", *Args], Awaitable[T]],
        *args: *Args,
        max_graphs: float | None = None,
        concurrency: float | None = None,
        workers: Mapping[str, Mapping[str, str]] | None = None,
        **options: Unpack[RunOptions],
    ) -> T:
        """Run another plan inside this one. It has a budget of its own, and counts as one graph here."""
        limit = self._concurrency if concurrency is None else concurrency
        pins = workers or self._pins
        return await self._spend(
            lambda: run_plan(self._launcher, self._call, self, fn, args, max_graphs, limit, pins, options), 0
        )

    async def cleanup(self, graph: Graph[RunInputT], input: RunInputT, *, timeout: float) -> Results:
        """Run a graph even after a stop, a cancellation or the close deadline, outside the budget.

        After `timeout` seconds its steps are cancelled, with no grace, and `StepTimeoutError` is raised.
        A checkpoint stores it like any graph, unless a stop, a cancellation or a pause has led to it.
        """
        self._check_running()
        pins, limit = self._pins_of(graph), self._launcher.limit(self._concurrency)
        self._launcher.check(graph, pins)
        diverted = self._root._diverted

        def main(call: Call) -> Awaitable[Results]:
            call.graceless, call.hidden_deadline = True, math.inf
            call.journal = call.journal and call.journal.for_cleanup(self._call, diverted=diverted)
            return execute(GraphRun(call, graph, input, pins), limit)

        with anyio.move_on_after(DELAY.check("timeout", timeout), shield=True):
            return await self._launcher.launch(self._call, "cleanup", graph.id, (), {}, main)
        raise StepTimeoutError(f"The cleanup {graph.id!r} was cancelled after its timeout of {timeout:g} s.")

    def _listen(self, hear: Callable[[StepEvent], None]) -> None:
        self._call.streams += (Listener(self._call, hear),)

    def _pins_of(self, graph: Graph[Any]) -> Pins | None:
        return self._pins.get(getattr(graph, "id", ""))

    def _check_running(self) -> None:
        if self._returned:
            raise GraphError(
                "This plan has returned. Await all its graphs before returning.", code="PLAN_CLOSED"
            )

    async def _spend(self, start: Callable[[], Awaitable[T]], graphs: int) -> T:
        self._check_running()
        root = self._root
        if self._latched is None and self._spent >= self._budget:
            self._latched = LoopLimitError(
                f"The plan {self._call.name!r} has run its {self._spent} graphs. Raise max_graphs."
            )
        if self._latched is None and not root._paused:
            self._spent += 1
            for plan in self._lineage:
                plan._graphs_running += graphs
            try:
                return await start()
            except RunStoppedError as error:
                if self._call.reason not in STOPS:  # only a signal of that one graph
                    raise
                self._latched, root._diverted = self._latched or error, True
            except DittoError as error:
                if not (error.code in PAUSE_CODES and self._call.journal and self._call.journal.paused):
                    raise
                root._paused = True
            finally:
                for plan in self._lineage:
                    plan._graphs_running -= graphs
                    if plan._idle is not None and not plan._graphs_running:
                        plan._idle.set()
        raise await self._latch()

    async def _latch(self) -> DittoError:
        root = self._root
        if root._paused and self._call.journal is not None and self._call.reason not in STOPS:
            await root._let_graphs_end()
            self._latched, root._diverted = self._call.journal.pause_error(), True
        elif self._latched is None:
            root._diverted = True
            self._latched = RunStoppedError(
                f"The plan {self._call.name!r} was stopped.", reason=self._call.reason or ""
            )
        # Only in the plan's own function: a handler that was handed the plan would wait for itself.
        if self._call.reason in STOPS and current_branch.get() in self._call.branches:
            try:
                await self._let_graphs_end()
            except self._call.engine.cancelled_class:
                if self._call.cancelled or not self._call.is_cut_short():
                    raise
        return self._latched

    async def _let_graphs_end(self) -> None:
        """Raising a stop or a pause sooner would make the plan's task group cancel its other graphs."""
        if self._graphs_running:
            if self._idle is None or self._idle.is_set():
                self._idle = anyio.Event()
            await self._idle.wait()

    async def _body(self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
        try:
            result = await fn(self, *args)
        except Exception as error:
            if self._latched is None or error is self._latched:
                raise
            raise self._latched from error
        finally:
            self._returned = True
            if self._latched is not None and self._latched.code in PAUSE_CODES:
                self._call.reason = self._call.reason or "paused"
        if self._latched is not None:
            raise self._latched
        return result


async def run_plan(
    launcher: Launcher,
    owner: Call | None,
    outer: Plan | None,
    fn: Callable[..., Awaitable[T]],
    args: tuple[Any, ...],
    max_graphs: float | None,
    concurrency: float | None,
    pins: Mapping[str, Pins],
    options: RunOptions,
) -> T:
    name = name_of_function(fn, "plan")
    budget = launcher.engine.services.config.loop_max_iterations if max_graphs is None else max_graphs
    LIMIT.check("max_graphs", budget)
    launcher.limit(concurrency)
    launcher.check_workers(pins)

    def main(call: Call) -> Awaitable[T]:
        if outer is not None and call.journal is not None and call.options.checkpoint is None:
            call.journal = call.journal.nested(name, args)
        plan = Plan(call, outer, budget, concurrency, pins)
        return call.run_body(lambda: plan._body(fn, args))

    return await launcher.launch(owner, "plan", name, args, options, main)
