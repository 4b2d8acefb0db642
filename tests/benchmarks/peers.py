"""The same graphs in five other runtimes, each written the fastest way that its public API allows.

There is no checkpointer, telemetry is off, concurrency limits are lifted, and no node is sent to a thread.
"""

import operator
import os
from functools import partial
from itertools import pairwise
from typing import Annotated, TypedDict

from .adapters import Adapter, Plan, nothing

os.environ.update(
    HAYSTACK_TELEMETRY_ENABLED="False",
    BURR_TELEMETRY_ENABLED="false",
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
)

LIMIT = 10_000  # above every workload, for recursion and concurrency limits


class LangGraph(Adapter):
    def _builder(self):
        from langgraph.graph import StateGraph

        class State(TypedDict):
            n: Annotated[int, operator.add]

        return StateGraph(State)

    def _add(self, g, previous, prefix, bodies):
        def wrap(body):
            async def node(state):
                await body()
                return {"n": 1}

            return node

        for i, body in enumerate(bodies):
            g.add_node(f"{prefix}{i}", wrap(body))
            if previous:
                g.add_edge(previous, f"{prefix}{i}")
            previous = f"{prefix}{i}"
        return previous

    def _plan(self, g):
        app, config = g.compile(), {"recursion_limit": LIMIT}
        return Plan(
            partial(app.ainvoke, {"n": 0}, config),
            partial(app.astream, {"n": 0}, config, stream_mode="updates"),
            app,
        )

    def chain(self, bodies):
        g = self._builder()
        self._add(g, "__start__", "n", bodies)
        return self._plan(g)

    def branches(self, chains):
        g = self._builder()
        source = self._add(g, "__start__", "source", [nothing])
        tails = [self._add(g, source, f"b{i}_", c) for i, c in enumerate(chains)]
        g.add_edge(tails, self._add(g, None, "join", [nothing]))
        return self._plan(g)

    def map(self, n, body):
        from langgraph.types import Send

        async def scatter(state):  # async: a sync router would be sent to a thread
            return [Send("work0", state) for _ in range(n)]

        g = self._builder()
        source = self._add(g, "__start__", "source", [nothing])
        self._add(g, self._add(g, None, "work", [body]), "join", [nothing])
        g.add_conditional_edges(source, scatter, ["work0"])
        return self._plan(g)

    def loop(self, n, body):
        from langgraph.types import Command

        async def node(state):
            await body()
            return Command(update={"n": 1}, goto="node" if state["n"] + 1 < n else "__end__")

        g = self._builder()
        g.add_node("node", node)
        g.add_edge("__start__", "node")
        return self._plan(g)


class PydanticGraph(Adapter):
    def _builder(self):
        from pydantic_graph import GraphBuilder

        return GraphBuilder(name="bench", input_type=int, output_type=int, auto_instrument=False)

    def _steps(self, g, prefix, bodies):
        def wrap(body):
            async def node(ctx):
                await body()
                return ctx.inputs + 1

            return node

        steps = [g.step(wrap(b), node_id=f"{prefix}{i}") for i, b in enumerate(bodies)]
        for a, b in pairwise(steps):
            g.add_edge(a, b)
        return steps

    def _plan(self, g, first, last):
        g.add_edge(g.start_node, first)
        if last is not None:
            g.add_edge(last, g.end_node)
        app = g.build()
        return Plan(partial(app.run, inputs=0), partial(app.iter, inputs=0), app)

    def _join(self, g, tails):
        from pydantic_graph import reduce_sum

        join = g.join(reduce_sum, initial=0)
        g.add(g.edge_from(*tails).to(join))
        return join

    def chain(self, bodies):
        g = self._builder()
        steps = self._steps(g, "n", bodies)
        return self._plan(g, steps[0], steps[-1])

    def branches(self, chains):
        g = self._builder()
        (source,) = self._steps(g, "source", [nothing])
        arms = [self._steps(g, f"b{i}_", c) for i, c in enumerate(chains)]
        g.add(g.edge_from(source).to(*(arm[0] for arm in arms)))
        return self._plan(g, source, self._join(g, [arm[-1] for arm in arms]))

    def map(self, n, body):
        g = self._builder()

        @g.step
        async def source(ctx):
            return list(range(n))

        (work,) = self._steps(g, "work", [body])
        g.add(g.edge_from(source).map().to(work))
        return self._plan(g, source, self._join(g, [work]))

    def loop(self, n, body):
        g = self._builder()
        (node,) = self._steps(g, "n", [body])
        again = g.match(int, matches=lambda i: i < n).to(node)
        g.add(g.edge_from(node).to(g.decision().branch(again).branch(g.match(int).to(g.end_node))))
        return self._plan(g, node, None)


class LlamaWorkflows(Adapter):
    """Steps are wired by annotations, so generated steps get theirs set explicitly."""

    def _builder(self):
        from workflows import Workflow

        return type("Bench", (Workflow,), {})

    def _event(self, name):
        from workflows.events import Event

        return type(name, (Event,), {"__annotations__": {"n": int}, "__module__": __name__})

    def _add(self, cls, name, fn, annotations):
        from workflows import step

        fn.__name__ = fn.__qualname__ = name
        fn.__annotations__ = annotations
        step(workflow=cls, num_workers=4)(fn)  # its default; more is slower

    def _steps(self, cls, accepts, prefix, bodies, last=None):
        def wrap(body, out):
            async def node(ev):
                await body()
                return out(n=ev.n + 1)

            return node

        for i, body in enumerate(bodies):
            out = last if last and i == len(bodies) - 1 else self._event(f"E_{prefix}{i}")
            self._add(cls, f"{prefix}{i}", wrap(body, out), {"ev": accepts, "return": out})
            accepts = out
        return accepts

    def _plan(self, cls):
        app = cls(timeout=None)
        app.validate()

        async def run():
            return await app.run(n=0)

        return Plan(run, partial(app.run, n=0), app)

    def chain(self, bodies):
        from workflows.events import StartEvent, StopEvent

        cls = self._builder()
        self._steps(cls, StartEvent, "n", bodies, last=StopEvent)
        return self._plan(cls)

    def branches(self, chains):
        from workflows.events import StartEvent, StopEvent

        if len(chains) > 2:
            raise NotImplementedError("wide fan-out is list[E]; see map")
        cls = self._builder()
        go = self._steps(cls, StartEvent, "source", [nothing])
        left, right = (self._steps(cls, go, f"b{i}_", c) for i, c in enumerate(chains))

        async def join(a, b):
            return StopEvent(result=a.n + b.n)

        self._add(cls, "join", join, {"a": left, "b": right, "return": StopEvent})
        return self._plan(cls)

    def map(self, n, body):
        from workflows.events import StartEvent, StopEvent

        cls, item = self._builder(), self._event("Item")

        async def source(ev):
            return [item(n=i) for i in range(n)]

        async def join(events):
            return StopEvent(result=len(events))

        self._add(cls, "source", source, {"ev": StartEvent, "return": list[item]})
        done = self._steps(cls, item, "work", [body])
        self._add(cls, "join", join, {"events": list[done], "return": StopEvent})
        return self._plan(cls)

    def loop(self, n, body):
        from workflows.events import StartEvent, StopEvent

        cls, again = self._builder(), self._event("Again")

        async def node(ev):
            await body()
            return again(n=ev.n + 1) if ev.n + 1 < n else StopEvent(result=n)

        self._add(cls, "node", node, {"ev": StartEvent | again, "return": again | StopEvent})
        return self._plan(cls)


class Haystack(Adapter):
    def __init__(self, backend=None):
        super().__init__(backend)
        from haystack import Pipeline, component
        from haystack.core.component.types import GreedyVariadic, Variadic

        @component
        class Node:
            def __init__(self, body):
                self.body = body

            @component.output_types(n=int)
            def run(self, n: int):
                raise NotImplementedError

            @component.output_types(n=int)
            async def run_async(self, n: int):
                await self.body()
                return {"n": n + 1}

        @component
        class Join:
            @component.output_types(n=int)
            def run(self, n: Variadic[int]):
                raise NotImplementedError

            @component.output_types(n=int)
            async def run_async(self, n: Variadic[int]):
                return {"n": sum(n)}

        @component
        class Merge:  # BranchJoiner, but natively async so that no thread is involved
            @component.output_types(n=int)
            def run(self, n: GreedyVariadic[int]):
                raise NotImplementedError

            @component.output_types(n=int)
            async def run_async(self, n: GreedyVariadic[int]):
                return {"n": n[0]}

        @component
        class Again:
            def __init__(self, body, limit):
                self.body, self.limit = body, limit

            @component.output_types(n=int, done=int)
            def run(self, n: int):
                raise NotImplementedError

            @component.output_types(n=int, done=int)
            async def run_async(self, n: int):
                await self.body()
                return {"n" if n + 1 < self.limit else "done": n + 1}

        self.Node, self.Join, self.Merge, self.Again = Node, Join, Merge, Again
        self._builder = partial(Pipeline, max_runs_per_component=LIMIT)

    def _add(self, p, previous, prefix, bodies):
        for i, body in enumerate(bodies):
            p.add_component(f"{prefix}{i}", self.Node(body))
            if previous:
                p.connect(f"{previous}.n", f"{prefix}{i}.n")
            previous = f"{prefix}{i}"
        return previous

    def _plan(self, p, first):
        return Plan(
            lambda: p.run_async({first: {"n": 0}}, concurrency_limit=LIMIT),
            lambda: p.run_async_generator(
                {first: {"n": 0}}, include_outputs_from=set(p.graph), concurrency_limit=LIMIT
            ),
            p,
        )

    def chain(self, bodies):
        p = self._builder()
        self._add(p, None, "n", bodies)
        return self._plan(p, "n0")

    def branches(self, chains):
        p = self._builder()
        source = self._add(p, None, "source", [nothing])
        p.add_component("join", self.Join())
        for i, bodies in enumerate(chains):
            p.connect(self._add(p, source, f"b{i}_", bodies) + ".n", "join.n")
        return self._plan(p, source)

    def loop(self, n, body):  # no self-edges: an iteration is two components
        p = self._builder()
        p.add_component("merge", self.Merge())
        p.add_component("node", self.Again(body, n))
        p.connect("merge.n", "node.n")
        p.connect("node.n", "merge.n")
        return self._plan(p, "merge")


class Burr(Adapter):
    """An Application holds one run's state, so making it (not the graph) is timed."""

    def _action(self, body):
        from burr.core import action

        @action(reads=["n"], writes=["n"])
        async def node(state):
            await body()
            return state.update(n=state["n"] + 1)

        return node

    def _graph(self, actions):
        from burr.core import GraphBuilder
        from burr.core.parallelism import RunnableGraph

        names = [f"n{i}" for i in range(len(actions))]
        builder = GraphBuilder().with_actions(**dict(zip(names, actions, strict=True)))
        graph = builder.with_transitions(*pairwise(names)).build()
        return RunnableGraph(graph, names[0], [names[-1]])

    def _plan(self, graph, entrypoint, **halt):
        from burr.core import ApplicationBuilder

        def app():
            return ApplicationBuilder().with_graph(graph).with_state(n=0).with_entrypoint(entrypoint).build()

        async def run():
            return await app().arun(**halt)

        return Plan(run, lambda: app().aiterate(**halt), app)

    def _sequence(self, actions):
        g = self._graph(actions)
        return self._plan(g.graph, g.entrypoint, halt_after=g.halt_after)

    def chain(self, bodies):
        return self._sequence([self._action(b) for b in bodies])

    def branches(self, chains):
        from burr.core.parallelism import MapActions

        graphs = [self._graph([self._action(b) for b in c]) for c in chains]

        class Parallel(MapActions):
            reads = writes = ["n"]  # noqa: RUF012

            def is_async(self):
                return True

            async def actions(self, state, inputs, context):
                for graph in graphs:
                    yield graph

            async def reduce(self, state, states):
                return state.update(n=sum([s["n"] async for s in states]))

        return self._sequence([self._action(nothing), Parallel(), self._action(nothing)])

    def loop(self, n, body):
        from burr.core import GraphBuilder, default, when

        graph = (
            GraphBuilder()
            .with_actions(node=self._action(body), end=self._action(nothing))
            .with_transitions(("node", "end", when(n=n)), ("node", "node", default))
            .build()
        )
        return self._plan(graph, "node", halt_after=["end"])


PEERS = {
    "LangGraph": LangGraph,
    "pydantic-graph": PydanticGraph,
    "Haystack": Haystack,
    "Burr": Burr,
    "LlamaIndex Workflows": LlamaWorkflows,
}
