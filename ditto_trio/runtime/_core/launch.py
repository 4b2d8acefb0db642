"""Turning a request to run something into a call: checks first, then a `Call` with its scheduler."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from ditto_trio._support.nodes import as_node_type
from ditto_trio._support.rules import LIMIT
from ditto_trio.contracts import GraphError, MisuseError, NodeType, from_json

from .._describe.graph import Graph, Results, index_of
from .._describe.options import DEFAULT_OPTIONS, RunOptions
from .._describe.ports import Invocation
from .._durable import GraphJournal, Journal
from .._workers.replica import Replica
from .call import Call
from .durable_call import DurableCall
from .lifecycle import Engine
from .scheduler import GraphRun, Scheduler
from .step import StepRun

T = TypeVar("T")

Pins = Mapping[str, str]


class Launcher:
    """Starts calls for an owner: a step, a body, or nobody if the application itself calls.

    `journal` stores those calls, if the owner is a durable plan.
    """

    __slots__ = ("engine", "journal", "owner")

    def __init__(self, engine: Engine, owner: Call | StepRun | None, journal: Journal | None = None) -> None:
        self.engine = engine
        self.owner = owner
        self.journal = journal

    def launch(
        self,
        kind: str,
        name: str,
        args: tuple[Any, ...],
        given: RunOptions,
        main: Callable[[Call, Journal | None], Awaitable[T]],
        *,
        strict: bool = True,
        hint: object = None,
    ) -> Awaitable[T]:
        """Await `main` with a new call. `args` are what a checkpoint recognises the call by."""
        owner = self.owner
        if isinstance(owner, Call):
            options = owner.options.inner(given)
        elif owner is not None and ((around := owner.call.options).wait_for_worker or around.wait_while_busy):
            waits: RunOptions = {
                "wait_for_worker": around.wait_for_worker,
                "wait_while_busy": around.wait_while_busy,
            }
            options = DEFAULT_OPTIONS.inner(waits | given)
        else:
            options = DEFAULT_OPTIONS.inner(given)
        if options.checkpoint is None:
            return main(Call(self.engine, kind, name, options, owner), self.journal)
        return DurableCall(self.engine, kind, name, args, strict, hint, options, owner, main).run()

    def limit(self, concurrency: float | None) -> float:
        if concurrency is None:
            return self.engine.services.config.graph_concurrency
        return LIMIT.check("concurrency", concurrency)

    def check(self, graph: Graph[Any], pins: Pins | None) -> None:
        """Refuse what is not a graph, and pins that could never be honoured."""
        if not isinstance(graph, Graph):
            raise MisuseError(f"Expected a Graph, not {type(graph).__name__}. To call one node, use invoke.")
        for step_id, worker_id in _pairs(pins) if pins else ():
            spec = index_of(graph).by_id.get(step_id)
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
                raise MisuseError(
                    f"Here workers= is grouped by graph id: {{graph: {{{graph_id!r}: {pinned!r}}}}}."
                )
            for worker_id in pinned.values():
                if worker_id not in self.engine.router.replicas:
                    raise GraphError(f"workers= names the worker {worker_id!r}, which is not registered.")

    def run(
        self,
        graph: Graph[Any],
        input: Any,
        concurrency: float | None,
        pins: Pins | None,
        options: RunOptions,
    ) -> Awaitable[Results]:
        self.check(graph, pins)
        limit = self.limit(concurrency)
        pins = dict(pins) if pins else None

        def main(call: Call, journal: Journal | None) -> Awaitable[Results]:
            return execute(GraphRun(call, graph, input, pins), limit, journal)

        return self.launch("run", graph.id, (graph, input), options, main)

    def invoke(
        self,
        node: NodeType[Any, Any] | str,
        input: Any,
        worker_id: str | None,
        options: RunOptions,
    ) -> Awaitable[Any]:
        graph = _graph_of(node)

        async def main(call: Call, journal: Journal | None) -> Any:
            run = GraphRun(call, graph, input, None if worker_id is None else {graph.id: worker_id})
            run.single = True
            return (await execute(run, 1, journal))[graph.id]

        return self.launch("invoke", graph.id, (graph, input), options, main)

    def run_at_home(
        self, home: Replica, graph: Graph[Any], input: Any, concurrency: float | None
    ) -> Awaitable[Results]:
        self.check(graph, None)
        limit = self.limit(concurrency)
        for spec in index_of(graph).steps:
            if spec.handler is None and spec.node.name not in home.handlers:
                raise MisuseError(
                    f"ctx.run stays on worker {home.address.worker_id!r}, which has no node {spec.node} for "
                    f"step {spec.id!r}. Use ctx.invoke to reach other workers."
                )

        def main(call: Call, journal: Journal | None) -> Awaitable[Results]:
            run = GraphRun(call, graph, input, None)
            run.home = home
            return execute(run, limit, journal)

        return self.launch("run", graph.id, (), {}, main)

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
        elif node.decodes_input:
            from ditto_trio._support.unknown_keys import without_unknown_keys

            input = without_unknown_keys(node, input)

        async def main(call: Call, journal: Journal | None) -> Any:
            call.received, call.trace = invocation, invocation.trace
            call.hidden_deadline = min(call.hidden_deadline, invocation.deadline)
            run = GraphRun(call, _graph_of(node), input, {name: target.worker_id})
            run.single, run.execution = True, invocation.execution
            run.idempotency_key = invocation.idempotency_key
            try:
                return (await execute(run, 1, journal))[name]
            finally:
                invocation.in_doubt = run.in_doubt

        return self.launch("receive", name, (), options, main)


async def execute(run: GraphRun, limit: float, journal: Journal | None) -> Results:
    """Run one graph as the whole of its call."""
    call = run.call
    if journal is not None:

        def durably(stored: GraphJournal) -> Awaitable[Results]:
            call.journal = stored
            return execute(run, limit, None)

        return await journal.graph(run.graph, run.input, durably, cleanup=call.kind == "cleanup")
    if (step := call.within) is not None:
        step.nested_count += 1
        run.nested_at = step.nested_count
    await call.supervise(Scheduler(run, limit).work)
    return run.results()


def _pairs(pins: Mapping[str, T]) -> Iterable[tuple[str, T]]:
    if not isinstance(pins, Mapping):
        raise MisuseError(
            "Here workers= is a mapping that pins steps. To add workers, use Runtime(workers=)."
        )
    return pins.items()


def _graph_of(node: NodeType[Any, Any] | str) -> Graph[Any]:
    # NodeTypes are equal by name, and two of one name may differ in their types.
    if isinstance(node, NodeType):
        return _cached_graph_of(node, id(node))
    if not isinstance(node, str):
        raise MisuseError(f"invoke takes a node and then its input, not a {type(node).__name__}.")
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
        raise MisuseError(
            f"{method} takes an async function and its arguments, as in {method}(fn, x), "
            f"not a {type(fn).__name__}."
        )
    return getattr(getattr(fn, "func", fn), "__name__", method)
