"""Deciding whether one call to a tool may run."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import anyio

from ditto_trio.contracts import ToolCall, from_json, to_json
from ditto_trio.runtime import WorkerContext

from ._contracts import ToolError

Approver: TypeAlias = Callable[[ToolCall, WorkerContext], Awaitable[bool]]
"""An async function of a call, with valid arguments, and its context. Only `True` lets the call run."""


async def ask_for_approval(call: ToolCall, ctx: WorkerContext) -> bool:
    """An approver for durable runs. It pauses with the question `{"type": "approval", "call": ...}`.

    The answer `True` approves that call with those arguments. Any other answer denies it.
    """
    return await ctx.ask({"type": "approval", "call": to_json(call)}) is True


async def require_approval(approver: Approver | None, call: ToolCall, ctx: WorkerContext) -> None:
    """Raise `ToolError` unless the approver accepts the call."""
    if approver is None:
        message = f"{call.name} did not run: it needs approval, and the worker has no approver."
        raise ToolError(message, code="APPROVAL_DENIED", retryable=False)
    # The approver gets a copy, so that nothing it does can change the arguments that run.
    if await approver(from_json(ToolCall, call), ctx) is not True:
        message = f"{call.name} did not run: this call was not approved."
        raise ToolError(message, code="APPROVAL_DENIED", retryable=False)
    await anyio.lowlevel.checkpoint_if_cancelled()
