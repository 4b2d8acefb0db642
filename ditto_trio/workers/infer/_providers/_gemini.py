"""Gemini's generateContent API."""

from typing import Any, ClassVar
from urllib.parse import quote

from ditto_trio.config import ProviderConfig
from ditto_trio.contracts import JsonValue, Message, ToolCall, Usage

from .._checks import require
from .._contracts import GenerationConfig, SampleInput
from .._text import text_of
from ._reply import Finish, Reply, new_call_id
from ._request import Request, add_turn, answered_id, calls_of, native_parts, note, present, replay_of

# What Google documents for a call that the model did not make itself. Gemini 3 refuses one with no signature.
_NO_SIGNATURE = "skip_thought_signature_validator"


def build(
    request: SampleInput, model: str, config: ProviderConfig, *, stream: bool, must_act: bool
) -> Request:
    """Give the HTTP request for a call."""
    generation, model = request.generation or GenerationConfig(), model.removeprefix("models/")
    system: list[JsonValue] = []
    turns: list[dict[str, Any]] = []
    sent_calls: dict[str, JsonValue] = {}
    for message in request.messages:
        if message.role == "system":
            system += _parts(message.content)
        elif message.role == "assistant":
            parts = _model_parts(message, needs_signature=not model.startswith(("gemini-1", "gemini-2")))
            ids = [call["id"] for call in calls_of(message)]
            sent_calls.update(zip(ids, _function_calls(parts), strict=True))
            add_turn(turns, "model", "parts", parts)
        elif message.role == "tool":
            add_turn(turns, "user", "parts", [_result(message, sent_calls)])
        else:
            add_turn(turns, "user", "parts", _parts(message.content))
    functions = [
        present(name=a.name, description=a.description, parametersJsonSchema=a.input_schema)
        for a in request.actions or ()
    ]
    settings = present(
        temperature=generation.temperature,
        topP=generation.top_p,
        topK=generation.top_k,
        maxOutputTokens=generation.max_tokens,
        stopSequences=generation.stop or None,
        seed=generation.seed,
        responseMimeType=None if request.output_schema is None else "application/json",
        responseJsonSchema=request.output_schema,
    )
    body = present(
        systemInstruction={"parts": system} if system else None,
        contents=turns,
        tools=[{"functionDeclarations": functions}] if functions else None,
        toolConfig={"functionCallingConfig": {"mode": "ANY"}} if must_act else None,
        generationConfig=settings or None,
    )
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return Request(
        f"/models/{quote(model, safe='')}:{method}", present(**{"x-goog-api-key": config.api_key}), body
    )


def _parts(content: JsonValue) -> list[JsonValue]:
    parts = native_parts(
        content,
        lambda part: part.keys() == {"text"} or "inlineData" in part or "fileData" in part,
        lambda text: {"text": text},
    )
    return parts or ([{"text": text}] if (text := text_of(content)) else [])


def _function_calls(parts: list[JsonValue]) -> list[JsonValue]:
    return [part["functionCall"] for part in parts if "functionCall" in part]


def _model_parts(message: Message, *, needs_signature: bool) -> list[JsonValue]:
    calls = [{"name": call["name"], "args": call.get("arguments", {})} for call in calls_of(message)]
    replay: list[JsonValue] = replay_of(message, GeminiReply.kind) or []
    said = "".join(part.get("text", "") for part in replay if not part.get("thought"))
    called = [{"name": call["name"], "args": call.get("args") or {}} for call in _function_calls(replay)]
    # The original parts stand for the message only as long as nobody has edited it.
    if replay and said == message.content and called == calls:
        return replay
    rebuilt: list[JsonValue] = [{"functionCall": call} for call in calls]
    if rebuilt and needs_signature:
        rebuilt[0]["thoughtSignature"] = _NO_SIGNATURE
    return [*_parts(message.content), *rebuilt]


def _result(message: Message, sent_calls: dict[str, JsonValue]) -> JsonValue:
    call = sent_calls.get(answered_id(message), {})
    require(call, "a tool message must follow the assistant message that asked for it")
    response = {"error" if note(message, "isError") else "output": text_of(message.content)}
    return {"functionResponse": present(id=call.get("id"), name=call["name"], response=response)}


class GeminiReply(Reply):
    """Reads responses, each of which holds whole parts. The stream has no end marker."""

    kind = "gemini"
    finishes: ClassVar[dict[str, Finish]] = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "length"}

    def __init__(self) -> None:
        super().__init__()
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
            self.usage = Usage(
                input_tokens=usage.get("promptTokenCount"),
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
        calls = [
            ToolCall(
                id=call.get("id") or new_call_id(),
                name=call["name"],
                arguments=self.arguments(call["name"], call.get("args", {})),
            )
            for call in _function_calls(self._parts)
        ]
        # The API may send an empty text part, but does not take one back.
        parts = [part for part in self._parts if part != {"text": ""}]
        return calls, parts if any(part.keys() != {"text"} for part in parts) else None
