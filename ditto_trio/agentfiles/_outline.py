"""Measuring a large file before it is checked.

Checking every field of the largest files takes over a second. Their size follows from a few fields only, so
one that is past a limit can be refused much sooner.
"""

from typing import Any

from ditto_trio.contracts import JsonValue

from ._expressions import Expression
from ._faults import Place, error_of
from ._limits import check_limits
from ._model import FileGraph, LocalLoop, Node
from ._order import order_graphs

_NO_INPUT = Expression(Place(None), ())


def refuse_if_too_large(definition: JsonValue) -> None:
    """Raise for a limit only. Whatever else is wrong is passed over, for the grammar to report."""
    top = Place(definition)["graphs"]
    names = _typed(top.value, dict)
    graphs = {name: _outline(top[name], names) for name in names}
    order_graphs(graphs.values())
    if limit := check_limits(graphs):
        raise error_of([limit])


def _outline(place: Place, graphs: dict[str, Any]) -> FileGraph:
    graph, listed = FileGraph(place, {}, None), place["nodes"]
    nodes = {
        node["id"]: Place(node, listed, index)
        for index, node in enumerate(_typed(listed.value, list))
        if isinstance(node, dict) and isinstance(node.get("id"), str)
    }
    for id, node in nodes.items():
        called = node.value["graph"] if _is_in(graphs, node.value.get("graph")) else ""
        depends_on = {each: None for each in _typed(node.value.get("dependsOn"), list) if _is_in(nodes, each)}
        graph.nodes[id] = Node(node, id, "", called, depends_on, _NO_INPUT, None)
    for index, loop in enumerate(_typed(place["loops"].value, list)):
        entry, end, rounds = map(_typed(loop, dict).get, ("entry", "end", "maxIterations"))
        if _is_in(nodes, entry) and _is_in(nodes, end) and type(rounds) is int and rounds >= 1:
            graph.loops.append(LocalLoop(Place(loop, place["loops"], index), index, entry, end, rounds, None))
    return graph


def _typed(value: object, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()


def _is_in(names: dict[str, Any], name: object) -> bool:
    return isinstance(name, str) and name in names
