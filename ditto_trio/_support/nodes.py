"""What every function that takes a node needs."""

from contextlib import suppress
from typing import Any, TypeVar

from ditto_trio.contracts import ContractError, NodeResult, NodeType, from_json

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")


def as_node_type(node: NodeType[Any, Any] | str) -> NodeType[Any, Any]:
    """Give a plain name the types `Any`."""
    return node if isinstance(node, NodeType) else NodeType(node)


def result_in(output: object) -> NodeResult[Any] | None:
    """Give the `NodeResult` that an output is. From a remote node with no types, it comes as JSON."""
    if isinstance(output, NodeResult):
        return output
    if type(output) is dict and "executionId" in output and "status" in output:
        with suppress(ContractError):
            return from_json(NodeResult[Any], output | {"output": None}, ignore_unknown=True)
    return None
