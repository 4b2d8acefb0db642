"""The grammar of an agent file. Reading notes each fault and goes on, so that one pass finds them all."""

import re
from collections.abc import Collection, Sequence

from ._expressions import Expression, read_path
from ._faults import ID, Place, show
from ._model import (
    INPUT,
    OUTPUT,
    Definition,
    FileGraph,
    LocalLoop,
    LoopStep,
    Node,
    OuterLoop,
    Requirement,
    Transition,
    WorkerEntry,
)

_NODE_TYPE = re.compile(rf"{ID}+(?:\.{ID}+)++")


def read_definition(top: Place) -> Definition:
    top.has_fields(["version", "id", "graphs"], ["$schema", "config", "entry", "loop", "deployment"])
    version = top["version"]
    version.expect(type(version.value) is int and version.value == 1, "version 1, the only one known here")
    top["$schema"].expect(isinstance(top["$schema"].value, str), "a string")
    id = top["id"].id()
    if top["entry"].expect(top["entry"].value == "main", '"main"') and top["loop"].given:
        top["entry"].report('A file has "entry" or "loop", not both. A loop names its own entry.')

    places = dict(top["graphs"].members())
    if isinstance(top["graphs"].value, dict) and "main" not in places:
        top["graphs"]["main"].report('Every file needs a graph named "main".', "UNKNOWN_GRAPH")
    graphs = {name: _graph(place, places) for name, place in places.items()}
    loop = _outer_loop(top["loop"], graphs) if top["loop"].given else None

    deployment = top["deployment"]
    deployment.has_fields([], ["workers", "bindings"])
    workers = _workers(deployment["workers"]) if deployment["workers"].given else None
    bindings = _bindings(deployment["bindings"], graphs, workers)
    return Definition(id, top["config"].value if top["config"].given else {}, graphs, loop, workers, bindings)


def _optional(place: Place, roots: Sequence[str], nodes: Collection[str] | None = None) -> Expression | None:
    return Expression(place, roots, nodes) if place.given else None


def _graph(place: Place, graphs: Collection[str]) -> FileGraph:
    place.has_fields(["nodes"], ["output", "conditions", "loops"])
    places = place["nodes"].items(may_be_empty=False)
    ids = {each["id"].value for each in places if isinstance(each["id"].value, str)}
    nodes: dict[str, Node] = {}
    for each in places:
        node = _node(each, ids, graphs)
        if isinstance(each["id"].value, str) and nodes.setdefault(node.id, node) is not node:
            each["id"].report(f"Another node of this graph has the id {show(node.id)}.", "DUPLICATE_NODE")
    graph = FileGraph(place, nodes, _optional(place["output"], ["input"], nodes))
    for each in place["conditions"].items():
        _add_condition(each, graph)
    for index, each in enumerate(place["loops"].items()):
        each.has_fields(["entry", "end", "maxIterations"], ["until"])
        known = [each[end].names(nodes, "node", "UNKNOWN_NODE") for end in ("entry", "end")]
        rounds, until = each["maxIterations"].count(), _optional(each["until"], ["result"])
        if all(known):
            graph.loops.append(LocalLoop(each, index, each["entry"].value, each["end"].value, rounds, until))
    return graph


def _node(place: Place, ids: Collection[str], graphs: Collection[str]) -> Node:
    kind, type, graph, require = place["kind"], "", "", None
    is_known = kind.expect(kind.value in ("node", "subgraph"), '"node" or "subgraph"')
    if kind.value == "subgraph" if is_known else place["graph"].given and not place["type"].given:
        place.has_fields(["id", "kind", "graph", "input"], ["dependsOn"])
        if place["graph"].names(graphs, "graph", "UNKNOWN_GRAPH"):
            graph = place["graph"].value
    else:
        place.has_fields(["id", "type", "input"], ["kind", "dependsOn", "require"])
        name = place["type"].value
        is_type = isinstance(name, str) and _NODE_TYPE.fullmatch(name)
        if place["type"].expect(is_type, 'a node type with a dot in it, like "CONTEXT.LOAD"'):
            type = name
        if (wanted := place["require"]).has_fields(["path", "equals"]):
            require = Requirement(wanted, read_path(wanted["path"]), wanted["equals"].value)

    depends_on: dict[str, None] = {}
    declared = set()
    for each in place["dependsOn"].items():
        if each.names(ids, "node", "UNKNOWN_NODE"):
            if each.value in depends_on:
                each.report(f"{show(each.value)} is listed twice.")
            depends_on[each.value] = None
        if isinstance(each.value, str):
            declared.add(each.value)
    input = Expression(place["input"], ["input"], declared)
    return Node(place, place["id"].id(), type, graph, depends_on, input, require)


def _add_condition(place: Place, graph: FileGraph) -> None:
    place.has_fields(["from", "to", "when"])
    when = Expression(place["when"], ["input", "result"])
    source, target = place["from"].value, place["to"].value
    source_is_known = source == INPUT or place["from"].names(graph.nodes, "node", "UNKNOWN_NODE")
    target_is_known = target == OUTPUT or place["to"].names(graph.nodes, "node", "UNKNOWN_NODE")
    if not (source_is_known and target_is_known):
        return
    if target != OUTPUT:
        node = graph.nodes[target]
        conditions = node.conditions
        is_edge = node.input.reads_input if source == INPUT else source in node.depends_on
    else:
        conditions, output = graph.output_conditions, graph.output
        if output is None:
            is_edge = source != INPUT
        else:
            is_edge = output.reads_input if source == INPUT else source in output.nodes_read
    edge = f"from {show(source)} to {show(target)}"
    if not is_edge:
        need = "read" if source == INPUT or target == OUTPUT else "depend on"
        place.report(f"There is no edge {edge}: the second does not {need} the first.", "INVALID_REFERENCE")
    elif conditions.setdefault(source, when) is not when:
        place.report(f'The edge {edge} has a condition already. Join the two with "and".')


def _outer_loop(place: Place, graphs: Collection[str]) -> OuterLoop:
    place.has_fields(["entry", "maxIterations", "state", "steps"], ["while", "output"])
    places = dict(place["steps"].members())
    place["entry"].names(places, "step", "INVALID_REFERENCE")
    return OuterLoop(
        entry=place["entry"].value,
        rounds=place["maxIterations"].count(),
        state=Expression(place["state"], ["input"]),
        steps={name: _step(each, places, graphs) for name, each in places.items()},
        condition=_optional(place["while"], ["input", "state"]),
        output=_optional(place["output"], ["input", "state", "result", "termination"]),
    )


def _step(place: Place, steps: Collection[str], graphs: Collection[str]) -> LoopStep:
    place.has_fields(["graph", "input", "transitions"], ["assign"])
    place["graph"].names(graphs, "graph", "UNKNOWN_GRAPH")
    input, roots = Expression(place["input"], ["input", "state"]), ["input", "state", "result"]
    assign = {name: Expression(each, roots) for name, each in place["assign"].members()}
    transitions = []
    places = place["transitions"].items(may_be_empty=False)
    for each in places:
        if not each.has_fields([], ["when", "next", "end"]):
            continue
        if each["next"].given == each["end"].given:
            each.report('A transition has exactly one of "next" and "end".')
        if each is places[-1] and each["when"].given:
            each["when"].report('The last transition is taken when no other is, so it has no "when".')
        elif each is not places[-1] and not each["when"].given:
            each["when"].report('Every transition but the last needs a "when".')
        each["next"].names(steps, "step", "INVALID_REFERENCE")
        transitions.append(Transition(_optional(each["when"], roots), each["next"].value, each["end"].id()))
    return LoopStep(place["graph"].value, input, assign, transitions)


def _workers(place: Place) -> dict[str, WorkerEntry]:
    workers: dict[str, WorkerEntry] = {}
    for each in place.items():
        each.has_fields(["id", "use"], ["services"])
        entry = WorkerEntry(each["id"].text(), each["use"].text(), each["services"].text() or None)
        if entry.id and workers.setdefault(entry.id, entry) is not entry:
            each["id"].report(f"Another worker has the id {show(entry.id)}.")
    return workers


def _bindings(
    place: Place, graphs: dict[str, FileGraph], workers: Collection[str] | None
) -> dict[str, dict[str, Place]]:
    bindings = {}
    for name, table in place.members(named_by_ids=False):
        if not Place(name, place, name).names(graphs, "graph", "UNKNOWN_GRAPH"):
            continue
        bindings[name] = dict(table.members(named_by_ids=False))
        for leaf, worker in bindings[name].items():
            if worker.text() and workers is not None:
                worker.names(workers, "deployed worker", "WORKER_BINDING")
            if not _is_leaf(leaf.partition("#")[0], name, graphs):
                advice = 'A leaf inside a subgraph is named like "call/leaf".'
                worker.report(f"Graph {show(name)} has no leaf {show(leaf)}. {advice}", "UNKNOWN_NODE")
    return bindings


def _is_leaf(path: str, graph: str, graphs: dict[str, FileGraph]) -> bool:
    for id in path.split("/", 100):
        if not graph or id not in graphs[graph].nodes:
            return False
        graph = graphs[graph].nodes[id].graph
    return not graph
