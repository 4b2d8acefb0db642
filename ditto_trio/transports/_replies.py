"""How a remote call ended: as the worker writes it, as the caller reads it, and as an exception."""

import importlib
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from ditto_trio.contracts import DittoError, JsonObject, JsonValue, NoWorkerAvailableError, TransportError
from ditto_trio.runtime import Invocation

from ._artifacts import is_payload

Outcome = Literal["succeeded", "failed", "cancelled", "refused", "unknown"]

BUSY = NoWorkerAvailableError.code
FAILED = "Worker invocation failed"
TOO_LARGE = "Response too large"

_CODE = re.compile(r"[\w.:-]{1,100}", re.ASCII)

# The errors that a caller can catch by class. A peer's text never picks anything else to import.
_ERROR_PACKAGES = {
    "ConfigError": "contracts",
    "ContractError": "contracts",
    "GraphError": "contracts",
    "LoopLimitError": "contracts",
    "MissingExtraError": "contracts",
    "NoWorkerAvailableError": "contracts",
    "PermissionDeniedError": "contracts",
    "StepTimeoutError": "contracts",
    "SandboxError": "sandbox",
    "ContextError": "workers.context",
    "InferError": "workers.infer",
    "InteractionError": "workers.interaction",
    "MemoryStoreError": "workers.memory",
    "RetrievalError": "workers.retrieval",
}

_REFUSALS = {
    BUSY: "the worker is busy, draining or not at that address",
    "INVALID_INPUT": "the input does not have the type that the worker declares",
    "INVALID_REQUEST": "the worker could not read the request, which may be over its size or nesting limit",
    "NO_ARTIFACT_STORE": "the input came by reference, and the worker has no artifact store",
    "ARTIFACT_NOT_FOUND": "the input came by reference, and is not in the worker's artifact store",
}
_DOUBTS = {
    "RESPONSE_TOO_LARGE": "it ran, but its result is over the worker's size limit",
    "INVALID_OUTPUT": "it ran, but its result is not JSON or could not be stored",
}


@dataclass(frozen=True, slots=True)
class Reply:
    """The end of a call. `why` is a clause in our own words, and never a peer's."""

    outcome: Outcome
    code: str = ""
    why: str = ""
    payload: JsonValue = None
    error_type: str = ""
    draining: bool = False
    node_result: bool = False
    dropped_reports: int = 0
    in_doubt: bool = False


def write_success(id: str, payload: JsonObject, *, node_result: bool, in_doubt: bool) -> dict[str, Any]:
    # A caller that has no type for the node could not otherwise tell a failed NodeResult from a success.
    marks = ({"nodeResult": True} if node_result else {}) | ({"inDoubt": True} if in_doubt else {})
    return {"result": {"invocationId": id, "payload": payload, **marks}}


def write_failure(outcome: Outcome, code: str) -> dict[str, Any]:
    return {"error": TOO_LARGE if code == "RESPONSE_TOO_LARGE" else FAILED, "outcome": outcome, "code": code}


def write_error(outcome: Outcome, error: BaseException | None) -> dict[str, Any]:
    """Tell a peer of an error. Its message stays here, as it may hold a path or a key."""
    if not isinstance(error, DittoError):
        return write_failure(outcome, "REMOTE_ERROR")
    known = (kind for kind in type(error).__mro__ if kind.__module__.startswith("ditto_trio."))
    name = next((kind.__name__ for kind in known if kind.__name__ in _ERROR_PACKAGES), "DittoError")
    return {**write_failure(outcome, _read_code(error.code)), "errorType": name}


def invalid_reply(why: str) -> Reply:
    return Reply("unknown", "INVALID_RESPONSE", f"its reply was refused, as {why}")


def read_reply(id: str, data: JsonValue) -> Reply:
    if type(data) is not dict:
        return invalid_reply("it is not an object")
    reply, dropped = _read_outcome(id, data), data.get("droppedReports")
    return replace(reply, dropped_reports=dropped) if type(dropped) is int and dropped > 0 else reply


def _read_outcome(id: str, data: dict[str, Any]) -> Reply:
    if "error" not in data:
        result = data.get("result")
        if type(result) is dict and result.get("invocationId") == id and is_payload(result.get("payload")):
            node_result, in_doubt = result.get("nodeResult") is True, result.get("inDoubt") is True
            return Reply("succeeded", payload=result["payload"], node_result=node_result, in_doubt=in_doubt)
        return invalid_reply("it holds no result of this call")
    code, error_type = _read_code(data.get("code")), data.get("errorType")
    match data.get("outcome"):
        case "refused":
            why = _REFUSALS.get(code, f"the worker refused it with the code {code}")
            return Reply("refused", code, why, draining=data.get("draining") is True)
        case "cancelled":
            return Reply("cancelled", "REMOTE_CANCELLED", "the worker's side cancelled it, as in a shutdown")
        case "failed":
            return Reply("failed", code, error_type=error_type if type(error_type) is str else "")
    return Reply("unknown", code, _DOUBTS.get(code, f"the worker reported {code}, and not how far it got"))


def _read_code(code: object) -> str:
    return code if type(code) is str and _CODE.fullmatch(code) else "REMOTE_ERROR"


def error_for(reply: Reply, invocation: Invocation) -> DittoError:
    """Give the exception for a call that did not succeed."""
    id, worker_id = invocation.id, invocation.target.worker_id
    call = f"The call to {invocation.node} on worker {worker_id!r}"
    if reply.outcome == "failed":
        kind: type[DittoError] = DittoError
        if package := _ERROR_PACKAGES.get(reply.error_type):
            kind = getattr(importlib.import_module(f"ditto_trio.{package}"), reply.error_type)
        error = kind(f"{call} failed with {reply.code}. The worker's log has the cause, under {id}.")
        error.code = reply.code
        return error
    refused = reply.outcome == "refused"
    return TransportError(
        f"{call} {'did not run' if refused else 'has an unknown outcome'}: {reply.why}.",
        code=reply.code,
        status="not_sent" if refused else "outcome_unknown",
        invocation_id=id,
        worker_id=worker_id,
    )
