"""The list of a server's workers: writing it, and registering what it names."""

import dataclasses
import functools
import importlib
from collections.abc import Iterable
from typing import Any

from ditto_trio.contracts import ContractError, GraphError, JsonValue, NodeType, TransportError
from ditto_trio.runtime import Runtime, Transport, WorkerAddress, WorkerHandle

from ._wire import read_address, write_address

_BUILT_IN = ("CONTEXT", "INFER", "INTERACTION", "MEMORY", "RETRIEVAL")


def write_directory(workers: Iterable[tuple[WorkerAddress, Iterable[str]]]) -> dict[str, Any]:
    return {"workers": [{"address": write_address(at), "capabilities": list(nodes)} for at, nodes in workers]}


def register_directory(
    runtime: Runtime,
    transport: Transport,
    directory: JsonValue,
    nodes: list[NodeType[Any, Any] | str],
    true_addresses: dict[WorkerAddress, WorkerAddress],
) -> list[WorkerHandle]:
    """Register every worker of a directory, or none. Those that need another id go in `true_addresses`."""
    typed = {node.name: node for node in nodes if isinstance(node, NodeType)}
    try:
        workers = [
            (
                read_address(each["address"]),
                [typed.get(name) or built_in_node(name) for name in each["capabilities"]],
            )
            for each in directory["workers"]
        ]
    except (ContractError, GraphError, KeyError, TypeError):
        message = f"The peer of transport {transport.id!r} sent something that is not a list of workers."
        raise TransportError(message, code="INVALID_RESPONSE", status="not_sent") from None

    runtime.add_transport(transport)
    taken = {worker.address.worker_id for worker in runtime.workers()}
    handles: list[WorkerHandle] = []
    try:
        for true_address, capabilities in workers:
            address = true_address
            if address.worker_id in taken:  # as it is for each further replica of one program
                address = dataclasses.replace(address, worker_id=f"{address.worker_id}@{transport.id}")
                true_addresses[address] = true_address
            handles.append(
                runtime.register_remote(address=address, capabilities=capabilities, transport_id=transport.id)
            )
    except BaseException:
        for handle in handles:
            handle.unregister()
        raise
    return handles


@functools.lru_cache(maxsize=1024)
def built_in_node(name: str) -> NodeType[Any, Any]:
    """Give the built-in node of this name, so that its results arrive typed, or else an untyped one."""
    untyped: NodeType[Any, Any] = NodeType(name)
    kind = name.partition(".")[0]
    if kind not in _BUILT_IN:
        return untyped
    package = vars(importlib.import_module(f"ditto_trio.workers.{kind.lower()}"))
    return next((each for each in package.values() if isinstance(each, NodeType) and each == name), untyped)
