"""The checks on a reply. A slip is a fault that the model can mend if it is told of it."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import replace

from ditto_trio.contracts import JsonValue, Message, to_json

from ._contracts import InferError, SampleInput, SampleOutput


def invalid_output(problem: str) -> InferError:
    """Give the error for a reply that cannot be used."""
    return InferError(f"The model's reply cannot be used: {problem}", code="INVALID_MODEL_OUTPUT")


def broken_arguments(name: str, request: SampleInput) -> str:
    """Give what the model is told of arguments that are no JSON object, or raise if slips are not kept."""
    if not request.keep_slips:
        raise invalid_output(f"the arguments for {name[:100]!r} are not a JSON object.")
    return f"{name[:100]} did not run, because its arguments were not a valid JSON object. Call it again."


class CallIds:
    """Gives each call an id that no other in the history has. Some servers number them within a turn only."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._history = history
        self._taken: set[JsonValue] | None = None

    def unique(self, id: str | None) -> str:
        """Give `id` if it is new and not blank, and else a fresh one."""
        if self._taken is None:
            self._taken = {
                m.metadata.get("actionRequestId") for m in self._history if m.role == "tool" and m.metadata
            }
        if not (id and id.strip()) or id in self._taken:
            id = f"call_{uuid.uuid4().hex[:24]}"
        self._taken.add(id)
        return id


def checked_reply(output: SampleOutput, request: SampleInput) -> SampleOutput:
    """Refuse a reply that cannot be used. Give any other with its calls in its message's metadata too."""
    calls = output.action_requests or ()
    if output.finish_reason == "cancelled":
        raise InferError("The provider cancelled the reply.", code="CANCELLED")
    if output.finish_reason == "error":
        raise InferError("The model ended its reply with an error.")
    if output.message.role != "assistant":
        raise invalid_output("it is not an assistant message.")
    if (output.finish_reason == "action_request") != bool(calls):
        raise invalid_output("finishReason must be action_request exactly when there are action requests.")
    if not calls:
        return output
    given = output.slips or {}
    broken = [given.get(call.id) for call in calls]
    if request.keep_slips:
        ids = CallIds(request.messages)
        calls = tuple(
            call if (id := ids.unique(call.id)) == call.id else replace(call, id=id) for call in calls
        )
    elif len({call.id for call in calls if call.id}) < len(calls):
        raise invalid_output("its action requests need distinct ids.")
    declared, slips = [action.name for action in request.actions or ()], {}
    for call, slip in zip(calls, broken, strict=True):
        if call.name not in declared:
            slips[call.id] = _undeclared(call.name, declared, request)
        elif slip is not None:
            slips[call.id] = broken_arguments(call.name, request)
    # A made-up name stays in the history, and vendors refuse one that no tool could have.
    calls = tuple(c if c.name in declared else replace(c, name=_legal(c.name)) for c in calls)
    metadata = {**(output.message.metadata or {}), "actionRequests": to_json(calls)}
    message = replace(output.message, metadata=metadata)
    return replace(output, message=message, action_requests=calls, slips=slips or None)


def _legal(name: str) -> str:
    return re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name)[:64]


def _undeclared(name: str, declared: Sequence[str], request: SampleInput) -> str:
    if not request.keep_slips:
        raise InferError(
            f"The model asked for {name[:100]!r}, which is not among the request's actions.",
            code="UNDECLARED_ACTION",
        )
    offer = f"The tools are: {', '.join(declared)}." if declared else "Answer without tools."
    return f"There is no tool named {name[:100]!r}. {offer}"
