"""A checked agent file, and the plan that runs it."""

import hashlib
import json
import math
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ditto_trio._support.waiting import in_thread
from ditto_trio.contracts import GraphError, JsonValue, LoopLimitError, NodeType, to_json
from ditto_trio.runtime import Graph, Plan, WorkerInfo

from ._expressions import Roots
from ._faults import Place, error_of, show
from ._grammar import read_definition
from ._limits import check_limits
from ._mermaid import draw
from ._model import Definition, Node, OuterLoop, WorkerEntry
from ._operators import OBJECT
from ._order import order_graphs
from ._outline import refuse_if_too_large
from ._text import parse, read_bytes
from ._unroll import Unrolled

_QUICK_TO_CHECK = 50_000  # bytes


def load_agent_file(path: str | os.PathLike[str]) -> "AgentFile":
    """Read and check a file, or raise an `AgentFileError` with every fault that was found. It blocks."""
    return AgentFile(read_bytes(path))


class AgentFile:
    """The agent that the bytes of a file describe. It holds no resources, and runs on any runtime."""

    def __init__(self, source: bytes) -> None:
        top = parse(source)
        if len(source) > _QUICK_TO_CHECK:
            refuse_if_too_large(top.value)
        self._definition = definition = read_definition(top)
        order_graphs(definition.graphs.values())
        if limit := check_limits(definition.graphs):
            top.faults.append(limit)
        top.raise_faults()
        self._digest = hashlib.sha256(json.dumps(top.value, sort_keys=True).encode()).hexdigest()
        self._leaves = [
            node for graph in definition.graphs.values() for node in graph.nodes.values() if node.type
        ]
        self._node_names = tuple(dict.fromkeys(node.type for node in self._leaves))
        self._compiled = _Compiled(definition, [])
        self._bindings = {name: self._bindings_of(name) for name in definition.bindings}
        top.raise_faults()

    def __repr__(self) -> str:
        return f"<AgentFile {self.id!r}>"

    @property
    def id(self) -> str:
        """The file's own `id`."""
        return self._definition.id

    @property
    def node_names(self) -> tuple[str, ...]:
        """The names of the nodes that workers must provide."""
        return self._node_names

    @property
    def workers(self) -> tuple[WorkerEntry, ...] | None:
        """The entries of `deployment.workers`, or `None` if the file has no such list."""
        workers = self._definition.workers
        return None if workers is None else tuple(workers.values())

    def graph(self, name: str = "main") -> Graph[JsonValue]:
        """Give a graph with its subgraphs and local loops unrolled, to look at or to draw. It blocks."""
        return self._compiled.unrolled(self._known(name)).graph

    def render_mermaid(self) -> str:
        """Give the source of a flowchart of the file as it is written, with nothing unrolled."""
        return draw(self._definition)

    async def plan(self, plan: Plan, input: object = None, graph: str | None = None) -> JsonValue:
        """Run the agent, or only one `graph` of it. Pass this to `runtime.plan`, or make it a job."""
        if graph is not None:
            self._known(graph)
        # A plan of its own, so that the file's `maxIterations` is its only budget. A checkpoint compares the
        # arguments, so the digest keeps a changed file from resuming a run.
        return await plan.plan(
            self._run, self._digest, to_json(input), graph, name=f"file {self.id}", max_graphs=math.inf
        )

    async def _run(self, plan: Plan, digest: str, input: JsonValue, only: str | None) -> JsonValue:
        types = [plan.node_type(name) for name in self._node_names]
        if not self._compiled.suits(types):
            self._compiled = _Compiled(self._definition, types)
        compiled = self._compiled
        leaves = self._leaves if only is None else (await compiled.ready(only)).leaves.values()
        self._check_workers(plan.workers(), leaves, only)

        async def run_graph(name: str, input: JsonValue) -> JsonValue:
            unrolled = await compiled.ready(name)
            pins = {step: worker.value for step, (_, worker) in self._bindings.get(name, {}).items()}
            return unrolled.output(input, await plan.run(unrolled.graph, input, workers=pins))

        if only is not None or self._definition.loop is None:
            return await run_graph(only or "main", input)
        return await _run_loop(
            self._definition.loop, {"config": self._definition.config, "input": input}, run_graph
        )

    def _known(self, graph: str) -> str:
        if graph not in self._definition.graphs:
            raise GraphError(f"The agent file {self.id!r} has no graph {graph!r}.", code="UNKNOWN_GRAPH")
        return graph

    def _bindings_of(self, graph: str) -> dict[str, tuple[Node, Place]]:
        """Give each bound step's node and worker. A round with no binding of its own has its leaf's."""
        table, leaves = self._definition.bindings[graph], self._compiled.unrolled(graph).leaves
        for id, worker in table.items():
            if id not in leaves:
                worker.report(f"No loop of graph {show(graph)} has the round {show(id)}.", "UNKNOWN_NODE")
        workers = {id: table.get(id) or table.get(id.partition("#")[0]) for id in leaves}
        return {id: (leaves[id], worker) for id, worker in workers.items() if worker}

    def _check_workers(self, workers: Iterable[WorkerInfo], leaves: Iterable[Node], only: str | None) -> None:
        """Refuse a run that would fail halfway for want of a worker."""
        able = {worker.address.worker_id: set(worker.capabilities) for worker in workers}
        provided = set().union(*able.values())
        problems = {
            node.place: f"No worker provides {node.type}." for node in leaves if node.type not in provided
        }
        for graph in self._bindings if only is None else [only]:
            for node, worker in self._bindings.get(graph, {}).values():
                if worker.value not in able:
                    problems[worker] = f"The worker {show(worker.value)} is not registered."
                elif node.type not in able[worker.value]:
                    problems[worker] = f"The worker {show(worker.value)} does not provide {node.type}."
        if problems:
            raise error_of(
                [place.diagnostic(problem, "WORKER_BINDING") for place, problem in problems.items()]
            )


class _Compiled:
    """A file's graphs for the input types that one runtime's workers declare, each made when first needed."""

    def __init__(self, definition: Definition, types: Sequence[NodeType[Any, Any]]) -> None:
        self._definition = definition
        self._types = {type.name: type for type in types}
        self._graphs: dict[str, Unrolled] = {}
        self._unrolling = threading.Lock()  # so that first runs that start together do the work once

    def suits(self, types: Sequence[NodeType[Any, Any]]) -> bool:
        return _inputs_of(types) == _inputs_of(self._types.values())

    def unrolled(self, name: str) -> Unrolled:
        with self._unrolling:
            if name not in self._graphs:
                self._graphs[name] = Unrolled(self._definition, name, self._types)
        return self._graphs[name]

    async def ready(self, name: str) -> Unrolled:
        """As `unrolled`, but off the event loop, since a graph near the limits takes seconds."""
        return self._graphs.get(name) or await in_thread(partial(self.unrolled, name))


def _inputs_of(types: Iterable[NodeType[Any, Any]]) -> list[object]:
    return [(type.name, type.input, type.decodes_input) for type in types if type.input is not Any]


async def _run_loop(
    loop: OuterLoop, roots: Roots, run_graph: Callable[[str, JsonValue], Awaitable[JsonValue]]
) -> JsonValue:
    roots = roots | {"state": loop.state.evaluate(roots, OBJECT), "result": None}
    step, reason, rounds = loop.steps[loop.entry], "completed", 0
    while loop.condition is None or loop.condition.holds(roots):
        if rounds == loop.rounds:
            message = f'The file\'s loop has not ended after {rounds} rounds, which is its "maxIterations".'
            raise LoopLimitError(message, state=roots["state"])
        rounds += 1
        roots["result"] = await run_graph(step.graph, step.input.evaluate(roots))
        roots["state"] = roots["state"] | {name: value.evaluate(roots) for name, value in step.assign.items()}
        taken = next(each for each in step.transitions if each.when is None or each.when.holds(roots))
        if taken.end:
            reason = taken.end
            break
        step = loop.steps[taken.next]
    if loop.output is None:
        return roots["state"]
    return loop.output.evaluate(roots | {"termination": {"reason": reason}})
