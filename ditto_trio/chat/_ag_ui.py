"""AG-UI: what `HttpAgent` sends, the events that it reads, and its messages.

An approval is an interrupt, answered in the next request's `resume`. A sub-agent's run has the id of the call
that started it. The client's `tools`, `context` and `state` are not used.
"""

import json
from collections.abc import Iterator, Sequence

from ditto_trio._support.messages import text_of
from ditto_trio.contracts import JsonValue, Media, Message, ToolCall, to_json

from ._asks import Ask, ChatLimits, Decision, attachment, decision_of, field, name_in, prompt_of
from ._http import Refusal
from ._stream import Chunk, Encoder, split_prompt
from ._turns import Part, Turn

_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class AgUi(Encoder):
    """One run in AG-UI's events."""

    def __init__(self, body: dict[str, JsonValue], limits: ChatLimits) -> None:
        super().__init__(_read(body, limits))
        self._run = {"threadId": self.ask.conversation_id, "runId": name_in(body, "runId", required=False)}
        self._started: set[str] = set()  # the sub-agents of this run
        self._subagents: list[str] = []  # those that have not ended

    def begin(self, turn: Turn) -> Iterator[Chunk]:
        """Start the run."""
        self._turn = turn
        yield {"type": "RUN_STARTED"} | self._run

    def begin_step(self, is_first: bool) -> Iterator[Chunk]:
        """Send nothing, as each reply is a message of its own."""
        yield from ()

    def text(self, part: Part, old: Part | None) -> Iterator[Chunk]:
        """Send what is new of a text."""
        yield from self._start_subagent(part)
        shared, reasons = {"messageId": part.id} | _owner(part), part.kind == "reasoning"
        kind = "REASONING_MESSAGE" if reasons else "TEXT_MESSAGE"
        if old is None:
            if reasons:
                yield {"type": "REASONING_START"} | shared
            yield {"type": f"{kind}_START", "role": "reasoning" if reasons else "assistant"} | shared
        if delta := part.content[len(old.content) if old else 0 :]:
            yield {"type": f"{kind}_CONTENT", "delta": delta} | shared
        if not part.is_open:
            yield {"type": f"{kind}_END"} | shared
            if reasons:
                yield {"type": "REASONING_END"} | shared

    def call(self, part: Part, call: ToolCall) -> Iterator[Chunk]:
        """Send a new call."""
        yield from self._start_subagent(part)
        shared, parent = {"toolCallId": part.id} | _owner(part), _call_message_id(self._turn, part)
        yield {"type": "TOOL_CALL_START", "toolCallName": call.name, "parentMessageId": parent} | shared
        yield {"type": "TOOL_CALL_ARGS", "delta": json.dumps(to_json(call.arguments))} | shared
        yield {"type": "TOOL_CALL_END"} | shared

    def result(self, part: Part) -> Iterator[Chunk]:
        """Send what became of a call."""
        yield from self._start_subagent(part)
        if part.id in self._subagents:
            self._subagents.remove(part.id)
            failure = {"type": "SUBAGENT_ERROR", "message": text_of(part.content), "code": part.status}
            yield ({"type": "SUBAGENT_FINISHED"} if part.status == "success" else failure) | {
                "subagentRunId": part.id
            }
        result = _result(self._turn, part)
        yield {"type": "TOOL_CALL_RESULT", "messageId": result.pop("id")} | result

    def _start_subagent(self, part: Part) -> Iterator[Chunk]:
        if part.within is None or part.within in self._started:
            return
        call = self._turn.parts[part.within]
        yield from self._start_subagent(call)
        self._subagents.append(call.id)
        self._started.add(call.id)
        started = {
            "type": "SUBAGENT_STARTED",
            "subagentRunId": call.id,
            "name": part.agent,
            "parentToolCallId": call.id,
        }
        yield started | {"parentSubagentRunId": call.within} if call.within else started

    def end(self, turn: Turn) -> Iterator[Chunk]:
        """End the run, with an interrupt for each approval."""
        for id in reversed(self._subagents):
            yield {"type": "SUBAGENT_FINISHED", "subagentRunId": id, "outcome": {"type": "suspended"}}
        if error := turn.header.error:
            yield {"type": "RUN_ERROR", "message": error.message, "code": error.code}
        elif interrupts := interrupts_of(turn):
            yield {
                "type": "RUN_FINISHED",
                "outcome": {"type": "interrupt", "interrupts": interrupts},
            } | self._run
        else:
            outcome = "success" if turn.header.status == "finished" else "cancelled"
            result = {} if turn.header.output is None else {"result": turn.header.output}
            yield {"type": "RUN_FINISHED", "outcome": {"type": outcome}} | result | self._run

    @staticmethod
    def messages(turn: Turn, history: Sequence[Message]) -> Iterator[Chunk]:
        """Give a turn as the client would hold it."""
        text, files = split_prompt(turn.prompt_in(history))
        parts = [*map(_file_part, files), *([{"type": "text", "text": text}] if text else [])]
        yield {"id": turn.header.id, "role": "user", "content": parts if files else text}
        for part in turn.parts.values():
            if part.call is None:
                role = "assistant" if part.kind == "text" else "reasoning"
                yield {"id": part.id, "role": role, "content": part.content} | _owner(part)
                continue
            function = {"name": part.call.name, "arguments": json.dumps(to_json(part.call.arguments))}
            calls = [{"id": part.id, "type": "function", "function": function}]
            yield {"id": _call_message_id(turn, part), "role": "assistant", "toolCalls": calls} | _owner(part)
            if not part.is_open:
                yield _result(turn, part)


def interrupts_of(turn: Turn) -> list[Chunk]:
    """Give the approvals that a paused turn waits for."""
    return [
        {
            "id": part.approval_id,
            "reason": "tool_call",
            "message": f"Approve {part.call.name}?",
            "toolCallId": part.id,
            "responseSchema": _DECISION,
        }
        for part in turn.parts.values()
        if part.call and part.awaits_approval and turn.header.status == "paused"
    ]


def _read(body: dict[str, JsonValue], limits: ChatLimits) -> Ask:
    id, messages = name_in(body, "threadId"), field(body, "messages", list, [])
    decisions = [_decision(entry) for entry in field(body, "resume", list, [])]
    if not messages and not decisions:
        raise Refusal(400, "The request has no message.")
    if not messages or field(last := messages[-1], "role", str) != "user":
        return Ask(conversation_id=id, decisions=decisions)
    parts = last.get("content")
    pieces = (
        [_piece(part, limits) for part in parts] if isinstance(parts, list) else [field(last, "content", str)]
    )
    message_id = name_in(last, "id", required=False)
    return Ask(
        conversation_id=id, message_id=message_id, prompt=prompt_of(pieces, limits), decisions=decisions
    )


def _decision(entry: JsonValue) -> Decision:
    id = field(entry, "interruptId", str)
    if field(entry, "status", str) != "resolved":
        return Decision(id, False, None)
    payload = entry.get("payload")
    return decision_of(
        id, {"approved": payload} if isinstance(payload, bool) else field(entry, "payload", dict)
    )


def _piece(part: JsonValue, limits: ChatLimits) -> str | Media:
    kind = field(part, "type", str)
    if kind == "text":
        return field(part, "text", str)
    if kind == "binary":  # as clients before 1.0 send a file
        source, described, data = part, part, field(part, "data", str, "")
        address = f"data:;base64,{data}" if data else field(part, "url", str)
    else:
        source, described = field(part, "source", dict), part.get("metadata")
        address = ("data:;base64," if source.get("type") == "data" else "") + field(source, "value", str)
    name = field(described, "filename", str, None) if isinstance(described, dict) else None
    return attachment(address, field(source, "mimeType", str, None), name, limits)


def _owner(part: Part) -> Chunk:
    return {} if part.within is None else {"subagentRunId": part.within}


def _call_message_id(turn: Turn, part: Part) -> str:
    return f"{turn.header.id}-{part.id}"


def _result(turn: Turn, part: Part) -> Chunk:
    message = {"id": f"{_call_message_id(turn, part)}-result", "role": "tool", "toolCallId": part.id}
    return message | {"content": text_of(part.content), "metadata": {"status": part.status}} | _owner(part)


def _file_part(media: Chunk) -> Chunk:
    source = (
        {"type": "url", "value": media["url"]} if "url" in media else {"type": "data", "value": media["data"]}
    )
    if kind := media.get("mediaType", ""):
        source["mimeType"] = kind
    return {"type": "image" if kind.startswith("image/") else "document", "source": source}
