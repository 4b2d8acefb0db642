"""Gemini's generateContent API."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.dialects import Dialect
from ditto_trio._support.messages import text_of
from ditto_trio.contracts import JsonValue, Message, ToolCall, Usage

from .._checks import require
from .._contracts import ActionDescriptor, SampleInput
from ._parts import File, Format, parts_of, split_result
from ._reply import Finish, Reply
from ._request import (
    Call,
    Request,
    alternating,
    answered_id,
    array,
    calls_of,
    encode_actions,
    encode_messages,
    items,
    note,
    present,
    replay_of,
    reply_text,
)

# What Google documents for a call that the model did not make itself. Gemini 3 refuses one with no signature.
_NO_SIGNATURE = "skip_thought_signature_validator"
_OPENING = items([{"text": "(Earlier messages are left out.)"}])


class _Encoded(NamedTuple):
    role: str
    parts: bytes  # of a tool message: its media
    calls: Mapping[str, bytes] = {}  # our id -> the fields by which a result names that call
    answers: str = ""
    response: bytes = b""


def build(call: Call) -> Request:
    """Give the HTTP request for a call."""
    generation, model = call.generation, call.model.removeprefix("models/")
    needs_signature = not model.startswith(("gemini-1", "gemini-2"))
    encoded = encode_messages(call.messages, _encoder(call.dialect, needs_signature))
    system = [each.parts for each in encoded if each.role == "system" and each.parts]
    functions = encode_actions(call.actions, _function)
    settings = present(
        temperature=generation.temperature,
        topP=generation.top_p,
        topK=generation.top_k,
        maxOutputTokens=generation.max_tokens,
        stopSequences=generation.stop or None,
        seed=generation.seed,
        responseMimeType=None if call.schema is None else "application/json",
        responseJsonSchema=call.schema,
        candidateCount=1 if "candidateCount" in (call.options.get("generationConfig") or {}) else None,
    )
    body = present(
        systemInstruction=b'{"parts":%b}' % array(system) if system else None,
        contents=alternating(_turns([each for each in encoded if each.role != "system"]), "parts"),
        tools=functions and b'[{"functionDeclarations":%b}]' % functions,
        toolConfig={"functionCallingConfig": {"mode": "ANY"}} if call.must_act else None,
        generationConfig=settings or None,
    )
    method = "streamGenerateContent?alt=sse" if call.stream else "generateContent"
    return Request(f"/models/{quote(model, safe='')}:{method}", body)


def _turns(encoded: list[_Encoded]) -> Iterator[tuple[str, bytes]]:
    # A call must follow a user's turn, which trimming may have taken away.
    if encoded and encoded[0].role == "model":
        yield "user", _OPENING
    calls: Mapping[str, bytes] = {}
    media: list[tuple[str, bytes]] = []  # held back, so that a turn's results stay together
    for each in encoded:
        if each.role == "tool":
            require(
                each.answers in calls, "a tool message must follow the assistant message that asked for it"
            )
            yield "user", b'{"functionResponse":{%b,"response":%b}}' % (calls[each.answers], each.response)
            media.append(("user", each.parts))
            continue
        yield from media
        yield each.role, each.parts
        calls, media = each.calls or calls, []
    yield from media


def _function(action: ActionDescriptor, schema: JsonValue) -> JsonValue:
    return present(name=action.name, description=action.description, parametersJsonSchema=schema)


def _file(file: File, _: Dialect) -> JsonValue:
    if file.data:
        return {"inlineData": {"mimeType": file.media_type, "data": file.data}}
    return {"fileData": {"mimeType": file.media_type, "fileUri": file.url}}


_FORMAT = Format(
    lambda part: part.keys() == {"text"} or "inlineData" in part or "fileData" in part,
    lambda text: {"text": text},
    _file,
)


@functools.lru_cache(maxsize=64)
def _encoder(dialect: Dialect, needs_signature: bool) -> Callable[[Message], _Encoded]:
    def encode(message: Message) -> _Encoded:
        parts = parts_of(message, _FORMAT, dialect)
        if message.role == "assistant":
            parts = _model_parts(message, parts, needs_signature)
            names = [dump_json(present(id=c.get("id"), name=c["name"]))[1:-1] for c in _function_calls(parts)]
            ids = [call["id"] for call in calls_of(message)]
            return _Encoded("model", items(parts), dict(zip(ids, names, strict=True)))
        if message.role != "tool":
            return _Encoded(message.role, items(parts or _text_parts(text_of(message.content))))
        text, media = split_result(message, parts)
        response = {"error" if note(message, "isError") else "output": text}
        return _Encoded("tool", items(media), answers=answered_id(message), response=dump_json(response))

    return encode


def _text_parts(text: str) -> list[JsonValue]:
    return [{"text": text}] if text else []


def _function_calls(parts: list[JsonValue]) -> list[JsonValue]:
    return [part["functionCall"] for part in parts if "functionCall" in part]


def _model_parts(message: Message, own: list[JsonValue] | None, needs_signature: bool) -> list[JsonValue]:
    calls = [{"name": call["name"], "args": call.get("arguments", {})} for call in calls_of(message)]
    replay: list[JsonValue] = replay_of(message, GeminiReply.kind) or []
    spoken = [part for part in replay if not part.get("thought")]
    said = "".join(part.get("text", "") for part in spoken)
    called = [{"name": call["name"], "args": call.get("args") or {}} for call in _function_calls(replay)]
    empty = not said.strip() and all("text" in part for part in spoken)
    # The original parts stand for the message only as long as nobody has edited it.
    if not empty and said == message.content and called == calls:
        return replay
    rebuilt: list[JsonValue] = [{"functionCall": call} for call in calls]
    if rebuilt and needs_signature:
        rebuilt[0]["thoughtSignature"] = _NO_SIGNATURE
    return [*(own or _text_parts(reply_text(message))), *rebuilt]


class GeminiReply(Reply):
    """Reads responses, each of which holds whole parts. The stream has no end marker."""

    kind = "gemini"
    finishes: ClassVar[dict[str, Finish]] = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "length"}

    def __init__(self, request: SampleInput) -> None:
        super().__init__(request)
        self._parts: list[dict[str, Any]] = []

    def take_event(self, event: dict[str, Any]) -> None:
        """Read one response."""
        self.model = event.get("modelVersion") or self.model
        self.reason = (event.get("promptFeedback") or {}).get("blockReason") or self.reason
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                self.reason = candidate.get("finishReason") or self.reason
                for part in (candidate.get("content") or {}).get("parts") or ():
                    self.started = True
                    self.say(part.get("text"), reasoning=bool(part.get("thought")))
                    self._parts.append(part)
        # Counts that come before the end are of part of the reply.
        if self.reason and (usage := event.get("usageMetadata")):
            written = [usage[key] for key in ("candidatesTokenCount", "thoughtsTokenCount") if key in usage]
            read = [usage[key] for key in ("promptTokenCount", "toolUsePromptTokenCount") if key in usage]
            self.usage = Usage(
                input_tokens=sum(read) if read else None,
                output_tokens=sum(written) if written else None,
                total_tokens=usage.get("totalTokenCount"),
                reasoning_tokens=usage.get("thoughtsTokenCount"),
                cached_input_tokens=usage.get("cachedContentTokenCount"),
            )

    def take_whole(self, body: dict[str, Any]) -> None:
        """Read the one response."""
        self.take_event(body)

    def conclude(self) -> tuple[list[ToolCall], JsonValue]:
        """Give the calls, and the parts if they hold more than plain text."""
        calls = [self.call(c.get("id"), c["name"], c.get("args", {})) for c in _function_calls(self._parts)]
        # The API may send an empty text part, but does not take one back.
        parts = [part for part in self._parts if part != {"text": ""}]
        return calls, parts if any(part.keys() != {"text"} for part in parts) else None
