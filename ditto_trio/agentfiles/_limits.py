"""How large a file is once its subgraphs and loops are unrolled, worked out without unrolling anything."""

from dataclasses import dataclass

from ._faults import Diagnostic, Place, show
from ._model import FileGraph, LocalLoop, Node

MAX_SUBGRAPH_LEVELS = 32
MAX_LEAVES = 20_000
MAX_LOOP_EDGES = 500_000
# The TypeScript runtime has only the three above. These bound what can still multiply within them.
MAX_EDGES = 2_000_000
MAX_CALLS_AND_ROUNDS = 100_000
MAX_NESTING = 100
MAX_ID_LENGTH = 1024


@dataclass(slots=True)
class _Size:
    leaves: int = 0
    edges: int = 0
    calls_and_rounds: int = 0
    levels: int = 0  # of subgraphs
    nesting: int = 0  # of subgraphs and loops
    id_length: int = 0

    def add(self, other: "_Size") -> None:
        self.leaves += other.leaves
        self.edges += other.edges
        self.calls_and_rounds += other.calls_and_rounds
        self.levels = max(self.levels, other.levels)
        self.nesting = max(self.nesting, other.nesting)
        self.id_length = max(self.id_length, other.id_length)

    def check(self, place: Place) -> None:
        for size, limit, what in (
            (self.leaves, MAX_LEAVES, "leaves, counted over all graphs"),
            (self.edges, MAX_EDGES, "edges"),
            (self.calls_and_rounds, MAX_CALLS_AND_ROUNDS, "subgraph calls and loop rounds"),
            (self.nesting, MAX_NESTING, "levels of subgraphs and loops"),
            (self.id_length, MAX_ID_LENGTH, "characters in the path of one leaf"),
        ):
            if size > limit:
                raise _OverLimit(place, f"Unrolled, the file has more than {limit:,} {what}.")


class _OverLimit(Exception):
    def __init__(self, place: Place, message: str, code: str = "LIMIT_EXCEEDED") -> None:
        self.diagnostic = place.diagnostic(message, code)


def check_limits(graphs: dict[str, FileGraph]) -> Diagnostic | None:
    """Note subgraphs that call themselves, and give the first limit that the file is past."""
    sizes: dict[str, _Size] = {}
    calling: list[str] = []

    def of_graph(name: str, nesting: int) -> _Size:
        if name not in sizes:
            calling.append(name)
            sizes[name] = of_body(graphs[name].body, nesting)
            sizes[name].check(graphs[name].place)
            calling.pop()
        return sizes[name]

    def of_body(body: list[Node | LocalLoop], nesting: int) -> _Size:
        size = _Size()
        for item in body:
            if nesting > MAX_NESTING:  # on the way down too, or Python's own stack would overflow
                raise _OverLimit(item.place, f"Subgraphs and loops are nested more than {MAX_NESTING} deep.")
            size.add(of_node(item, nesting) if isinstance(item, Node) else of_loop(item, nesting))
        return size

    def of_node(node: Node, nesting: int) -> _Size:
        own = _Size(leaves=1, edges=len(node.depends_on), id_length=len(node.id))
        if not node.graph:
            return own
        if node.graph in calling:
            cycle = " -> ".join(map(show, [*calling[calling.index(node.graph) :], node.graph]))
            node.place["graph"].report(f"A graph cannot call itself: {cycle}.", "CYCLIC_GRAPH")
            return own
        inner = of_graph(node.graph, nesting + 1) if len(calling) <= MAX_SUBGRAPH_LEVELS else None
        if inner is None or inner.levels >= MAX_SUBGRAPH_LEVELS:
            message = f"Subgraphs are nested more than {MAX_SUBGRAPH_LEVELS} deep."
            raise _OverLimit(node.place["graph"], message, "CYCLIC_GRAPH")
        return _Size(
            leaves=inner.leaves,
            edges=own.edges + inner.edges,
            calls_and_rounds=inner.calls_and_rounds + 1,
            levels=inner.levels + 1,
            nesting=inner.nesting + 1,
            id_length=own.id_length + 1 + inner.id_length,
        )

    def of_loop(loop: LocalLoop, nesting: int) -> _Size:
        size = of_body(loop.body, nesting + 1)
        size.leaves *= loop.rounds
        size.edges *= loop.rounds
        size.calls_and_rounds = (size.calls_and_rounds + 1) * loop.rounds
        size.nesting += 1
        size.check(loop.place)
        if size.edges > MAX_LOOP_EDGES:
            raise _OverLimit(loop.place, f"Unrolled, this loop has more than {MAX_LOOP_EDGES:,} edges.")
        return size

    total = _Size()
    try:
        for name, graph in graphs.items():
            total.add(of_graph(name, 0))
            total.check(graph.place)
    except _OverLimit as limit:
        return limit.diagnostic
    return None
