"""Turning a request to run something into a call: checks first, then a `Call` with its scheduler."""

import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from ditto_trio._support.nodes import as_node_type
from ditto_trio._support.rules import LIMIT
from ditto_trio.contracts import GraphError, NodeType, from_json

from .._describe.graph import Graph, Results
from .._describe.options import DEFAULT_OPTIONS, RunOptions
from .._describe.ports import Invocation
from .._durable import Journal
from .call import Call
from .lifecycle import Engine
from .scheduler import GraphRun, Scheduler
from .step import StepRun

T = TypeVar("T")

Pins = Mapping[str, str]


class Launcher:
    """Starts calls for an owner: a step, a body, or nobody if the application itself calls."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def launch(
        self,
        owner: Call | StepRun | None,
        kind: str,
        name: str,
        args: tuple[Any, ...],
        given: RunOptions,
        main: Callable[[Call], Awaitable[T]],
    ) -> Awaitable[T]:
        """Await `main` with a new call. `args` are what a checkpoint recognises the call by."""
        if owner is None:
            options = DEFAULT_OPTIONS.inner(given)
        elif isinstance(owner, Call):
            options = owner.options.inner(given)
        else:
            patience = owner.call.options.wait_for_worker
            options = DEFAULT_OPTIONS.inner({"wait_for_worker": patience} if patience else {})
        if (checkpoint := options.checkpoint) is None:
            return main(Call(self.engine, kind, name, options, owner))

        # The checkpoint is held by a body around the call, so that it is let go after the last step has
        # ended, whatever happens to the caller. The signal stays inside, as it must not cancel that body.
        holder = Call(self.engine, "durable run", name, dataclasses.replace(options, signal=None), owner)

        async def work(journal: Journal) -> T:
            call = Call(self.engine, kind, name, dataclasses.replace(options, record=None), holder)
            call.journal = journal
            try:
                return await main(call)
            finally:
                holder.adopt_reason(call)

        return holder.run_body(lambda: checkpoint._drive(holder, kind, args, work))

    def limit(self, concurrency: float | None) -> float:
        if concurrency is None:
            return self.engine.services.config.graph_concurrency
        return LIMIT.check("concurrency", concurrency)

    def check(self, graph: Graph[Any], pins: Pins | None) -> None:
        """Refuse what is not a graph, and pins that could never be honoured."""
        if not isinstance(graph, Graph):
            raise GraphError(f"Expected a Graph, not {type(graph).__name__}. To call one node, use invoke.")
        for step_id, worker_id in _pairs(pins) if pins else ():
            spec = graph._find(step_id)
            if spec is None:
                raise GraphError(f"workers= pins {step_id!r}, which is not a step of graph {graph.id!r}.")
            replica = self.engine.router.replicas.get(worker_id) if isinstance(worker_id, str) else None
            if replica is None or spec.node.name not in replica.capabilities:
                why = "is not registered" if replica is None else f"does not expose {spec.node}"
                raise GraphError(f"workers= pins step {step_id!r} to the worker {worker_id!r}, which {why}.")

    def check_workers(self, pins: Mapping[str, Pins]) -> None:
        """Refuse the pins of a loop or a plan that are wrong whichever graphs it picks."""
        for graph_id, pinned in _pairs(pins):
            if not isinstance(pinned, Mapping):
                raise GraphError(
                    f"Here workers= is grouped by graph id: {{graph: {{{graph_id!r}: {pinned!r}}}}}."
                )
            for worker_id in pinned.values():
                if worker_id not in self.engine.router.replicas:
                    raise GraphError(f"workers= names the worker {worker_id!r}, which is not registered.")

    def run(
        self,
        owner: Call | None,
        graph: Graph[Any],
        input: Any,
        concurrency: float | None,
        pins: Pins | None,
        options: RunOptions,
    ) -> Awaitable[Results]:
        self.check(graph, pins)
        limit = self.limit(concurrency)
        pins = dict(pins) if pins else None
        return self.launch(
            owner,
            "run",
            graph.id,
            (graph, input),
            options,
            lambda c: execute(GraphRun(c, graph, input, pins), limit),
        )

    def invoke(
        self,
        owner: Call | StepRun | None,
        node: NodeType[Any, Any] | str,
        input: Any,
        worker_id: str | None,
        options: RunOptions,
    ) -> Awaitable[Any]:
        graph = _graph_of(node)

        async def main(call: Call) -> Any:
            run = GraphRun(call, graph, input, None if worker_id is None else {graph.id: worker_id})
            run.single = True
            return (await execute(run, 1))[graph.id]

        return self.launch(owner, "invoke", graph.id, (graph, input), options, main)

    def run_at_home(
        self, step: StepRun, graph: Graph[Any], input: Any, concurrency: float | None
    ) -> Awaitable[Results]:
        self.check(graph, None)
        limit, home = self.limit(concurrency), step.replica
        assert home is not None
        for spec in graph._index.steps:
            if spec.node.name not in home.handlers:
                raise GraphError(
                    f"ctx.run stays on worker {home.address.worker_id!r}, which has no node {spec.node} for "
                    f"step {spec.id!r}. Use ctx.invoke to reach other workers."
                )

        def main(call: Call) -> Awaitable[Results]:
            run = GraphRun(call, graph, input, None)
            run.home = home
            return execute(run, limit)

        return self.launch(step, "run", graph.id, (), {}, main)

    def receive(self, invocation: Invocation, options: RunOptions) -> Awaitable[Any]:
        name, target = invocation.node.name, invocation.target
        replica = self.engine.router.replicas.get(target.worker_id)
        if (
            replica is None
            or replica.transport
            or replica.address != target
            or name not in replica.capabilities
        ):
            raise self.engine.router.not_here(name)
        node, input = replica.capabilities[name], invocation.input
        if node.input is not Any and not node.decodes_input:
            input = from_json(node.input, input, ignore_unknown=True)

        async def main(call: Call) -> Any:
            call.forward, call.trace = invocation.report, invocation.trace
            call.hidden_deadline = min(call.hidden_deadline, invocation.deadline)
            run = GraphRun(call, _graph_of(node), input, {name: target.worker_id})
            run.single, run.execution = True, invocation.execution
            run.idempotency_key = invocation.idempotency_key
            return (await execute(run, 1))[name]

        return self.launch(None, "receive", name, (), options, main)


async def execute(run: GraphRun, limit: float) -> Results:
    """Run one graph as the whole of its call."""
    call = run.call
    if (step := call.step) is not None:
        step.nested_count += 1
        run.nested_at = step.nested_count
    elif call.journal is not None:
        return await call.journal.graph(run, functools.partial(_execute, run, limit))
    return await _execute(run, limit)


async def _execute(run: GraphRun, limit: float) -> Results:
    await run.call.supervise(Scheduler(run, limit).work)
    return run.results()


def _pairs(pins: Mapping[str, T]) -> Iterable[tuple[str, T]]:
    if not isinstance(pins, Mapping):
        raise GraphError("Here workers= is a mapping that pins steps. To add workers, use Runtime(workers=).")
    return pins.items()


def _graph_of(node: NodeType[Any, Any] | str) -> Graph[Any]:
    # NodeTypes are equal by name, and two of one name may differ in their types.
    if isinstance(node, NodeType):
        return _cached_graph_of(node, id(node))
    if not isinstance(node, str):
        raise GraphError(f"invoke takes a node and then its input, not a {type(node).__name__}.")
    return _cached_graph_of(node, 0)


@functools.lru_cache(maxsize=1024)
def _cached_graph_of(node: NodeType[Any, Any] | str, identity: int) -> Graph[Any]:
    node = as_node_type(node)
    return Graph[Any](node.name).node(node.name, node, [], lambda input, _: input)


def name_of_function(fn: object, method: str) -> str:
    """Give the name that records and errors know the function of a plan or a stream by, or refuse it."""
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()  # spares the caller a second complaint, that it was never awaited
        raise GraphError(
            f"{method} takes an async function and its arguments, as in {method}(fn, x), "
            f"not a {type(fn).__name__}."
        )
    return getattr(getattr(fn, "func", fn), "__name__", method)
