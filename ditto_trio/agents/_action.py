"""One call that a model has asked for, and what the model is told of it.

Nothing here passes on the text of an exception.
"""

from typing import Any
from weakref import WeakKeyDictionary

from ditto_trio._support.messages import json_text
from ditto_trio.contracts import ErrorInfo, JsonValue, Message, ToolCall
from ditto_trio.workers.infer import ActionDescriptor
from ditto_trio.workers.interaction import ExternalResult, Observation, RegisteredTool, observation_of

_NO_ANSWER = {
    "not_started": "This call was never started, so it has had no effect.",
    "cancelled": "This call was stopped while it ran. It may have done part of its work.",
    "unknown": "This call was started and no result came. It may have had its effect, so check first.",
    "paused": "This call is waiting for a person's answer, and has not finished.",
    "failed": "This call ended with an error. It may have done part of its work.",
}

_descriptors: WeakKeyDictionary[RegisteredTool, ActionDescriptor] = WeakKeyDictionary()


def describe_tool(tool: RegisteredTool) -> ActionDescriptor:
    """Give what a model is told of a tool. It is always the same object, so it is encoded only once."""
    if tool not in _descriptors:
        _descriptors[tool] = ActionDescriptor(
            name=tool.name, description=tool.description, input_schema=tool.input_schema
        )
    return _descriptors[tool]


class Action:
    """`message` is the truth about the call so far, and `observation` its answer, if it has one.

    `slip` is what was wrong with the call when the model made it, in words for the model.
    """

    status: str
    message: Message
    observation: Observation | None = None
    error: BaseException | None = None  # what its step raised
    edit: JsonValue = None  # the arguments that were approved in place of the model's
    undecided = False  # its approver was asked, and has not answered
    started = False  # in this attempt at the run
    unoffered = False  # its slip is that the request had no such tool
    halts = False  # the loop cannot go on after this answer

    def __init__(self, call: ToolCall, place: int, slip: str | None) -> None:
        self.call = call
        self.place = place
        self.slip = slip
        self.say("not_started")

    @property
    def code(self) -> str | None:
        """The code of the error in its answer, if there is one."""
        return self.observation.error.code if self.observation and self.observation.error else None

    def say(self, status: str) -> None:
        """Tell the model why the call has no answer."""
        edit = (
            "" if self.edit is None else f" The approver had changed its arguments to {json_text(self.edit)}."
        )
        self._tell(status, f"{status}: {_NO_ANSWER[status]}{edit}")

    def observe(self, result: ExternalResult) -> None:
        """Tell the model the call's answer."""
        self.observation = observation_of(result)
        self.halts |= result.status not in ("success", "failed")
        self._tell(result.status, self.observation.message.content)

    def result(self, status: Any = "success", **fields: JsonValue) -> ExternalResult:
        """Give an answer to this call."""
        return ExternalResult(call_id=self.call.id, source=self.call.name or "?", status=status, **fields)

    def failure(self, code: str, message: str, status: str = "failed") -> ExternalResult:
        """Give an answer to this call that is an error."""
        return self.result(status, error=ErrorInfo(code=code, message=message))

    def turned_down(self) -> ExternalResult:
        """Give the answer to a call that was a slip, or whose tool has gone since its reply was stored."""
        if self.slip:
            return self.failure("UNKNOWN_TOOL" if self.unoffered else "INVALID_ARGUMENTS", self.slip)
        problem = "no longer exists, so it cannot run now. An earlier try may have done part of its work."
        return self.failure("TOOL_GONE", f"{self.call.name} {problem}")

    def _tell(self, status: str, content: JsonValue) -> None:
        metadata: JsonValue = {"actionRequestId": self.call.id, "name": self.call.name, "status": status}
        if status != "success":
            metadata["isError"] = True
        if self.code == "APPROVAL_DENIED":
            metadata["denied"] = True
        self.status, self.message = status, Message(role="tool", content=content, metadata=metadata)
