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
    stored = _stored_approval(call, ctx)
    if stored is not None and not stored.approved:
        return conclude(_failure(_denied(call, stored)), call, call.name, input.max_chars, ctx)
    ctx.services.sandbox.require("tools", call.name)
    tool = registry.get(call.name)
    if tool is None:
        known = ", ".join(tool.name for tool in registry.list(ctx.services.sandbox)) or "none"
        raise InteractionError(f"No tool is called {call.name!r}. There are: {known}.", code="UNKNOWN_TOOL")
    if not tool.requires_approval:
        approver = None if stored is None else partial(_answer_with, stored)
    return await run_tool(tool, call, ctx, deps=deps, approver=approver, max_chars=input.max_chars)


async def run_tool(
    tool: RegisteredTool,
    call: ToolCall,
    ctx: WorkerContext,
    *,
    deps: object = None,
    approver: Approver | None = None,
    max_chars: int | None = None,
) -> ExternalResult:
    """Run one call inside a handler of your own. An `approver` is asked even if the tool needs none."""
    ctx.services.sandbox.require("tools", tool.name)
    tool.check_deps(deps)
    asked = call = replace(call, arguments=well_formed(to_json(call.arguments)))
    try:
        tool.check_arguments(call.arguments)
        if approver is not None:
            # The approver gets a copy, so that nothing it does can change the arguments that run.
            call = _as_approved(tool, call, read_approval(await approver(from_json(ToolCall, call), ctx)))
            await anyio.lowlevel.checkpoint_if_cancelled()
        elif tool.requires_approval:
            raise _denial(call, "it needs approval, and the worker has no approver.")
    except ToolError as error:
        return conclude(_failure(error), call, tool.name, max_chars, ctx)

    edit = None if call.arguments == asked.arguments else to_json(call.arguments)
    try:
        outcome = await _execute(tool, call, deps, ctx)
    except Exception:
        if approver is not None and not tool.idempotent:
            ctx.mark_unknown()
        raise
    result = conclude(outcome, call, tool.name, max_chars, ctx)
    if edit is not None:
        result = replace(result, metadata={**(result.metadata or {}), "editedArguments": edit})
    return result


def _stored_approval(call: ToolCall, ctx: WorkerContext) -> Approval | None:
    """Give what a person has said of this call in a durable run: any denial, or else the last answer."""
    approval = None
    for question, answer in ctx.earlier_answers:
        if question == approval_question(call) and not (approval := read_approval(answer)).approved:
            break
    return approval


async def _answer_with(approval: Approval, call: ToolCall, ctx: WorkerContext) -> Approval:
    return approval


def _as_approved(tool: RegisteredTool, call: ToolCall, approval: Approval) -> ToolCall:
    """Give the call that may run, or raise `ToolError`."""
    if not approval.approved:
        raise _denied(call, approval)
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


def _denied(call: ToolCall, approval: Approval) -> ToolError:
    reason = f" The reason: {approval.reason}" if approval.reason else ""
    return _denial(call, f"this call was not approved.{reason}")


def _denial(call: ToolCall, why: str) -> ToolError:
    return ToolError(f"{call.name} did not run: {why}", code="APPROVAL_DENIED", retryable=False)


def _failure(error: ToolError) -> ToolResult:
    return failure(error.code, str(error).strip() or "The tool failed.", retryable=error.retryable)
