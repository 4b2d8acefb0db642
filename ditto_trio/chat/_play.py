"""Running the agent for one turn, and noting in the turn what it does."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ditto_trio._support.messages import text_of
from ditto_trio.agents import (
    Agent,
    AgentEvent,
    ApprovalNeeded,
    Conversation,
    ReasoningDelta,
    TextDelta,
    ToolEnded,
    ToolStarted,
)
from ditto_trio.checkpoints import RunPausedError, UnknownOutcomeError
from ditto_trio.contracts import DittoError, ErrorInfo, RunStoppedError, RuntimeClosedError, ToolCall

from ._hold import Hold
from ._turns import Turn, TurnStatus, calls_of

logger = logging.getLogger("ditto_trio.chat")

IN_DOUBT = "A tool was cut off and may have had its effect, so it is not run again. Send a new message."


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
        status = "finished"
    except RunPausedError:
        status = "paused"
    except RunStoppedError as stop:
        status = "stopped" if stop.reason == "stopped" else "interrupted"
    except RuntimeClosedError:
        pass
    except Exception as error:
        logger.error("A turn of the agent %r failed", agent.name, exc_info=error)
        status, failure = "failed", _for_the_client(error)
    finally:
        # A stream drops events during a stop, and has none for what a resume restores.
        messages = history.messages[turn.header.start :]
        turn.follow(messages)
        if status == "finished" and not any(part.kind == "text" for part in turn.last_reply()):
            turn.write("text", text_of(messages[-1].content), agent.name, None)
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
                if part is None or part.call != call or part.status == "success":
                    # Calls start in any order, and are shown in the model's.
                    calls = [call] if within else self._calls_beside(call)
                    part = [turn.add_call(each, name, within) for each in calls][calls.index(call)]
                turn.update(part.id, status="running", content="")
            case ToolEnded(call=call):
                part = turn.find_call(call.id, within) or turn.add_call(call, name, within)
                turn.end_text(part.id)
                status = "denied" if event.code == "APPROVAL_DENIED" else event.status
                turn.update(part.id, status=status, content=event.content)
            case ApprovalNeeded(call=call, id=str(id)):
                part = turn.find_call(call.id, within) or turn.add_call(call, name, within)
                turn.update(part.id, status="paused", call=call, approval_id=id, approved=None)

    def _calls_beside(self, call: ToolCall) -> list[ToolCall]:
        for message in reversed(self._history.messages):
            if call in (calls := calls_of(message)):
                return calls
        return [call]


def _for_the_client(error: Exception) -> ErrorInfo:
    """Leave out the error's own text, which may hold addresses, data or a vendor's words."""
    code = error.code if isinstance(error, DittoError) else "EXECUTION_FAILED"
    if isinstance(error, UnknownOutcomeError):
        words = IN_DOUBT
    else:
        words = f"The agent could not finish ({code}). The server's log says why."
    return ErrorInfo(code=code, message=words)
