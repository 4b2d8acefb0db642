"""The step of one call of an `Agent`. Every call but a sub-agent's is one, so all are stored alike."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ditto_trio._support.contract import Contract
from ditto_trio._support.messages import json_text
from ditto_trio._support.text import well_formed
from ditto_trio.contracts import DittoError, JsonObject, ToolCall, to_json
from ditto_trio.runtime import WorkerContext
from ditto_trio.workers.interaction import (
    MAX_RESULT_CHARS,
    TOOL,
    Approval,
    Approver,
    ExternalResult,
    McpInput,
    RegisteredTool,
    ToolError,
    ToolInput,
    ToolResult,
    approval_question,
    mcp_handler,
    read_approval,
    run_tool,
)

from ._action import Action
from ._events import AgentEvent, ApprovalNeeded
from ._stage import Role


@dataclass(frozen=True, slots=True, kw_only=True)
class _Decision(Contract):
    """The long form of an answer. One of another shape is refused when it is given."""

    approved: bool
    reason: str | None = None
    arguments: JsonObject | None = None


@dataclass(slots=True)
class Caller:
    """Answers the calls of one agent. `origin` is the `agent` and the `within` of its events."""

    role: Role
    deps: object
    approver: Approver | None
    remote: bool
    inside_step: bool
    origin: dict[str, Any]
    emit: Callable[[AgentEvent], None] | None

    async def answer(self, action: Action, ctx: WorkerContext) -> ExternalResult:
        """Be the handler of a call's step."""
        call, kit = action.call, self.role.kit
        answers = self._earlier_answers(call, ctx)
        for approval in answers:
            if not approval.approved:  # it stands, whatever has become of the tool
                reason = f" The reason: {approval.reason}" if approval.reason else ""
                problem = f"{call.name} did not run: this call was not approved.{reason}"
                return action.failure("APPROVAL_DENIED", problem)
        if action.slip:
            return action.turned_down()
        if tool := kit.tools.get(call.name):
            needed = answers or tool.requires_approval
            approver = partial(self._decide, action, tool, bool(answers)) if needed else None
            if self.remote and not tool.takes_context:
                tool = _sent_to_workers(tool, call)
            return await run_tool(
                tool, call, ctx, deps=self.deps, approver=approver, max_chars=MAX_RESULT_CHARS
            )
        if found := self.role.mcp.get(call.name):
            sent = replace(call, name=found.name)
            asked = McpInput(operation="invoke", server=found.server, call=sent, max_chars=MAX_RESULT_CHARS)
            result = (await mcp_handler(kit.servers)(asked, ctx)).result
            assert result is not None
            return result
        return action.turned_down()

    def _question(self, call: ToolCall) -> JsonObject:
        return {**approval_question(call), **{key: list(names) for key, names in self.origin.items()}}

    def _earlier_answers(self, call: ToolCall, ctx: WorkerContext) -> list[Approval]:
        return [
            read_approval(answer) for asked, answer in ctx.earlier_answers if asked == self._question(call)
        ]

    async def _decide(
        self, action: Action, tool: RegisteredTool, asked_before: bool, call: ToolCall, ctx: WorkerContext
    ) -> Approval:
        action.undecided = True
        if asked_before or self.approver is None:
            approval = await self._ask(call, ctx)
        else:
            if self.emit is not None:
                self.emit(ApprovalNeeded(call, **self.origin))
            approval = read_approval(await awaited(self.approver(call, ctx)))
        action.undecided = False
        if approval.approved and approval.arguments is not None:
            edit = well_formed(to_json(approval.arguments))
            try:
                tool.check_arguments(edit)
            except ToolError as error:  # no slip of the model's
                reason = f"The approver changed its arguments to {json_text(edit)}, which do not fit. {error}"
                return Approval(approved=False, reason=reason)
            action.edit = edit
        return approval

    async def _ask(self, call: ToolCall, ctx: WorkerContext) -> Approval:
        if (
            self.inside_step
        ):  # a resume would begin the agent afresh, repeat its effects and ask another question
            reason = "An agent inside a step cannot pause, and has no approver, so nobody was asked."
            return Approval(approved=False, reason=reason)
        try:
            return read_approval(to_json(await ctx.ask(self._question(call), type=bool | _Decision)))
        except DittoError as error:
            if error.code != "NOT_DURABLE":
                raise
            return Approval(
                approved=False, reason="The run has no approver and no checkpoint, so nobody was asked."
            )


def _sent_to_workers(tool: RegisteredTool, call: ToolCall) -> RegisteredTool:
    """Give a stand-in that is checked and approved here, and runs on a worker if that has the tool."""

    async def execute(arguments: JsonObject, ctx: WorkerContext) -> ToolResult:
        approved = replace(call, arguments=arguments)
        try:
            result = await ctx.invoke(TOOL, ToolInput(call=approved, max_chars=MAX_RESULT_CHARS))
        except DittoError as error:
            if error.code != "UNKNOWN_TOOL":
                raise
            result = await run_tool(tool, approved, ctx, approver=_granted)
        return ToolResult(**{name: getattr(result, name) for name in ToolResult.__dataclass_fields__})

    return RegisteredTool(
        name=tool.name,
        input_schema={},
        validate=tool.check_arguments,
        execute=execute,
        idempotent=tool.idempotent,
    )


async def awaited(value: Any) -> Any:
    """Give what a user's function gave, whether it is async or plain."""
    return await value if inspect.isawaitable(value) else value


async def _granted(call: ToolCall, ctx: WorkerContext) -> bool:
    return True
