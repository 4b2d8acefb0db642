"""The Vercel AI SDK's UI messages: what `useChat` sends, the stream that it reads, and its stored shape.

Tool parts are marked `providerExecuted`, or the client would try to run them. Their `toolMetadata` has the
call's true status, which the protocol's own states are too few to tell.
"""

from collections.abc import Iterator, Sequence

from ditto_trio._support.messages import text_of
from ditto_trio.contracts import JsonValue, Media, Message, ToolCall, to_json

from ._asks import Ask, ChatLimits, attachment, decision_of, field, name_in, prompt_of
from ._http import Refusal
from ._stream import Chunk, Encoder, split_prompt
from ._turns import Header, Part, Turn, in_steps

# The client sends decisions only once every other call of the step has an output.
_WAITING = "Waiting for an approval."


class AiSdk(Encoder):
    """One response in the UI message stream."""

    headers = {"x-vercel-ai-ui-message-stream": "v1"}  # noqa: RUF012
    end_marker = "data: [DONE]\n\n"

    def __init__(self, body: dict[str, JsonValue], limits: ChatLimits) -> None:
        super().__init__(_read(body, limits))
        self._lengths: dict[str, int] = {}

    def begin(self, turn: Turn) -> Iterator[Chunk]:
        """Name the answer."""
        yield {"type": "start", "messageId": _answer_id(turn), "messageMetadata": {"status": "running"}}

    def begin_step(self, is_first: bool) -> Iterator[Chunk]:
        """Mark the start of a reply of the top agent."""
        if not is_first:
            yield {"type": "finish-step"}
        yield {"type": "start-step"}

    def text(self, part: Part, old: Part | None) -> Iterator[Chunk]:
        """Send what is new of a text."""
        if part.within is not None:
            # A data part is sent whole each time, so the gaps must grow with it.
            if not part.is_open or len(part.content) > 1.2 * self._lengths.get(part.id, 0):
                self._lengths[part.id] = len(part.content)
                yield _subagent_part(part)
            return
        if old is None:
            yield {"type": f"{part.kind}-start", "id": part.id}
        if delta := part.content[len(old.content) if old else 0 :]:
            yield {"type": f"{part.kind}-delta", "id": part.id, "delta": delta}
        if not part.is_open:
            yield {"type": f"{part.kind}-end", "id": part.id}

    def call(self, part: Part, call: ToolCall) -> Iterator[Chunk]:
        """Send a new call."""
        yield {
            "type": "tool-input-available",
            "toolName": call.name,
            "input": to_json(call.arguments),
        } | _marks(part)

    def result(self, part: Part) -> Iterator[Chunk]:
        """Send what became of a call."""
        if part.status == "denied":
            yield {"type": "tool-output-denied", "toolCallId": part.id}
        elif part.status == "success":
            yield {"type": "tool-output-available", "output": to_json(part.content)} | _marks(part)
        else:
            yield {"type": "tool-output-error", "errorText": text_of(part.content)} | _marks(part)

    def end(self, turn: Turn) -> Iterator[Chunk]:
        """Ask for the approvals, and say how the turn ended."""
        header = turn.header
        for part in turn.parts.values():
            if part.awaits_approval:
                yield {"type": "tool-approval-request", "approvalId": part.approval_id, "toolCallId": part.id}
            elif part.status == "paused":
                yield {"type": "tool-output-available", "output": _WAITING} | _marks(part)
        if turn.parts:
            yield {"type": "finish-step"}
        ending = {"messageMetadata": _ending(header)}
        if header.status in ("finished", "paused"):
            yield {
                "type": "finish",
                "finishReason": "tool-calls" if header.status == "paused" else "stop",
            } | ending
        else:
            yield {"type": "message-metadata"} | ending
            yield {"type": "error", "errorText": header.error.message} if header.error else {"type": "abort"}

    @staticmethod
    def messages(turn: Turn, history: Sequence[Message]) -> Iterator[Chunk]:
        """Give a turn as the client would hold it."""
        text, files = split_prompt(turn.prompt_in(history))
        parts = [*map(_file_part, files), *([{"type": "text", "text": text}] if text else [])]
        yield {"id": turn.header.id, "role": "user", "parts": parts}
        parts = []
        for step in in_steps(turn.parts.values()):
            parts += [{"type": "step-start"}, *(_stored_part(part, turn.header) for part in step)]
        yield {"id": _answer_id(turn), "role": "assistant", "parts": parts, "metadata": _ending(turn.header)}


def _read(body: dict[str, JsonValue], limits: ChatLimits) -> Ask:
    id = name_in(body, "id")
    # The SDK's guide to stored chats has clients send only their last message, under this name.
    messages = [body["message"]] if body.get("message") else field(body, "messages", list)
    if not messages:
        raise Refusal(400, "The request has no message.")
    role = field(last := messages[-1], "role", str)
    if "content" in last and "parts" not in last:
        raise Refusal(
            400, 'A message has "parts", such as [{"type": "text", "text": "Hi"}], and no "content".'
        )
    parts = field(last, "parts", list)
    if role == "user":
        prompt = prompt_of([_piece(part, limits) for part in parts], limits)
        again = body.get("trigger") == "regenerate-message"
        return Ask(
            conversation_id=id, message_id=name_in(last, "id", required=False), prompt=prompt, again=again
        )
    answers = [
        field(part, "approval", dict)
        for part in parts
        if field(part, "state", str, "") == "approval-responded"
    ]
    return Ask(conversation_id=id, decisions=[decision_of(field(each, "id", str), each) for each in answers])


def _piece(part: JsonValue, limits: ChatLimits) -> str | Media:
    match kind := field(part, "type", str):
        case "text":
            return field(part, "text", str)
        case "file":
            media_type, name = field(part, "mediaType", str, None), field(part, "filename", str, None)
            return attachment(field(part, "url", str), media_type, name, limits)
    if kind.startswith("data-"):  # the application's own, which the SDK keeps from models too
        return ""
    raise Refusal(400, f"A user's message may hold text and files, not {kind[:40]!r}.")


def _answer_id(turn: Turn) -> str:
    return f"{turn.header.id}-answer"


def _ending(header: Header) -> Chunk:
    # Null, because the client merges this into what an earlier attempt left.
    ending: Chunk = {"status": header.status, "error": to_json(header.error)}
    return ending if header.output is None else ending | {"output": header.output}


def _marks(part: Part) -> Chunk:
    metadata = {"status": part.status, "agent": part.agent, "within": part.within}
    return {"toolCallId": part.id, "providerExecuted": True, "toolMetadata": metadata}


def _file_part(media: Chunk) -> Chunk:
    kind = media.get("mediaType") or "application/octet-stream"
    part = {
        "type": "file",
        "mediaType": kind,
        "url": media.get("url") or f"data:{kind};base64,{media['data']}",
    }
    return part | {"filename": media["name"]} if "name" in media else part


def _subagent_part(part: Part) -> Chunk:
    data = {"agent": part.agent, "within": part.within, "kind": part.kind, "text": part.content}
    return {"type": "data-subagent", "id": part.id, "data": data}


def _stored_part(part: Part, header: Header) -> Chunk:
    if part.call is None:
        text = {"type": part.kind, "text": part.content, "state": "streaming" if part.is_open else "done"}
        return text if part.within is None else _subagent_part(part)
    state: Chunk
    if part.awaits_approval and header.status == "paused":
        state = {"state": "approval-requested", "approval": {"id": part.approval_id}}
    elif part.status == "denied":
        state = {"state": "output-denied", "approval": {"id": part.approval_id or part.id, "approved": False}}
    elif part.status == "success":
        state = {"state": "output-available", "output": to_json(part.content)}
    elif header.status == "paused" and part.is_open:
        state = {"state": "output-available", "output": _WAITING}
    elif part.is_open:
        state = {"state": "input-available"}
    else:
        state = {"state": "output-error", "errorText": text_of(part.content)}
    return {"type": f"tool-{part.call.name}", "input": to_json(part.call.arguments)} | state | _marks(part)
