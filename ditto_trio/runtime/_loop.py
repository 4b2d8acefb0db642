"""Repeating a graph until the state says that it is done."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ditto_trio._support.rules import LIMIT
from ditto_trio.contracts import LoopLimitError, MisuseError

from ._core.call import Call
from ._core.launch import Launcher, Pins
from ._core.scheduler import GraphRun, Scheduler
from ._describe.graph import Graph, Results
from ._describe.options import RunOptions
from ._durable import Journal

StateT = TypeVar("StateT")


# No slots: with them, a frozen dataclass cannot be called as `Loop[T](...)`.
@dataclass(frozen=True, kw_only=True)
class Loop(Generic[StateT]):
    """Each round picks a graph, binds its input, runs it, updates the state, and asks whether it is done.

    `graph` is a graph or a function from the state to one. `done` gets the updated state. All are plain
    functions. There is at least one round, and at most `max_iterations` (by default, the configured 32).
    """

    graph: Graph[Any] | Callable[[StateT], Graph[Any]]
    bind: Callable[[StateT], Any]
    update: Callable[[StateT, Results], StateT]
    done: Callable[[StateT, Results], object]
    max_iterations: float | None = None

    def __post_init__(self) -> None:
        if self.max_iterations is not None:
            LIMIT.check("max_iterations", self.max_iterations)
        for name in ("graph", "bind", "update", "done"):
            fn = getattr(self, name)
            if inspect.iscoroutinefunction(fn) or not (callable(fn) or fn is self.graph):
                raise MisuseError(f"A loop's {name} must be a plain function. For async work, use a plan.")


async def run_loop(
    launcher: Launcher,
    loop: Loop[StateT],
    state: StateT,
    concurrency: float | None,
    pins: Mapping[str, Pins],
    options: RunOptions,
) -> StateT:
    if not isinstance(loop, Loop):
        raise MisuseError(f"loop takes a Loop and then its first state, not a {type(loop).__name__}.")
    launcher.check_workers(pins)
    limit = launcher.limit(concurrency)
    most = loop.max_iterations or launcher.engine.services.config.loop_max_iterations
    fixed = loop.graph if isinstance(loop.graph, Graph) else None
    if fixed is not None and (strangers := pins.keys() - {fixed.id}):
        raise MisuseError(
            f"A loop's workers= is grouped by graph id, as in {{{fixed.id!r}: {{step: worker}}}}, "
            f"but it names {min(strangers)!r}."
        )
    rounds = 0
    stored: Journal | None = None

    def begin(call: Call) -> GraphRun:
        nonlocal rounds
        rounds += 1
        graph = loop.graph(state) if callable(loop.graph) else loop.graph
        pinned = pins.get(getattr(graph, "id", "")) if pins else None
        if pinned or fixed is None:
            launcher.check(graph, pinned)
        if stored is not None:
            call.journal = stored.round(graph, rounds)
        return GraphRun(call, graph, loop.bind(state), pinned)

    def successor(finished: GraphRun) -> GraphRun | None:
        nonlocal state
        results = finished.results()
        state = loop.update(state, results)
        if loop.done(state, results):
            return None
        if rounds >= most:
            message = f"The loop was not done after {rounds} rounds. Raise max_iterations if it needs more."
            raise LoopLimitError(message, state=state)
        return finished if finished.call.stopping() else begin(finished.call)

    async def main(call: Call, journal: Journal | None) -> StateT:
        nonlocal stored
        stored = journal
        await call.supervise(lambda task: Scheduler(begin(call), limit, successor).work(task))
        return state

    return await launcher.launch("loop", fixed.id if fixed else "loop", (loop, state), options, main)
