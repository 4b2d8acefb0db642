"""What people see of a conversation: turns, each made of parts.

A model's history lacks much that a reader needs: reasoning, the work of sub-agents, approvals, and how each
turn ended. So turns are kept beside it. On what became of a tool call, the history has the last word.
"""

import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, TypeAlias

from ditto_trio._support.contract import Contract
from ditto_trio._support.messages import media_in, text_of
from ditto_trio.contracts import ErrorInfo, JsonValue, Message, ToolCall, from_json

TurnStatus: TypeAlias = Literal["running", "finished", "paused", "stopped", "failed", "interrupted"]

_REFUSALS = ("INVALID_INPUT", "PROVIDER_HTTP_ERROR")
_NO_RESULT = {
    "cancelled": "This call was stopped. It may have done part of its work.",
    "unknown": "No result came for this call. It may have had its effect, so check first.",
    "denied": "This call was not approved, so it did not run.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Part(Contract):
    """A piece of an answer. `within` is the id of the call whose sub-agent made it.

    Text and reasoning are "running" and then "success". A tool call has the status of its result.
    """

    id: str
    kind: Literal["text", "reasoning", "tool"]
    agent: str = ""
    within: str | None = None
    status: str = "running"
    content: JsonValue = ""
    call: ToolCall | None = None
    approval_id: str | None = None
    approved: bool | None = None

    @property
    def is_open(self) -> bool:
        """Whether more is to come."""
        return self.status in ("running", "paused")

    @property
    def awaits_approval(self) -> bool:
        """Whether this call is the one that a person must decide on."""
        return self.status == "paused" and self.approval_id is not None and self.approved is None


@dataclass(frozen=True, slots=True, kw_only=True)
class Header(Contract):
    """A turn without its parts. `start` is the place of its prompt in the history.

    `prompt` is kept here only while the history lacks it. `output` is a typed answer.
    """

    id: str
    start: int
    status: TurnStatus = "running"
    run_id: str | None = None
    prompt: Message | None = None
    error: ErrorInfo | None = None
    output: JsonValue = None


@dataclass(slots=True)
class Turn:
    """A user's message and all that it led to. Its values are replaced, never changed in place."""

    header: Header
    parts: dict[str, Part] = field(default_factory=dict)

    def prompt_in(self, messages: Sequence[Message]) -> Message:
        """Give the user's message, from the history of the whole conversation."""
        return self.header.prompt or messages[self.header.start]

    def write(self, kind: Literal["text", "reasoning"], text: str, agent: str, within: str | None) -> None:
        """Add to the text that an agent is writing, or begin a new one."""
        last = self._last(within)
        if last is not None and last.kind == kind and last.is_open:
            self.update(last.id, content=last.content + text)
        elif text:
            id = uuid.uuid4().hex
            self._add(Part(id=id, kind=kind, agent=agent, within=within, content=text))

    def find_call(self, call_id: str, within: str | None) -> Part | None:
        """Give the latest call with this id. A model may use an id again once it no longer sees the first."""
        calls = (part for part in reversed(self.parts.values()) if part.within == within)
        return next((part for part in calls if part.call and part.call.id == call_id), None)

    def add_call(self, call: ToolCall, agent: str, within: str | None) -> Part:
        """Add a call, as running."""
        id = call.id if within is None else f"{within}/{call.id}"
        if id in self.parts:
            id = f"{id}-{len(self.parts)}"
        self._add(Part(id=id, kind="tool", agent=agent, within=within, call=call))
        return self.parts[id]

    def update(self, id: str, **changes: JsonValue) -> None:
        """Replace a part by a changed copy."""
        if (changed := replace(self.parts[id], **changes)) != self.parts[id]:
            self.parts[id] = changed

    def end_text(self, within: str | None) -> None:
        """End the text that the top agent, or the sub-agent of one call, is writing."""
        if (last := self._last(within)) is not None and last.kind != "tool":
            self.update(last.id, status="success")

    def last_reply(self) -> list[Part]:
        """Give what has been written since the last call."""
        parts = list(self.parts.values())
        calls = [place for place, part in enumerate(parts) if part.kind == "tool"]
        return [part for part in parts[calls[-1] + 1 if calls else 0 :] if part.within is None]

    def take_back(self) -> None:
        """Remove each agent's last reply, unless something came of it. The model may write it again.

        A reply is saved here before its run stores it, so even a whole one, with calls, may be lost.
        """
        parents = {part.within for part in self.parts.values()}
        latest = {part.id for step in in_steps(self.parts.values())[-1:] for part in step}
        for within in parents:
            if within is not None and within not in latest:
                continue
            texts_only = False
            for part in [part for part in reversed(self.parts.values()) if part.within == within]:
                led_nowhere = part.status in ("unknown", "not_started") and not part.approval_id
                if part.call and (texts_only or not led_nowhere or part.id in parents):
                    break
                texts_only = part.call is None
                del self.parts[part.id]

    def restore_text(self, reply: Message, agent: str) -> None:
        """Show the text of the latest reply if none was heard, as when a resume restores it."""
        if not any(part.kind == "text" for part in self.last_reply()) and reply.content:
            self.write("text", text_of(reply.content), agent, None)

    def refused_attachments(self, prompt: Message, code: str, retryable: bool | None) -> bool:
        """Say whether such an error means that the model may not take the prompt's files."""
        return code in _REFUSALS and not retryable and not self.parts and bool(media_in(prompt.content))

    def follow(self, messages: Sequence[Message]) -> None:
        """Take the calls and their results from this turn's messages in the history."""
        unmatched = defaultdict[str, deque[Part]](deque)
        for part in self.parts.values():
            if part.call and part.within is None:
                unmatched[part.call.id].append(part)
        latest: dict[str, Part] = {}
        for message in messages:
            notes = message.metadata or {}
            if (calls := calls_of(message)) and not unmatched[calls[0].id]:
                self.restore_text(message, "")
            for call in calls:
                known = unmatched[call.id]
                latest[call.id] = known.popleft() if known else self.add_call(call, "", None)
            if message.role == "tool":
                status = "denied" if notes.get("denied") else notes.get("status", "success")
                self.update(latest[notes["actionRequestId"]].id, status=status, content=message.content)

    def end(self, status: TurnStatus, error: ErrorInfo | None = None) -> None:
        """Record the ending, after which no part says that it is running."""
        self.header = replace(self.header, status=status, error=error)
        for part in list(self.parts.values()):
            if part.kind != "tool":
                self.update(part.id, status="success")
            elif status == "paused":
                self.update(part.id, status="paused" if part.is_open else part.status)
            elif part.is_open:
                waited = part.status == "paused" and not part.approved
                outcome = "denied" if waited and part.approval_id else "cancelled" if waited else "unknown"
                self.update(part.id, status=outcome, content=_NO_RESULT[outcome])

    def _last(self, within: str | None) -> Part | None:
        return next((part for part in reversed(self.parts.values()) if part.within == within), None)

    def _add(self, part: Part) -> None:
        self.end_text(part.within)
        self.parts[part.id] = part


def calls_of(message: Message) -> list[ToolCall]:
    """Give the calls that a reply asks for."""
    return [from_json(ToolCall, call) for call in (message.metadata or {}).get("actionRequests", ())]


def with_outcomes(turn: Turn, messages: Iterable[Message]) -> Iterator[Message]:
    """Give an ended turn's messages, with a result for each call that was still waiting or about to start."""
    for message in messages:
        notes = message.metadata or {}
        if notes.get("status") in ("paused", "not_started"):
            part = turn.find_call(notes["actionRequestId"], None)
            if part is not None and part.status in _NO_RESULT:
                marks = (
                    {"status": "failed", "denied": True}
                    if part.status == "denied"
                    else {"status": part.status}
                )
                message = replace(message, content=_NO_RESULT[part.status], metadata={**notes, **marks})
        yield message


def turns_of(messages: Sequence[Message], start: int) -> list[Turn]:
    """Make turns of the messages from `start` on, which were written with nobody watching the events."""
    prompts = [
        place
        for place, message in enumerate(messages[start:], start)
        if message.role == "user" and not (message.metadata or {}).get("retry")
    ]
    turns = []
    for first, end in pairwise([*prompts, len(messages)]):
        turn = Turn(Header(id=f"message-{first}", start=first))
        for place, message in enumerate(messages[first:end], first):
            if message.role == "assistant" and (text := text_of(message.content)):
                turn.parts[f"text-{place}"] = Part(id=f"text-{place}", kind="text", content=text)
            for call in calls_of(message):
                turn.add_call(call, "", None)
        turn.follow(messages[first:end])
        turn.end("finished")
        turns.append(turn)
    return turns


def in_steps(parts: Iterable[Part]) -> list[list[Part]]:
    """Group parts by the reply of the top agent that they belong to."""
    steps: list[list[Part]] = []
    called = False
    for part in parts:
        if not steps or (part.within is None and part.kind != "tool" and called):
            steps.append([])
            called = False
        steps[-1].append(part)
        called = called or part.kind == "tool"
    return steps
