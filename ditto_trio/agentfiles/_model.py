"""An agent file once it has been read. Each part keeps its place, for the errors that come later."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ditto_trio.contracts import JsonValue

from ._expressions import Expression
from ._faults import Place

INPUT, OUTPUT = "@input", "@output"


class Requirement(NamedTuple):
    place: Place
    path: list[str]
    equals: JsonValue


@dataclass(slots=True, eq=False)
class Node:
    """A leaf, which has a `type`, or a call of a subgraph, which has a `graph`."""

    place: Place
    id: str
    type: str
    graph: str
    depends_on: dict[str, None]  # a set that keeps its order
    input: Expression
    require: Requirement | None
    conditions: dict[str, Expression] = field(default_factory=dict)  # by the source of their edge
    may_be_skipped: bool = False


@dataclass(slots=True, eq=False)
class LocalLoop:
    place: Place
    index: int
    entry: str
    end: str
    rounds: int
    until: Expression | None
    members: list[str] = field(default_factory=list)  # those of the loops inside it too
    body: list["Node | LocalLoop"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class FileGraph:
    """`body` holds the nodes and the outermost loops, each after all that it waits for."""

    place: Place
    nodes: dict[str, Node]
    output: Expression | None
    output_conditions: dict[str, Expression] = field(default_factory=dict)
    loops: list[LocalLoop] = field(default_factory=list)
    body: list[Node | LocalLoop] = field(default_factory=list)


class Transition(NamedTuple):
    when: Expression | None
    next: str
    end: str


class LoopStep(NamedTuple):
    graph: str
    input: Expression
    assign: dict[str, Expression]
    transitions: list[Transition]


class OuterLoop(NamedTuple):
    entry: str
    rounds: int
    state: Expression
    steps: dict[str, LoopStep]
    condition: Expression | None
    output: Expression | None


class WorkerEntry(NamedTuple):
    """One entry of `deployment.workers`: a worker's id, and the names of its definition and profile."""

    id: str
    use: str
    services: str | None


class Definition(NamedTuple):
    id: str
    config: JsonValue
    graphs: dict[str, FileGraph]
    loop: OuterLoop | None
    workers: dict[str, WorkerEntry] | None
    bindings: dict[str, dict[str, Place]]  # by graph and leaf; the place's value is a worker's id
