"""Running the agent for one turn, and noting in the turn what it does."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ditto_trio.agents import (
    Agent,
    AgentError,
    AgentEvent,
    ApprovalNeeded,
    Conversation,
    ReasoningDelta,
    TextDelta,
    ToolEnded,
    ToolStarted,
)
from ditto_trio.checkpoints import CheckpointError, RunPausedError, UnknownOutcomeError
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    ErrorInfo,
    Message,
    RunStoppedError,
    RuntimeClosedError,
    ToolCall,
    to_json,
)

from ._asks import Decision
from ._hold import Hold
from ._turns import Part, Turn, TurnStatus, calls_of

logger = logging.getLogger("ditto_trio.chat")

IN_DOUBT = "A tool was cut off and may have had its effect, so it is not run again. Send a new message."


async def answer(hold: Hold, decision: Decision) -> bool:
    """Store a decision on an approval of the last turn. Say whether it is the first, which stands."""
    denial = {"approved": False, "reason": decision.reason} if decision.reason else False
    try:
        await hold.jobs.answer(str(hold.row.run_id), decision.approval_id, decision.approved or denial)
    except CheckpointError as error:
        if error.code != "ALREADY_ANSWERED":
            raise
        return False
    turn = hold.record.turns[-1]
    for part in list(turn.parts.values()):
        if part.approval_id == decision.approval_id:
            turn.update(part.id, approved=decision.approved)
    return True


async def play(agent: Agent[Any, Any], hold: Hold, changed: Callable[[], None], **options: Any) -> None:
    """Run or resume the last turn. However that ends, the turn says so."""
    turn, history = hold.record.turns[-1], hold.record.history
    turn.header = replace(turn.header, status="running", error=None)
    status: TurnStatus = "interrupted"
    failure, listener = None, _Listener(turn, history)
    try:
        await hold.save()
        changed()
        prompt = [turn.prompt_in(history.messages)]
        async with agent.stream(
            prompt, history=history, checkpoint=hold.run.checkpoint, signal=hold.run.signal, **options
        ) as run:
            async for event in run:
                listener.hear(event)
                changed()
        if not isinstance(output := run.result.output, str):
            with suppress(ContractError):  # an answer with a NaN in it still has its text
                turn.header = replace(turn.header, output=to_json(output))
        status = "finished"
    except RunPausedError:
        status = "paused"
    except RunStoppedError as stop:
        status = "stopped" if stop.reason == "stopped" else "interrupted"
    except RuntimeClosedError:
        pass
    except Exception as error:
        logger.error("A turn of the agent %r failed", agent.name, exc_info=error)
        status, failure = "failed", _for_the_client(error, turn, turn.prompt_in(history.messages))
    finally:
        # A stream drops events during a stop, and has none for what a resume restores.
        messages = history.messages[turn.header.start :]
        turn.follow(messages)
        if status == "finished":
            turn.restore_text(messages[-1], agent.name)
        turn.end(status, failure)


class _Listener:
    def __init__(self, turn: Turn, history: Conversation) -> None:
        self._turn, self._history = turn, history
        self._replies: dict[str | None, tuple[str, int]] = {}  # the latest that was heard, by `within`

    def hear(self, event: AgentEvent) -> None:
        turn, name, within = self._turn, event.agent[-1], None
        for call_id in event.within:
            if (parent := turn.find_call(call_id, within)) is not None:
                within = parent.id
        match event:
            case TextDelta() | ReasoningDelta():
                if self._replies.get(within) != (name, event.reply):
                    self._replies[within] = name, event.reply
                    turn.end_text(within)
                turn.write("text" if isinstance(event, TextDelta) else "reasoning", event.text, name, within)
            case ToolStarted(call=call):
                part = turn.find_call(call.id, within)  # a resume starts a call again
                if (
                    part is None
                    or part.call != call
                    or (part.status == "success" and self._is_repeat(part, call))
                ):
                    part = self._add_call(call, name, within)
                turn.update(part.id, status="running", content="")
            case ToolEnded(call=call):
                part = turn.find_call(call.id, within) or turn.add_call(call, name, within)
                turn.end_text(part.id)
                status = "denied" if event.code == "APPROVAL_DENIED" else event.status
                turn.update(part.id, status=status, content=event.content)
            case ApprovalNeeded(call=call, id=str(id)):
                part = turn.find_call(call.id, within) or turn.add_call(call, name, within)
                turn.update(part.id, status="paused", call=call, approval_id=id, approved=None)

    def _is_repeat(self, part: Part, call: ToolCall) -> bool:
        """Say whether the model has made a finished call once more, as opposed to a resume replaying it."""
        parts = self._turn.parts.values()
        if part.within is not None:  # a sub-agent has no history to look at
            return all(each.within != part.id for each in parts)
        made = sum(call in calls_of(each) for each in self._history.messages[self._turn.header.start :])
        return made > sum(each.call == call and each.within is None for each in parts)

    def _add_call(self, call: ToolCall, agent: str, within: str | None) -> Part:
        """Add the other calls of its reply too: they start in any order, and are shown in the model's."""
        for message in reversed(() if within else self._history.messages):
            if call in (calls := calls_of(message)):
                self._turn.restore_text(message, agent)
                return [self._turn.add_call(each, agent, None) for each in calls][calls.index(call)]
        return self._turn.add_call(call, agent, within)


def _for_the_client(error: Exception, turn: Turn, prompt: Message) -> ErrorInfo:
    """Leave out the error's own text, which may hold addresses, data or a vendor's words."""
    code = error.code if isinstance(error, DittoError) else "EXECUTION_FAILED"
    retryable = isinstance(error, AgentError) and error.retryable
    if isinstance(error, UnknownOutcomeError):
        words = IN_DOUBT
    elif turn.refused_attachments(prompt, code, retryable):
        words = f"The model did not take this message ({code}). A new one goes on without its attachments."
    else:
        words = f"The agent could not finish ({code}). The server's log says why."
    return ErrorInfo(code=code, message=words, retryable=retryable or None)
