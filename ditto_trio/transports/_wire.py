"""Envelopes. docs/wire.md describes the format. Nothing here does I/O."""

import math
from dataclasses import dataclass
from typing import Any

import anyio

from ditto_trio._support.wire_text import is_id
from ditto_trio.contracts import ContractError, GraphError, JsonObject, JsonValue, NodeType
from ditto_trio.runtime import Execution, Invocation, WorkerAddress

from ._artifacts import is_payload

ANYWHERE = "*"  # the host and process in the address of whichever worker gets the request
REPORT_WINDOW = 64  # reports that a worker may send before the caller asks for more

_ADDRESS = {
    "worker_id": "workerId",
    "worker_type": "workerType",
    "host_id": "hostId",
    "process_id": "processId",
}
_EXECUTION = {"graph_id": "graphId", "run_id": "runId", "node_id": "nodeId"}


def write_address(address: WorkerAddress) -> dict[str, str]:
    return {key: getattr(address, name) for name, key in _ADDRESS.items()}


def read_address(data: JsonValue) -> WorkerAddress:
    fields = _read_strings(data, _ADDRESS)
    if not all(fields.values()):
        raise ContractError("an address has an empty field")
    return WorkerAddress(**fields)


def _read_strings(data: JsonValue, keys: dict[str, str]) -> dict[str, str]:
    if type(data) is not dict or any(type(data.get(key)) is not str for key in keys.values()):
        raise ContractError(f"an object lacks one of the strings {', '.join(keys.values())}")
    return {name: data[key] for name, key in keys.items()}


def write_envelope(
    invocation: Invocation, target: WorkerAddress, payload: JsonObject, *, stop_after: float | None
) -> dict[str, Any]:
    """Give the envelope of a call. `stop_after` is `None` if the handler is not to be cancelled."""
    envelope: dict[str, Any] = {"id": invocation.id, "node": invocation.node.name}
    envelope["target"], envelope["payload"] = write_address(target), payload
    if invocation.source is not None:
        envelope["source"] = write_address(invocation.source)
    if invocation.execution is not None:
        envelope["execution"] = {key: getattr(invocation.execution, name) for name, key in _EXECUTION.items()}
    if invocation.idempotency_key is not None:
        envelope["operationId"] = invocation.idempotency_key
    if invocation.trace:
        envelope["trace"] = dict(invocation.trace)
    if invocation.report is not None:
        envelope["progress"] = True
    if invocation.artifacts is None:
        envelope["references"] = False
    if stop_after is not None:
        envelope["stoppable"] = True
        # Durations, because two machines share no clock.
        left = {"timeoutMs": stop_after, "deadlineMs": invocation.deadline - anyio.current_time()}
        envelope |= {key: math.ceil(max(each, 0) * 1000) for key, each in left.items() if each < math.inf}
    return envelope


@dataclass(slots=True, kw_only=True)
class Request:
    """An envelope that has been checked. Its invocation has no input until the payload is decoded."""

    invocation: Invocation
    payload: JsonObject
    stoppable: bool
    stop_at: float
    progress: bool
    references: bool


def read_envelope(data: JsonValue) -> Request:
    """Check an envelope from a peer, or raise `ContractError`. Unknown keys are ignored."""
    if type(data) is not dict or not is_id(data.get("id")) or not is_payload(data.get("payload")):
        raise ContractError("the envelope lacks an id or a payload")
    try:
        node: NodeType[Any, Any] = NodeType(data.get("node", ""))
    except GraphError:
        raise ContractError("the envelope names no node") from None
    trace = data.get("trace", {})
    if type(trace) is not dict or not all(type(each) is str for each in trace.values()):
        raise ContractError("the envelope's trace is not made of strings")
    if type(data.get("operationId", "")) is not str:
        raise ContractError("the envelope's operationId is not a string")
    stop_at = _read_time(data, "timeoutMs")
    invocation = Invocation(
        id=data["id"],
        node=node,
        input=None,
        target=read_address(data.get("target")),
        source=read_address(data["source"]) if "source" in data else None,
        execution=Execution(**_read_strings(data["execution"], _EXECUTION)) if "execution" in data else None,
        idempotency_key=data.get("operationId"),
        deadline=min(stop_at, _read_time(data, "deadlineMs")),
        trace=trace,
    )
    return Request(
        invocation=invocation,
        payload=data["payload"],
        stoppable=data.get("stoppable") is True,
        stop_at=stop_at,
        progress=data.get("progress") is True,
        references=data.get("references") is not False,
    )


def _read_time(data: JsonObject, key: str) -> float:
    if key not in data:
        return math.inf
    milliseconds = data[key]
    if type(milliseconds) is not int or not 0 <= milliseconds <= 2**53:
        raise ContractError(f"the envelope's {key} is not a whole number of milliseconds")
    return anyio.current_time() + milliseconds / 1000
