"""Approvals as staff see them: across owners, and decided with no request of the owner's."""

from dataclasses import dataclass
from typing import Any

import anyio

from ditto_trio.agents import Agent
from ditto_trio.checkpoints import CheckpointError
from ditto_trio.contracts import RunStoppedError, ToolCall, from_json

from . import _tables as tables
from ._asks import Decision
from ._hold import Storage
from ._play import answer, play
from ._tables import Key
from ._turns import TurnStatus

_LOOK_AGAIN = 0.1  # seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingApproval:
    """A call that waits for a decision, in the conversation of `owner`, who is a `Caller`'s id."""

    id: str
    owner: str
    conversation_id: str
    call: ToolCall
    updated_at: float


async def pending(storage: Storage, owner_prefix: str, limit: int) -> list[PendingApproval]:
    """Give the approvals that have waited longest."""
    found: list[PendingApproval] = []
    for key, run_id, updated_at in await storage.query(lambda sql: tables.paused(sql, owner_prefix)):
        if len(found) >= limit:
            break
        found += [
            PendingApproval(id=id, owner=key.owner, conversation_id=key.id, call=call, updated_at=updated_at)
            for id, call in (await _open_approvals(storage, run_id)).items()
        ]
    return found[:limit]


async def decide(
    agent: Agent[Any, Any], storage: Storage, key: Key, decision: Decision, **options: Any
) -> TurnStatus | None:
    """Answer an approval and go on with its turn. Give `None` if it is not open."""
    while (row := await storage.find(key)) is not None:
        if decision.approval_id not in await _open_approvals(storage, row.run_id):
            break
        try:
            async with storage.hold(key, row) as hold:
                if not await answer(hold, decision):
                    break
                hold.record.prepare_to_resume()
                await play(agent, hold, lambda: None, **options)
                return hold.record.turns[-1].header.status
        except (CheckpointError, RunStoppedError) as error:
            if error.code in ("RUN_STOPPED", "RUN_NOT_FOUND"):  # the owner has just cut in
                break
            if error.code not in ("RUN_IN_USE", "CONVERSATION_BUSY"):
                raise
        await anyio.sleep(_LOOK_AGAIN)  # somebody else is deciding on this call, or on another of the turn
    return None


async def _open_approvals(storage: Storage, run_id: str | None) -> dict[str, ToolCall]:
    run = await storage.inspect(run_id)
    return {
        question.id: from_json(ToolCall, question.content["call"])
        for question in (() if run is None else run.questions)
        if isinstance(question.content, dict) and question.content.get("type") == "approval"
    }
