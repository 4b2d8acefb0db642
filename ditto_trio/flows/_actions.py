"""The calls that a model asks for: how they are offered, where they go, and what the model is told of them.

Nothing here passes on the text of an exception.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from ditto_trio.contracts import (
    ContractError,
    ErrorInfo,
    JsonValue,
    Message,
    NodeResult,
    NodeType,
    ToolCall,
    from_json,
    to_json,
)
from ditto_trio.runtime import StepEvent
from ditto_trio.runtime._workers.router import Router
from ditto_trio.workers.infer import ActionDescriptor, ActionTarget
from ditto_trio.workers.infer._model import validator_of
from ditto_trio.workers.interaction import (
    MCP,
    TOOL,
    ExternalResult,
    McpCapability,
    McpInput,
    Observation,
    RegisteredTool,
    ToolInput,
)
from ditto_trio.workers.interaction._results import observation_of

from ._conversation import tool_message

Offer: TypeAlias = RegisteredTool | McpCapability | ActionDescriptor

_NO_ANSWER = {
    "not_started": "This call was never started, so it has had no effect.",
    "cancelled": "This call was stopped while it ran. It may have done part of its work.",
    "unknown": "This call was started and no result came. It may have had its effect, so check first.",
    "paused": "This call is waiting for a person's answer, and has not finished.",
    "failed": "This call ended with an error. It may have done part of its work.",
}


def listed(tools: Iterable[Offer]) -> list[Offer]:
    """Refuse a lone tool."""
    if not isinstance(tools, Iterable):
        raise ContractError("tools must be a list, as in tools=[my_tool].")
    return list(tools)


def describe(tool: Offer) -> ActionDescriptor:
    """Give what a model is told that it may ask for."""
    if isinstance(tool, RegisteredTool):
        return ActionDescriptor(name=tool.name, description=tool.description, input_schema=tool.input_schema)
    if isinstance(tool, McpCapability):
        # MCP allows names that model vendors do not, and two servers may use the same one.
        return ActionDescriptor(
            name=re.sub(r"[^A-Za-z0-9_-]", "_", f"{tool.server}_{tool.name}")[-64:],
            description=tool.description,
            input_schema=tool.input_schema or {"type": "object"},
            target=ActionTarget(kind="mcp", server=tool.server, tool_name=tool.name),
        )
    if isinstance(tool, ActionDescriptor):
        tool = from_json(ActionDescriptor, tool)
        if tool.target and tool.target.node:
            # Raises now for a wrong name or schema, which is the caller's mistake and not the model's.
            NodeType(tool.target.node)
            validator_of(tool.input_schema)
        return tool
    raise ContractError(
        f"tools takes registered tools, MCP capabilities and action descriptors, not {type(tool).__name__}. "
        "Put @interaction.tool above a function."
    )


class Action:
    """One call of a turn. `message` is the truth about it so far, and `observation` its answer, if any."""

    node: NodeType[Any, Any]
    _input: object
    observation: Observation | None = None
    halts = False  # the flow cannot go on after this answer
    raised = False
    _started = False

    def __init__(self, call: ToolCall, descriptor: ActionDescriptor, place: int) -> None:
        self.call = call
        self.place = place
        self._schema = descriptor.input_schema
        self._target = descriptor.target or ActionTarget(kind="tool")
        self._say("not_started")

    def route(self, router: Router) -> None:
        """Work out the node and its input. Arguments that a node must not get are answered at once."""
        target = self._target
        if target.kind == "node":
            self.node = router.declared(NodeType(str(target.node)))
            try:
                validator_of(self._schema)(self.call.arguments)
                decoded = Any if self.node.decodes_input else self.node.input
                self._input = from_json(decoded, self.call.arguments)
            except ContractError as error:
                problem = f"{self.call.name} did not run. Correct its arguments: {error}"
                self._answer("failed", error=ErrorInfo(code="INVALID_ARGUMENTS", message=problem))
            return
        call = replace(self.call, name=target.tool_name) if target.tool_name else self.call
        if target.kind == "mcp":
            self.node, self._input = MCP, McpInput(operation="invoke", server=target.server, call=call)
        else:
            self.node, self._input = TOOL, ToolInput(call=call)

    def bind(self, *_: object) -> object:
        """Give the input of this call's step."""
        return self._input

    def follow(self, event: StepEvent) -> None:
        """Take in the start or the end of this call's step."""
        if event.kind == "started":
            # What a copy that is saved now must say if the process dies.
            self._started = True
            self._say("unknown")
        elif event.status == "succeeded" or event.payload is not None:
            self._read(event.payload)
        elif event.status == "failed":
            self.raised = True
            self._say("failed" if self._started else "not_started")
        else:
            self._say(event.status)

    def _read(self, output: Any) -> None:
        try:
            if self._target.kind == "node":
                return self._read_node(output)
            result = output if self._target.kind == "tool" else output.result
            if not isinstance(result, ExternalResult) or result.call_id != self.call.id:
                raise ContractError("It is not the result of this call.")
            self._observe(result)
        except (ContractError, AttributeError):
            problem = f"{self.call.name} ran, but its result cannot be read."
            self._answer("unknown", error=ErrorInfo(code="INVALID_RESULT", message=problem))

    def _read_node(self, output: Any) -> None:
        if isinstance(output, Mapping) and output.keys() >= {"executionId", "node", "status"}:
            output = from_json(NodeResult[Any], output)  # from a remote node that has no declared types
        if isinstance(output, NodeResult) and output.status != "success":
            problem = (
                f"{output.node} gave no result ({output.error.code if output.error else output.status})."
            )
            self._answer(output.status, error=ErrorInfo(code="DEPENDENCY_FAILED", message=problem))
            self.halts = True
            return
        value = to_json(output.output if isinstance(output, NodeResult) else output)
        if value is None or isinstance(value, str):
            self._answer("success", content="Done." if value is None else value)
        else:
            self._answer("success", structured_content=value)

    def _answer(self, status: Any, **fields: JsonValue) -> None:
        self._observe(ExternalResult(call_id=self.call.id, source=self.call.name, status=status, **fields))

    def _observe(self, result: ExternalResult) -> None:
        self.observation = observation_of(result)
        self.halts = result.status not in ("success", "failed")
        self.message: Message = tool_message(self.call, result.status, self.observation.message.content)

    def _say(self, status: str) -> None:
        self.message = tool_message(self.call, status, f"{status}: {_NO_ANSWER[status]}")
