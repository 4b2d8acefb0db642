"""Immutable graphs, and the results of running one.

A step can only depend on earlier steps, so a graph has no cycle and its order is a topological one.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, Unpack, overload

from ditto_trio._support.nodes import InputT, OutputT, as_node_type
from ditto_trio.contracts import GraphError, NodeType

from .step_spec import Dependency, Needs, Outputs, Step, StepOptions, StepSpec, dependencies_of

RunInputT = TypeVar("RunInputT")

_NONE_OPTIONAL: frozenset[str] = frozenset()


class Index(NamedTuple):
    """What the scheduler needs to know about a graph, worked out once."""

    steps: list[StepSpec]
    by_id: dict[str, StepSpec]
    roots: list[StepSpec]
    dependants: list[list[StepSpec]]  # by position
    need_counts: list[int]  # by position


class Graph(Generic[RunInputT]):
    """A finite set of steps and the data that flows between them. Its type is the input of a run.

    `node` and `step` give a new graph and leave this one as it is.
    """

    __slots__ = ("_by_id", "_cached_index", "_id", "_size", "_table")

    def __init__(self, id: str = "graph") -> None:
        if not isinstance(id, str) or not id.strip():
            raise GraphError(f"A graph's id must be a non-blank string, not {id!r}.")
        self._id = id
        # A graph and those built from it share these two, and each owns the first `_size` entries.
        self._table: list[StepSpec] = []
        self._by_id: dict[str, StepSpec] = {}
        self._size = 0
        self._cached_index: Index | None = None

    @property
    def id(self) -> str:
        """The name that pins, records and errors know this graph by."""
        return self._id

    @property
    def steps(self) -> Sequence[StepSpec]:
        """The steps, in the order they were added."""
        return tuple(self._table[: self._size])

    def node(
        self,
        id: str,
        node: NodeType[InputT, Any] | str,
        dependencies: Iterable[str | Needs[Any]],
        bind: Callable[[RunInputT, Mapping[str, Any]], InputT | Mapping[str, Any]],
        *,
        when: Callable[[RunInputT, Mapping[str, Any]], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> "Graph[RunInputT]":
        """Add a step that runs `node` once `dependencies` have ended.

        `bind` makes the node's input from the run's input and the outputs of those dependencies. `when` takes
        the same arguments, and a false answer skips the step.
        """
        if isinstance(dependencies, str | Needs):
            raise GraphError(f"The dependencies of step {id!r} must be a list: write [{dependencies!r}].")
        _check_plain_functions(id, bind, when)
        needs: list[Dependency] = []
        for item in dependencies:
            needs += dependencies_of(item) if isinstance(item, Needs) else [Dependency(item)]
        return self._add(id, as_node_type(node), needs, bind, when, options)

    def step(
        self,
        step: Step[InputT, Any],
        needs: Needs[*Outputs],
        bind: Callable[[RunInputT, *Outputs], InputT],
        *,
        when: Callable[[RunInputT, *Outputs], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> "Graph[RunInputT]":
        """Add a step in the typed form: `bind` takes the run's input, then each output that it `needs`."""
        if not isinstance(step, Step) or not isinstance(needs, Needs):
            raise GraphError("Graph.step takes a Step, then START or steps joined by &. For ids, use .node.")
        _check_plain_functions(step.id, bind, when)
        ids = [dependency.id for dependency in dependencies_of(needs)]
        test = _spread(when, ids) if when else None
        return self._add(step.id, step.node, dependencies_of(needs), _spread(bind, ids), test, options)

    def __repr__(self) -> str:
        return f"<Graph {self._id!r} of {self._size} steps>"

    def _find(self, id: str) -> StepSpec | None:
        spec = self._by_id.get(id)
        return spec if spec is not None and spec.position < self._size else None

    def _add(
        self,
        id: str,
        node: NodeType[Any, Any],
        dependencies: Iterable[Dependency],
        bind: Callable[[Any, Mapping[str, Any]], Any],
        when: Callable[[Any, Mapping[str, Any]], object] | None,
        options: StepOptions,
    ) -> "Graph[RunInputT]":
        if not isinstance(id, str) or not id.strip():
            raise GraphError(f"A step's id must be a non-blank string, not {id!r}.")
        if self._find(id):
            raise GraphError(f"Graph {self._id!r} already has a step {id!r}. Give each step its own id.")
        is_optional: dict[str, bool] = {}
        for dependency in dependencies:
            earlier = self._find(dependency.id)
            if earlier is None or dependency.node not in (None, earlier.node):
                raise GraphError(
                    f"Step {id!r} depends on {dependency.id!r}, which is not an earlier step of graph "
                    f"{self._id!r}. Add it first, and keep the graph that .node and .step return."
                )
            is_optional[dependency.id] = dependency.optional and is_optional.get(dependency.id, True)
        optional = frozenset(id for id, flag in is_optional.items() if flag) or _NONE_OPTIONAL
        spec = StepSpec(id, self._size, node, tuple(is_optional), optional, bind, when, **options)

        grown: Graph[RunInputT] = Graph(self._id)
        grown._size = self._size + 1
        if self._size and len(self._table) == self._size:
            self._table.append(spec)
        if self._size and self._table[self._size] is spec:
            grown._table, grown._by_id = self._table, self._by_id
            grown._by_id[id] = spec
        else:  # this graph is empty, or another has grown from it already
            grown._table = [*self._table[: self._size], spec]
            grown._by_id = {step.id: step for step in grown._table}
        return grown


def index_of(graph: Graph[Any]) -> Index:
    """Give what the scheduler needs. It is kept on the graph, where users do not see it."""
    index = graph._cached_index  # noqa: SLF001
    if index is None:
        steps = list(graph.steps)
        by_id = {spec.id: spec for spec in steps}
        dependants: list[list[StepSpec]] = [[] for _ in steps]
        for spec in steps:
            for id in spec.needs:
                dependants[by_id[id].position].append(spec)
        roots, counts = [spec for spec in steps if not spec.needs], [len(spec.needs) for spec in steps]
        index = graph._cached_index = Index(steps, by_id, roots, dependants, counts)  # noqa: SLF001
    return index


class Results(Mapping[str, Any]):
    """The outputs of a run, by step id or by `Step`. A skipped step is absent."""

    __slots__ = ("_graph", "_outputs")

    def __init__(self, graph: Graph[Any], outputs: dict[str, Any]) -> None:
        self._graph = graph
        self._outputs = outputs

    @overload
    def __getitem__(self, step: Step[Any, OutputT]) -> OutputT: ...
    @overload
    def __getitem__(self, step: str) -> Any: ...
    def __getitem__(self, step: Step[Any, Any] | str) -> Any:
        return self._outputs[step.id if isinstance(step, Step) else step]

    @overload
    def get(self, step: Step[Any, OutputT], default: None = None) -> OutputT | None: ...
    @overload
    def get(self, step: Step[Any, Any] | str, default: object = None) -> Any: ...
    def get(self, step: Step[Any, Any] | str, default: object = None) -> Any:
        """Give a step's output, or `default` if it was skipped."""
        return self._outputs.get(step.id if isinstance(step, Step) else step, default)

    def __iter__(self) -> Iterator[str]:
        # The graph's order, because the order in which steps ended varies from run to run.
        return (spec.id for spec in index_of(self._graph).steps if spec.id in self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Results({dict(self)!r})"


def _spread(fn: Callable[..., Any], ids: list[str]) -> Callable[[Any, Mapping[str, Any]], Any]:
    return lambda input, outputs: fn(input, *map(outputs.__getitem__, ids))


def _check_plain_functions(id: str, bind: object, when: object) -> None:
    for name, fn in (("bind", bind), ("when", when or bind)):
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise GraphError(
                f"The {name} of step {id!r} must be a plain function. Async work goes in a node."
            )
