"""What a worker is made of, before any replica of it runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ditto_trio.contracts import NodeType

Handler: TypeAlias = Callable[[Any, Any], Awaitable[Any]]  # of the input and a WorkerContext


@dataclass(frozen=True, slots=True)
class NodeDefinition:
    """A handler, tied to its node and to the type of worker that may hold it. Made by `define_node`."""

    worker_type: str
    node: NodeType[Any, Any]
    handler: Handler


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class WorkerDefinition:
    """The recipe for a worker; each registration makes one replica of it. Made by `define_worker`."""

    type: str
    nodes: Mapping[str, NodeDefinition] = field(repr=False)
    expose: tuple[str, ...]
    concurrency: float
    config: Any = field(repr=False)
    resources: Callable[[], Any] | None = field(repr=False)
    dispose: Callable[[Any], Awaitable[object]] | None = field(repr=False)
