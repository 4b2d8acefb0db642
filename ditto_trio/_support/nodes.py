"""What every function that takes a node needs."""

from typing import Any, TypeVar

from ditto_trio.contracts import NodeType

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")


def as_node_type(node: NodeType[Any, Any] | str) -> NodeType[Any, Any]:
    """Give a plain name the types `Any`."""
    return node if isinstance(node, NodeType) else NodeType(node)
