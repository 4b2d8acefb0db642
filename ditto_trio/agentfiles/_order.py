"""Putting a graph's nodes in order, and working out which of them each local loop repeats."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from ._faults import show
from ._model import FileGraph, LocalLoop, Node

T = TypeVar("T")

MAX_LOOP_NESTING = 32
MAX_VISITS = 200_000


def order_graphs(graphs: Iterable[FileGraph]) -> None:
    """Fill in each graph's `body`, and the `members` and `body` of its loops, or note why that fails."""
    ranges = _Ranges()
    for graph in graphs:
        try:
            nodes = [
                graph.nodes[id] for id in _sort({id: node.depends_on for id, node in graph.nodes.items()})
            ]
        except CycleError as error:
            cycle = error.args[1]
            names = " -> ".join(map(show, cycle[:10])) + (" -> ..." if len(cycle) > 10 else "")
            place = graph.nodes[cycle[0]].place["dependsOn"]
            place.report(f'These nodes wait for each other: {names}. To repeat, use "loops".', "CYCLIC_GRAPH")
            graph.body = list(graph.nodes.values())  # so that its calls are still checked
            continue
        for node in nodes:
            follows_one = any(graph.nodes[id].may_be_skipped for id in node.depends_on)
            node.may_be_skipped = follows_one or bool(node.conditions)
        positions = {node.id: position for position, node in enumerate(nodes)}
        for loop in graph.loops:
            loop.members = ranges.between(loop, graph, positions)
        graph.body = _arrange(graph, positions, None, _nest(graph.loops)) if graph.loops else list(nodes)


def _sort(waits_for: Mapping[T, Iterable[T]]) -> list[T]:
    """Give the keys, each after all that it waits for. Most files list them so already."""
    seen: set[T] = set()
    for item, others in waits_for.items():
        if not seen.issuperset(others):
            return list(TopologicalSorter(waits_for).static_order())
        seen.add(item)
    return list(waits_for)


class _Ranges:
    """Finds the nodes on the paths from a loop's entry to its end, with one limit on the work for a file."""

    def __init__(self) -> None:
        self._visits = 0

    def between(self, loop: LocalLoop, graph: FileGraph, positions: dict[str, int]) -> list[str]:
        # Nothing that is ordered before the entry can follow from it.
        first, before_end, queue = positions[loop.entry], {loop.end}, [loop.end]
        while queue:
            depends_on = graph.nodes[queue.pop()].depends_on
            self._visits += 1 + len(depends_on)
            found = [id for id in depends_on if positions[id] >= first and id not in before_end]
            before_end.update(found)
            queue += found
        if self._visits > MAX_VISITS:
            message = f"The file's local loops span more than {MAX_VISITS:,} nodes and edges together."
            raise loop.place.error(message, "LIMIT_EXCEEDED")
        members: dict[str, None] = {}
        for id in sorted(before_end, key=positions.__getitem__):
            if id == loop.entry or any(each in members for each in graph.nodes[id].depends_on):
                members[id] = None
        if not members:
            loop.place.report(f"No path of dependencies leads from {show(loop.entry)} to {show(loop.end)}.")
        return list(members)


def _nest(loops: list[LocalLoop]) -> dict[LocalLoop | None, list[LocalLoop]]:
    """Give the loops that are directly inside each loop, and under `None` the outermost ones."""
    inside: dict[LocalLoop | None, list[LocalLoop]] = defaultdict(list)
    innermost: dict[str, LocalLoop] = {}
    depths: dict[LocalLoop | None, int] = {None: 0}
    for loop in sorted(loops, key=lambda loop: -len(loop.members)):
        around = {innermost.get(id) for id in loop.members}
        if not around:
            continue
        other = min(filter(None, around), key=lambda each: (len(each.members), each.index), default=None)
        if other and (len(around) > 1 or len(other.members) == len(loop.members)):
            advice = "Two loops share no node, or one lies strictly inside the other."
            loop.place.report(f"This loop overlaps loop {other.index}. {advice}")
            continue
        depths[loop] = depths[other] + 1
        if depths[loop] > MAX_LOOP_NESTING:
            message = f"Local loops are nested more than {MAX_LOOP_NESTING} deep in one graph."
            raise loop.place.error(message, "LIMIT_EXCEEDED")
        inside[other].append(loop)
        innermost.update(dict.fromkeys(loop.members, loop))
    return inside


def _arrange(
    graph: FileGraph,
    ids: Collection[str],
    owner: LocalLoop | None,
    inside: dict[LocalLoop | None, list[LocalLoop]],
) -> list[Node | LocalLoop]:
    """Order the nodes of a graph or a loop, with each loop inside it as one item."""
    items: dict[str, Node | LocalLoop] = {id: graph.nodes[id] for id in ids}
    for loop in inside[owner]:
        loop.body = _arrange(graph, loop.members, loop, inside)
        items.update(dict.fromkeys(loop.members, loop))
    waits_for: dict[Node | LocalLoop, list[Node | LocalLoop]] = {item: [] for item in items.values()}
    for id, item in items.items():
        waits_for[item] += [
            items[each] for each in graph.nodes[id].depends_on if items.get(each, item) is not item
        ]
    try:
        return _sort(waits_for)
    except CycleError as error:
        first, second, *_ = dict.fromkeys(item for item in error.args[1] if isinstance(item, LocalLoop))
        message = f"This loop and loop {second.index} each wait for the other to end."
        first.place.report(message, "CYCLIC_GRAPH")
        return list(waits_for)
