"""Making worker definitions, with checks of what is passed."""

import dataclasses
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from ditto_trio._support.nodes import InputT, OutputT, as_node_type
from ditto_trio._support.rules import LIMIT
from ditto_trio.contracts import MisuseError, NodeType

from ._context import WorkerContext
from ._describe.definition import NodeDefinition, WorkerDefinition

# The keys are NodeTypes or names. Mapping is invariant in its key, so a union would refuse a dict of either.
# No type can say that each value of a dict fits its own key, which is why there is the list as well.
Nodes: TypeAlias = (
    Mapping[Any, Callable[[Any, WorkerContext], Awaitable[Any]] | NodeDefinition] | Sequence[NodeDefinition]
)


def define_node(
    worker_type: str,
    node: NodeType[InputT, OutputT] | str,
    handler: Callable[[InputT, WorkerContext], Awaitable[OutputT]],
) -> NodeDefinition:
    """Tie a handler to a node, with its types checked, for use in workers of `worker_type` only."""
    if not callable(handler):
        raise MisuseError(
            f"The handler of {node} must be an async function of (input, ctx), not {handler!r}."
        )
    if inspect.isasyncgenfunction(handler):
        raise MisuseError(
            f"The handler of {node} must not yield. Send progress with `await ctx.report(...)`."
        )
    return NodeDefinition(worker_type, as_node_type(node), handler)


def define_worker(
    type: str,
    *,
    nodes: Nodes,
    expose: Iterable[NodeType[Any, Any] | str] | None = None,
    concurrency: float | None = None,
    config: Any = None,
    resources: Callable[[], Any] | None = None,
    dispose: Callable[[Any], Awaitable[object]] | None = None,
) -> WorkerDefinition:
    """Describe a worker.

    `nodes` maps each node to an `async def handler(input, ctx)`. For a type checker to hold each handler to
    its node's types, give a list in its place: `[define_node(type, NODE, handler), ...]`.

    Routing reaches the nodes in `expose` (all, by default), and only `ctx.run` reaches the rest.
    `concurrency` limits the routed calls of each replica.
    `config` is shared by all replicas. `resources()` runs once for each, and returns `ctx.resources`, an
    awaitable of it, or an async context manager of it. `await dispose(resources)` runs once, after the
    replica's last call.
    """
    if not isinstance(type, str) or not type.strip():
        raise MisuseError(f"A worker's type must be a non-blank string, not {type!r}.")
    for name, hook in (("resources", resources), ("dispose", dispose)):
        if hook is not None and not callable(hook):
            raise MisuseError(f"The {name} of worker {type!r} must be a function, as each replica calls it.")
    owned = _own(type, nodes)
    if not owned:
        raise MisuseError(f"Worker {type!r} has no nodes.")
    return WorkerDefinition(
        type=type,
        nodes=MappingProxyType(owned),
        expose=_exposed(type, owned, expose),
        concurrency=math.inf if concurrency is None else LIMIT.check("concurrency", concurrency),
        config=MappingProxyType(dict(config)) if isinstance(config, Mapping) else config,
        resources=resources,
        dispose=dispose,
    )


def extend_worker(
    base: WorkerDefinition, *, nodes: Nodes, expose: Iterable[NodeType[Any, Any] | str] | None = None
) -> WorkerDefinition:
    """Give a worker like `base` with more nodes, or with other handlers for nodes that it has.

    `expose` replaces the list of public nodes. By default new nodes are public and old ones unchanged.
    """
    if not isinstance(base, WorkerDefinition):
        raise MisuseError(
            f"extend_worker takes a worker's definition, such as create_memory_worker(...), not {base!r:.80}."
        )
    added = _own(base.type, nodes)
    owned = {**base.nodes, **added}
    if expose is None:
        expose = [*base.expose, *(name for name in added if name not in base.nodes)]
    return dataclasses.replace(base, nodes=MappingProxyType(owned), expose=_exposed(base.type, owned, expose))


def _own(worker_type: str, nodes: Nodes) -> dict[str, NodeDefinition]:
    if isinstance(nodes, Sequence) and all(isinstance(each, NodeDefinition) for each in nodes):
        nodes = _by_name(worker_type, nodes)
    if not isinstance(nodes, Mapping):
        raise MisuseError(
            f"The nodes of worker {worker_type!r} must be a mapping, like {{NODE: handler}}, "
            "or a list of what define_node gives."
        )
    owned = {}
    for key, value in nodes.items():
        definition = value if isinstance(value, NodeDefinition) else define_node(worker_type, key, value)
        if definition.node != key:
            raise MisuseError(
                f"Worker {worker_type!r} lists the definition of {definition.node} under {key}."
            )
        if definition.worker_type != worker_type:
            raise MisuseError(
                f"{key} was defined for workers of type {definition.worker_type!r}, not {worker_type!r}."
            )
        owned[definition.node.name] = definition
    return owned


def _by_name(worker_type: str, definitions: Sequence[NodeDefinition]) -> dict[str, NodeDefinition]:
    named: dict[str, NodeDefinition] = {}
    for definition in definitions:
        if definition.node.name in named:
            raise MisuseError(f"Worker {worker_type!r} lists {definition.node} twice.")
        named[definition.node.name] = definition
    return named


def _exposed(
    worker_type: str, owned: Mapping[str, NodeDefinition], expose: Iterable[NodeType[Any, Any] | str] | None
) -> tuple[str, ...]:
    if isinstance(expose, str | NodeType):
        raise MisuseError(f"The expose of worker {worker_type!r} must be a list: write [{expose!r}].")
    names = tuple(dict.fromkeys(map(str, owned if expose is None else expose)))
    if unknown := [name for name in names if name not in owned]:
        raise MisuseError(
            f"Worker {worker_type!r} exposes {', '.join(unknown)}, which is not among its nodes."
        )
    return names
