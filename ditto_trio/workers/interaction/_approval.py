"""Deciding whether one call to a tool may run."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ditto_trio._support.text import well_formed
from ditto_trio.contracts import JsonObject, ToolCall, to_json
from ditto_trio.runtime import WorkerContext


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """A decision on one call. `reason` explains a denial to the model, and `arguments` replace the model's.

    It is true only if the call may run as it stands.
    """

    approved: bool
    reason: str | None = None
    arguments: JsonObject | None = None

    def __bool__(self) -> bool:
        return self.approved and self.arguments is None


Approver: TypeAlias = Callable[[ToolCall, WorkerContext], Awaitable[bool | Approval | JsonObject]]
"""An async function of a call, with valid arguments, and its context. `read_approval` reads its answer."""


def approval_question(call: ToolCall) -> JsonObject:
    """Give the question that a durable run asks about a call."""
    return {"type": "approval", "call": to_json(call)}


def read_approval(answer: object) -> Approval:
    """Read `True`, `False`, `{"approved": False, "reason": ...}` or `{"approved": True, "arguments": ...}`.

    Whatever is not clearly an approval is a denial, so a misspelt "arguments" cannot run the unedited call.
    """
    if isinstance(answer, Approval):
        return answer
    if not isinstance(answer, Mapping):
        return Approval(approved=answer is True)
    reason, arguments = answer.get("reason"), answer.get("arguments")
    clear = answer.keys() <= {"approved", "reason", "arguments"} and isinstance(arguments, Mapping | None)
    if answer.get("approved") is True and clear:
        return Approval(approved=True, arguments=arguments)
    return Approval(approved=False, reason=well_formed(reason) if isinstance(reason, str) else None)


async def ask_for_approval(call: ToolCall, ctx: WorkerContext) -> bool | Approval:
    """An approver for durable runs. It pauses with the question `{"type": "approval", "call": ...}`.

    It gives `True` or `False`, or an `Approval` if the answer has a reason or other arguments.
    """
    approval = read_approval(await ctx.ask(approval_question(call)))
    return approval.approved if approval.reason is None and approval.arguments is None else approval
