"""One graph of a file, with its subgraphs and local loops, as one ordinary `Graph`.

A leaf becomes a step for each round. The file's own logic becomes small steps that run in this process, and
have a colon in their ids, except for the one that holds a call's value:

| Step | Gives |
|---|---|
| `CALL:input` | `{"input": ...}`. It is skipped if the call is, and everything inside with it |
| `CALL` | the subgraph's output, once all that is inside has ended |
| `LEAF:require` | true, or it fails. The leaf's dependants wait for it |
| `LEAF:ran` | true. A step that goes on without the leaf can so tell a skip from an output of null |
| `loop:N#ROUND` | true after that round, or it is skipped, and all later rounds with it |
| `loop:N` | the values of the last round that ran, by node |

Invariants:

1. A step computes only from the run's input and its dependencies' outputs. Nothing is kept beside them, so a
   resume sees what the first attempt saw, and one graph serves many runs at once.
2. Whatever waits for a call or a loop waits for one step, so edges grow with the file and not its square.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ditto_trio._support.unknown_keys import without_unknown_keys
from ditto_trio.contracts import ABSENT, ContractError, JsonValue, NodeType, from_json, to_json
from ditto_trio.runtime import Graph, WorkerContext, optional

from ._expressions import SKIPPED, Roots, follow
from ._faults import show
from ._model import INPUT, Definition, FileGraph, LocalLoop, Node, Requirement
from ._operators import Effort, equal

Outputs: TypeAlias = Mapping[str, Any]
_Bind: TypeAlias = Callable[[JsonValue, Outputs], Any]


class _Source(NamedTuple):
    """Where a node's value is found among the outputs of steps."""

    step: str
    proof: str | None = None  # a step whose output is not None if the node ran
    member: str | None = None  # the key of the value, in the output of a loop

    @property
    def steps(self) -> tuple[str, ...]:
        return (self.step, self.proof) if self.proof else (self.step,)

    def find(self, outputs: Outputs) -> Any:
        if self.proof and outputs.get(self.proof) is None:
            return SKIPPED
        found = outputs.get(self.step, SKIPPED)
        return found.get(self.member, SKIPPED) if self.member else found

    def read(self, outputs: Outputs) -> JsonValue:
        found = self.find(outputs)
        return found if found is SKIPPED else to_json(found)


class _Scope(NamedTuple):
    """Where in the unrolled graph a node is put: in which call, and in which round of each loop."""

    graph: FileGraph
    sources: dict[str, _Source]  # of the nodes so far; each round replaces those of the last
    prefix: str = ""
    suffix: str = ""
    depth: int = 0
    input: str | None = None  # the step that holds the call's input
    guard: str | None = None  # the step that is skipped if this call or round is

    def id_of(self, name: str) -> str:
        return self.prefix + name + self.suffix

    def input_in(self, run_input: JsonValue, outputs: Outputs) -> JsonValue:
        return run_input if self.input is None else outputs[self.input]["input"]

    @property
    def needs(self) -> list[str]:
        return [step for step in (self.input, self.guard) if step]


class Unrolled:
    """A graph, the leaves in it by step id, and `output`, which makes the file's value of a run's results."""

    def __init__(self, definition: Definition, name: str, types: Mapping[str, NodeType[Any, Any]]) -> None:
        self._definition = definition
        self._types = types
        self.graph: Graph[JsonValue] = Graph(name)
        self.leaves: dict[str, Node] = {}
        scope = _Scope(definition.graphs[name], {})
        self._add_body(scope.graph.body, scope, in_loop=False)
        self.output = self._output_of(scope)

    def _add_body(self, body: list[Node | LocalLoop], scope: _Scope, *, in_loop: bool) -> None:
        for item in body:
            if isinstance(item, LocalLoop):
                self._add_loop(item, scope)
            elif item.graph:
                self._add_call(item, scope)
            else:
                self._add_leaf(item, scope, in_loop=in_loop)

    def _add_logic(
        self, id: str, kind: str, needs: Iterable[Any], bind: _Bind, when: _Bind | None = None
    ) -> None:
        """Add a step whose output is what `bind` gives."""
        node = f"AGENT_FILE.{kind}"
        self.graph = self.graph.node(id, node, needs, bind, when=when, handler=_give_back, idempotent=True)

    def _entrance(self, node: Node, scope: _Scope) -> tuple[list[str], _Bind, _Bind | None]:
        """Give what a node waits for, what makes its input, and what says whether it runs."""
        sources = {id: scope.sources[id] for id in node.depends_on}
        in_loops = [source for source in sources.values() if source.member]
        config = self._definition.config

        def bind(run_input: JsonValue, outputs: Outputs) -> JsonValue:
            input = scope.input_in(run_input, outputs)
            return node.input.evaluate({"config": config, "input": input, "nodes": _reader(sources, outputs)})

        def when(run_input: JsonValue, outputs: Outputs) -> bool:
            if any(source.find(outputs) is SKIPPED for source in in_loops):
                return False
            input = scope.input_in(run_input, outputs)
            for id, condition in node.conditions.items():
                result = input if id == INPUT else sources[id].read(outputs)
                if not condition.holds({"config": config, "input": input, "result": result}):
                    return False
            return True

        needs = [*scope.needs, *(step for source in sources.values() for step in source.steps)]
        return needs, bind, when if in_loops or node.conditions else None

    def _add_leaf(self, node: Node, scope: _Scope, *, in_loop: bool) -> None:
        id, proof = scope.id_of(node.id), None
        needs, bind, when = self._entrance(node, scope)
        if (type := self._types.get(node.type)) and type.input is not Any:
            bind = _decoding(type, bind, node)
        self.graph = self.graph.node(id, node.type, needs, bind, when=when)
        self.leaves[id] = node
        if require := node.require:
            proof = f"{id}:require"
            self._add_logic(proof, "REQUIRE", [id], lambda _, outputs: _meet(require, id, outputs[id]))
        elif node.may_be_skipped and (in_loop or scope.depth):
            proof = f"{id}:ran"
            self._add_logic(proof, "RAN", [id], _true)
        scope.sources[node.id] = _Source(id, proof)

    def _add_call(self, node: Node, scope: _Scope) -> None:
        id = scope.id_of(node.id)
        start = f"{id}:input"
        needs, bind, when = self._entrance(node, scope)
        self._add_logic(start, "INPUT", needs, lambda input, outputs: {"input": bind(input, outputs)}, when)
        graph = self._definition.graphs[node.graph]
        inner = _Scope(graph, {}, f"{scope.prefix}{node.id}/", scope.suffix, scope.depth + 1, start, start)
        self._add_body(graph.body, inner, in_loop=False)
        self._add_logic(
            id, "OUTPUT", [start, *_even_if_skipped(inner.sources.values())], self._output_of(inner)
        )
        scope.sources[node.id] = _Source(id, start)

    def _add_loop(self, loop: LocalLoop, scope: _Scope) -> None:
        name = f"loop:{loop.index}"
        rounds: list[tuple[str | None, dict[str, _Source]]] = []  # the step that begins each, and its nodes
        again = None
        for number in range(loop.rounds):
            is_last = number == loop.rounds - 1
            suffix = scope.suffix if is_last else f"#{scope.depth}.{loop.index}.{number}{scope.suffix}"
            round = scope._replace(suffix=suffix, guard=again or scope.guard)
            self._add_body(loop.body, round, in_loop=True)
            rounds.append((again, {id: scope.sources[id] for id in loop.members}))
            if not is_last:
                # Every other member comes before the end, so the round is over when that is.
                again, end = round.id_of(name), scope.sources[loop.end]
                needs = [*round.needs, *_even_if_skipped([end])]
                self._add_logic(again, "REPEAT", needs, _true, self._goes_on(loop, end))

        def last_values(_: JsonValue, outputs: Outputs) -> JsonValue:
            sources = next(sources for start, sources in reversed(rounds) if not start or outputs[start])
            values = {id: source.read(outputs) for id, source in sources.items()}
            return {id: value for id, value in values.items() if value is not SKIPPED}

        everything = [source for _, sources in rounds for source in sources.values()]
        everything += [_Source(start) for start, _ in rounds if start]
        self._add_logic(scope.id_of(name), "LOOP", [*scope.needs, *_even_if_skipped(everything)], last_values)
        scope.sources.update({id: _Source(scope.id_of(name), member=id) for id in loop.members})

    def _goes_on(self, loop: LocalLoop, end: _Source) -> _Bind | None:
        config, until = self._definition.config, loop.until
        if until is None:
            return None

        def goes_on(_: JsonValue, outputs: Outputs) -> bool:
            result = end.read(outputs)
            return result is SKIPPED or not until.holds({"config": config, "result": result})

        return goes_on

    def _output_of(self, scope: _Scope) -> _Bind:
        graph, config = scope.graph, self._definition.config

        def output(run_input: JsonValue, outputs: Outputs) -> JsonValue:
            input, read = scope.input_in(run_input, outputs), _reader(scope.sources, outputs)
            closed = set()
            for id, condition in graph.output_conditions.items():
                result = input if id == INPUT else read(id)
                if result is not SKIPPED and not condition.holds(
                    {"config": config, "input": input, "result": result}
                ):
                    closed.add(id)

            def nodes(id: str) -> JsonValue:
                return SKIPPED if id in closed else read(id)

            if graph.output is None:
                return {id: None if nodes(id) is SKIPPED else nodes(id) for id in graph.nodes}
            roots: Roots = {"config": config, "input": SKIPPED if INPUT in closed else input, "nodes": nodes}
            return graph.output.evaluate(roots)

        return output


def _reader(sources: dict[str, _Source], outputs: Outputs) -> Callable[[str], JsonValue]:
    return functools.cache(lambda id: sources[id].read(outputs))


def _even_if_skipped(sources: Iterable[_Source]) -> list[Any]:
    return [optional(step) for step in dict.fromkeys(step for source in sources for step in source.steps)]


def _decoding(type: NodeType[Any, Any], bind: _Bind, node: Node) -> _Bind:
    """Give a typed node its own type, without the keys that it does not know, as a remote call would."""

    def decode(run_input: JsonValue, outputs: Outputs) -> Any:
        data = bind(run_input, outputs)
        if type.decodes_input:  # it refuses other faults in its own way, often with a failed result
            return without_unknown_keys(type, data)
        try:
            return from_json(type.input, data, ignore_unknown=True)
        except ContractError as error:
            raise node.input.place.error(f"{type} cannot take this. {error}") from None

    return decode


def _meet(require: Requirement, id: str, output: Any) -> bool:
    value = to_json(output)
    found = follow(value, require.path)
    if found is not ABSENT and equal(found, require.equals, Effort()):
        return True
    path = show(".".join(require.path))
    message = f"The output of {show(id)} has {'nothing' if found is ABSENT else 'another value'} at {path}"
    message += f", where {show(require.equals)} is required."
    # The usual requirement is a status of "success", and then the node's own error is what helps.
    if isinstance(reason := follow(value, ["error", "message"]), str):
        message += f" It says: {reason}"
    raise require.place.error(message)


def _true(run_input: JsonValue, outputs: Outputs) -> bool:
    return True


async def _give_back(input: JsonValue, ctx: WorkerContext) -> JsonValue:
    return input
