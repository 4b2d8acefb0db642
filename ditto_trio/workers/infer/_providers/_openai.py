"""OpenAI's chat completions, as vLLM, Ollama, llama.cpp, DeepSeek and others also speak it."""

from typing import Any, ClassVar

from ditto_trio.config import ProviderConfig
from ditto_trio.contracts import JsonValue, Message, ToolCall, Usage

from .._contracts import GenerationConfig, InferError, SampleInput
from .._text import json_text, text_of
from ._reply import Finish, Reply, join, new_call_id
from ._request import Request, answered_id, calls_of, closed_schema, native_parts, present, replay_of

_NATIVE_PARTS = ("text", "image_url", "input_audio", "file", "video_url")
_STRICT_LIMITS = (
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
)
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_FAILURES = ("content_filter", "error", "abort", "insufficient_system_resource")


def build(
    request: SampleInput, model: str, config: ProviderConfig, *, stream: bool, must_act: bool
) -> Request:
    """Give the HTTP request for a call."""
    generation = request.generation or GenerationConfig()
    tools = [
        {
            "type": "function",
            "function": present(name=a.name, description=a.description, parameters=a.input_schema),
        }
        for a in request.actions or ()
    ]
    body = present(
        model=model,
        messages=[_message(message) for message in request.messages],
        stream=stream,
        stream_options={"include_usage": True} if stream else None,
        tools=tools or None,
        tool_choice="required" if must_act else None,
        response_format=None if request.output_schema is None else _response_format(request.output_schema),
        temperature=generation.temperature,
        top_p=generation.top_p,
        top_k=generation.top_k,
        stop=generation.stop or None,
        seed=generation.seed,
        **{str(config.max_tokens_field): generation.max_tokens},
    )
    return Request(
        "/chat/completions", {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}, body
    )


def _response_format(schema: JsonValue) -> JsonValue:
    strict = schema.get("type") == "object" and closed_schema(schema, keep=_STRICT_LIMITS, all_required=True)
    return {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": strict or schema, "strict": bool(strict)},
    }


def _message(message: Message) -> dict[str, JsonValue]:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": answered_id(message), "content": text_of(message.content)}
    parts = native_parts(
        message.content,
        lambda part: part.get("type") in _NATIVE_PARTS and part["type"] in part,
        lambda text: {"type": "text", "text": text},
    )
    sent = present(role=message.role, name=message.name, content=parts or text_of(message.content))
    if message.role == "assistant":
        replay = replay_of(message, OpenAiReply.kind) or {}
        sent.update(replay.get("message", {}))
        if calls := calls_of(message):
            sent["content"] = sent["content"] or None
            sent["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": json_text(call.get("arguments", {}))},
                    **replay.get("calls", {}).get(call["id"], {}),
                }
                for call in calls
            ]
    return sent


class _Call:
    def __init__(self, id: str | None) -> None:
        self.id = id or new_call_id()
        self.name = ""
        self.arguments: list[str] = []
        self.extra: dict[str, JsonValue] = {}


class OpenAiReply(Reply):
    """Reads chat completion chunks."""

    kind = "openai-compatible"
    finishes: ClassVar[dict[str, Finish]] = {"length": "length", "model_length": "length"}

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[str, _Call] = {}
        self._at_index: dict[int, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[JsonValue] = []
        self._refusal: list[str] = []

    def take_event(self, event: dict[str, Any]) -> None:
        """Read one chunk."""
        self.model = event.get("model") or self.model
        if usage := event.get("usage"):
            self.usage = Usage(
                input_tokens=usage.get("prompt_tokens"),
                output_tokens=usage.get("completion_tokens"),
                total_tokens=usage.get("total_tokens"),
                reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
                cached_input_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            )
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._take_delta(choice.get("delta") or {})
                self.reason = choice.get("finish_reason") or self.reason

    def take_whole(self, body: dict[str, Any]) -> None:
        """Read a whole completion as one chunk."""
        choice = body["choices"][0]
        calls = [{**call, "index": n} for n, call in enumerate(choice["message"].get("tool_calls") or ())]
        self.take_event(
            {**body, "choices": [{**choice, "delta": {**choice["message"], "tool_calls": calls}}]}
        )
        self.ended = True

    def finish(self) -> Finish | None:
        """Take an unknown reason as a normal end: compatible servers have many words for that."""
        return None if self.reason in _FAILURES else self.finishes.get(self.reason or "", "stop")

    def conclude(self) -> tuple[list[ToolCall], JsonValue]:
        """Give the calls, and the reasoning and per-call signatures."""
        if self._refusal:
            raise InferError(f"The model refused: {join(self._refusal)[:500]}")
        calls = [
            ToolCall(id=call.id, name=call.name, arguments=self.arguments(call.name, join(call.arguments)))
            for call in self._calls.values()
        ]
        fields: dict[str, JsonValue] = {name: join(pieces) for name, pieces in self._reasoning.items()}
        fields |= present(reasoning_details=self._details or None)
        extras = {call.id: call.extra for call in self._calls.values() if call.extra}
        return calls, present(message=fields or None, calls=extras or None)

    def _take_delta(self, delta: dict[str, Any]) -> None:
        # Some servers send the same reasoning under both names.
        if field := next(filter(delta.get, _REASONING_FIELDS), None):
            self.say(delta[field], reasoning=True)
            self._reasoning.setdefault(field, []).append(delta[field])
        self._details += delta.get("reasoning_details") or ()
        self.say(delta.get("content"))
        if delta.get("refusal"):
            self._refusal.append(delta["refusal"])
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)

    def _take_call(self, piece: dict[str, Any]) -> None:
        self.started = True
        id, index, function = piece.get("id"), piece.get("index") or 0, piece.get("function") or {}
        call = self._at_index.get(index)
        # Some servers give every call index 0, so a new id starts a new call.
        if id and (call is None or call.id != id):
            if id in self._calls and function.get("name"):
                raise ValueError("two calls with one id")
            call = self._calls.get(id)
        call = self._at_index[index] = call or _Call(id)
        self._calls[call.id] = call
        call.name = function.get("name") or call.name
        if (arguments := function.get("arguments")) is not None:
            call.arguments.append(arguments if isinstance(arguments, str) else json_text(arguments))
        call.extra |= present(extra_content=piece.get("extra_content"))
