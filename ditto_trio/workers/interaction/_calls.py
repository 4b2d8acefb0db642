"""One call to a tool, in its order: permission, lookup, arguments, approval, execution, result.

Invariants:

1. The arguments that run are valid, and are the ones that were approved.
2. Nothing awaits between a tool's end and the handler's, so no cancellation can lose the result.
3. A stored denial stands, whatever the tool and the approver have become since.
4. One approval allows one execution. If that raises, the step is unknown, so that nothing repeats it.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from ditto_trio._support.text import well_formed
from ditto_trio.contracts import ToolCall, from_json, to_json
from ditto_trio.runtime import WorkerContext

from ._approval import Approval, Approver, approval_question, read_approval
from ._context import ToolContext
from ._contracts import ExternalResult, InteractionError, ToolError, ToolInput, ToolResult
from ._functions import ToolLike, as_tool, call_function, running
from ._results import conclude, failure, require_text
from ._tools import RegisteredTool, ToolRegistry


def tool_handler(
    tools: Iterable[ToolLike[Any]] | ToolRegistry, *, deps: object = None, approver: Approver | None = None
) -> Callable[[ToolInput, WorkerContext], Awaitable[ExternalResult]]:
    """Give a handler of `TOOL`, for a step's `handler=`. It does what the worker does, sandbox included."""
    if not isinstance(tools, ToolRegistry):
        listed = [as_tool(tool) for tool in tools]
        for tool in listed:
            tool.check_deps(deps)
        tools = ToolRegistry(listed)
    return partial(_call_tool, tools, deps, approver)


async def _call_tool(
    registry: ToolRegistry, deps: object, approver: Approver | None, input: ToolInput, ctx: WorkerContext
) -> ExternalResult:
    input = from_json(ToolInput, well_formed(to_json(input)))
    call = input.call
    require_text(call.id, "call.id")
    ctx.services.sandbox.require("tools", call.name)
    tool = registry.get(call.name)
    if tool is None:
        known = ", ".join(tool.name for tool in registry.list(ctx.services.sandbox)) or "none"
        raise InteractionError(f"No tool is called {call.name!r}. There are: {known}.", code="UNKNOWN_TOOL")
    tool.check_deps(deps)
    try:
        tool.check_arguments(call.arguments)
        if (approval := await _decide(tool, approver, call, ctx)) is not None:
            call = _as_approved(tool, call, approval)
            await anyio.lowlevel.checkpoint_if_cancelled()
    except ToolError as error:
        return conclude(_failure(error), call, tool.name, input.max_chars, ctx)

    edit = None if call.arguments == input.call.arguments else to_json(call.arguments)
    try:
        outcome = await _execute(tool, call, deps, ctx)
    except Exception:
        if approval is not None and not tool.idempotent:
            ctx.mark_unknown()
        raise
    result = conclude(outcome, call, tool.name, input.max_chars, ctx)
    if edit is not None:
        result = replace(result, metadata={**(result.metadata or {}), "editedArguments": edit})
    return result


async def _decide(
    tool: RegisteredTool, approver: Approver | None, call: ToolCall, ctx: WorkerContext
) -> Approval | None:
    """Give the decision on a call, or `None` if it needs none."""
    stored = [
        read_approval(answer) for asked, answer in ctx.earlier_answers if asked == approval_question(call)
    ]
    for approval in stored:
        if not approval.approved:
            return approval
    if not tool.requires_approval:
        return stored[-1] if stored else None
    if approver is None:
        raise _denial(call, "it needs approval, and the worker has no approver.")
    # The approver gets a copy, so that nothing it does can change the arguments that run.
    return read_approval(await approver(from_json(ToolCall, call), ctx))


def _as_approved(tool: RegisteredTool, call: ToolCall, approval: Approval) -> ToolCall:
    """Give the call that may run, or raise `ToolError`."""
    if not approval.approved:
        reason = f" The reason: {approval.reason}" if approval.reason else ""
        raise _denial(call, f"this call was not approved.{reason}")
    if approval.arguments is not None:
        call = replace(call, arguments=well_formed(to_json(approval.arguments)))
        tool.check_arguments(call.arguments)
    return call


async def _execute(tool: RegisteredTool, call: ToolCall, deps: object, ctx: WorkerContext) -> ToolResult:
    token = running.set(ToolContext(deps, call, ctx))
    try:
        value = await call_function(tool.execute, call.arguments, ctx)
    except ToolError as error:
        return _failure(error)
    finally:
        running.reset(token)
    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str):
        return ToolResult(content="Done." if value is None else value)
    return ToolResult(structured_content=value)


def _denial(call: ToolCall, why: str) -> ToolError:
    return ToolError(f"{call.name} did not run: {why}", code="APPROVAL_DENIED", retryable=False)


def _failure(error: ToolError) -> ToolResult:
    return failure(error.code, str(error).strip() or "The tool failed.", retryable=error.retryable)
