"""Input that another program wrote, which may have keys that we do not know."""

from contextlib import suppress
from typing import Any

from ditto_trio.contracts import ContractError, JsonValue, NodeType, from_json, to_json

from .contract import Contract


def without_unknown_keys(node: NodeType[Any, Any], input: JsonValue) -> JsonValue:
    """Give a built-in node's input without the keys that the node does not know.

    In Python such a key is a typing mistake, and is refused. On the wire and in agent files it is usual.
    Any other node's input, and input with other faults, is given back for its handler to judge.
    """
    if not (isinstance(node.input, type) and issubclass(node.input, Contract)):
        return input
    with suppress(ContractError):
        from_json(node.input, input)
        return input
    with suppress(ContractError):
        return to_json(from_json(node.input, input, ignore_unknown=True))
    return input
