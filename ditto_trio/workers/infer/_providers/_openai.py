"""OpenAI's chat completions, as vLLM, Ollama, llama.cpp, DeepSeek and others also speak it."""

import functools
import hashlib
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from ditto_trio._support.dialects import Dialect
from ditto_trio._support.messages import json_text, parse_json, text_of
from ditto_trio.contracts import JsonValue, Message, ToolCall, Usage

from .._contracts import ActionDescriptor, InferError, SampleInput
from ._parts import File, Format, parts_of, split_result, text_parts
from ._reply import Finish, Reply, join
from ._request import (
    Call,
    Request,
    answered_id,
    array,
    calls_of,
    encode_actions,
    encode_messages,
    items,
    present,
    replay_of,
    reply_text,
    with_one_system_message,
)
from ._schemas import openai_format, tool_parameters

_NATIVE_PARTS = ("text", "image_url", "input_audio", "file", "video_url")
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_GOOD_ENDINGS = (
    "stop",
    "tool_calls",
    "function_call",
    "eos",
    "eos_token",
    "end_turn",
    "stop_sequence",
    "tool_use",
)
_BRIDGE = items([{"role": "assistant", "content": "(no reply)"}])
_LONGEST_ID = 64


class _Encoded(NamedTuple):
    role: str
    message: bytes
    media: bytes = b""  # of a tool's result, which can hold only text


_MESSAGE, _MEDIA = attrgetter("message"), attrgetter("media")


def build(call: Call) -> Request:
    """Give the HTTP request for a call."""
    generation, dialect, messages = call.generation, call.dialect, with_one_system_message(call.messages)
    body = present(
        model=call.model,
        messages=array(_in_order(encode_messages(messages, _encoder(dialect)), dialect)),
        stream=call.stream,
        stream_options={"include_usage": True} if call.stream and dialect.stream_options else None,
        tools=encode_actions(call.actions, _tool),
        tool_choice="required" if call.must_act else None,
        response_format=None if call.schema is None else _response_format(call),
        temperature=generation.temperature,
        top_p=generation.top_p,
        top_k=generation.top_k,
        stop=generation.stop or None,
        n=1 if "n" in call.options else None,  # further choices would be paid for and never read
        **{dialect.seed_field: generation.seed, dialect.max_tokens_field: generation.max_tokens},
    )
    return Request("/chat/completions", body)


def _in_order(encoded: list[_Encoded], dialect: Dialect) -> list[bytes]:
    """Give the messages. The media of a turn's results follow the last of them, as a user's message."""
    if dialect.user_after_tool and not any(map(_MEDIA, encoded)):
        return list(map(_MESSAGE, encoded))
    messages, media = [], []
    for each, following in zip(encoded, [*encoded[1:], None], strict=True):
        messages.append(each.message)
        if each.media:
            media.append(each.media)
        next_role = following and following.role
        if each.role != "tool" or next_role == "tool":
            continue
        if (media or next_role == "user") and not dialect.user_after_tool:
            messages.append(_BRIDGE)
        if media:
            messages.append(b'{"role":"user","content":%b}' % array(media))
            media = []
    return messages


def _tool(action: ActionDescriptor, schema: JsonValue) -> JsonValue:
    function = present(name=action.name, description=action.description, parameters=tool_parameters(schema))
    return {"type": "function", "function": function}


def _response_format(call: Call) -> JsonValue:
    if not call.model.startswith(call.dialect.json_schema_models):
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": openai_format(call.schema)}


def _file(file: File, dialect: Dialect) -> JsonValue:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": file.address}}
    if file.media_type.startswith("video/"):
        return {"type": "video_url", "video_url": {"url": file.address}}
    if file.media_type.startswith("audio/"):
        audio = file.media_type.removeprefix("audio/").replace("mpeg", "mp3")
        return {"type": "input_audio", "input_audio": {"data": file.data, "format": audio}}
    if dialect.pdf_part == "document_url":
        return {"type": "document_url", "document_url": file.address}
    return {"type": "file", "file": {"filename": file.name or "document.pdf", "file_data": file.address}}


_FORMAT = Format(
    lambda part: part.get("type") in _NATIVE_PARTS and isinstance(part.get(part["type"]), dict | str),
    lambda text: {"type": "text", "text": text},
    _file,
)


@functools.lru_cache(maxsize=64)
def _encoder(dialect: Dialect) -> Callable[[Message], _Encoded]:
    def encode(message: Message) -> _Encoded:
        if message.role == "assistant":
            return _Encoded("assistant", items([_assistant(message, dialect)]))
        parts = parts_of(message, _FORMAT, dialect)
        if message.role == "tool":
            id, (text, media) = _sent_id(answered_id(message), dialect), split_result(message, parts)
            label = [_FORMAT.text(f"Media from the result of call {id}:")] if media else []
            result = {"role": "tool", "tool_call_id": id, "content": text}
            return _Encoded("tool", items([result]), items(label + media))
        name = message.name if dialect.message_names else None
        sent = present(role=message.role, name=name, content=parts or text_of(message.content))
        return _Encoded(message.role, items([sent]))

    return encode


def _assistant(message: Message, dialect: Dialect) -> JsonValue:
    name = message.name if dialect.message_names else None
    sent = present(role="assistant", name=name, content=text_parts(message) or reply_text(message))
    replay, calls = replay_of(message, OpenAiReply.kind) or {}, calls_of(message)
    if calls and dialect.calls_need_reasoning:
        sent["reasoning_content"] = ""
    sent |= {
        key: value for key, value in replay.get("message", {}).items() if key in dialect.reasoning_fields
    }
    if calls:
        sent["content"] = sent["content"] or None
        sent["tool_calls"] = [
            {
                "id": _sent_id(call["id"], dialect),
                "type": "function",
                "function": {"name": call["name"], "arguments": json_text(call.get("arguments", {}))},
                **(replay.get("calls", {}).get(call["id"], {}) if dialect.reasoning_fields else {}),
            }
            for call in calls
        ]
    return sent


def _sent_id(id: str, dialect: Dialect) -> str:
    if not dialect.call_id_pattern or re.fullmatch(dialect.call_id_pattern, id):
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:9]


class _Call:
    def __init__(self, id: str) -> None:
        self.id = id
        self.name = ""
        self.named_again = False  # since the last piece of its arguments
        self.arguments: list[str] = []
        self.extra: dict[str, JsonValue] = {}

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Say whether a piece at this call's index belongs to the next call.

        Some servers give every call index 0, and the same id or none. Others repeat the id and the name in
        each piece of one call. Then only arguments that begin after complete ones tell two calls apart.
        """
        if name and self.name and (name != self.name or (id and self.id and id != self.id)):
            return True
        if not ((name or self.named_again) and self.arguments and arguments.lstrip().startswith("{")):
            return False
        try:
            return isinstance(parse_json("".join(self.arguments)), dict)
        except ValueError:
            return False


class OpenAiReply(Reply):
    """Reads chat completion chunks."""

    kind = "openai-compatible"
    finishes: ClassVar[dict[str, Finish]] = {
        **dict.fromkeys(_GOOD_ENDINGS, "stop"),
        **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    }

    def __init__(self, request: SampleInput) -> None:
        super().__init__(request)
        self._calls: list[_Call] = []
        self._at_index: dict[int, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[JsonValue] = []
        self._refusal: list[str] = []

    def take_event(self, event: dict[str, Any]) -> None:
        """Read one chunk."""
        self.model = event.get("model") or self.model
        if usage := event.get("usage") or ("x_groq" in event and event["x_groq"].get("usage")):
            self._count(usage)
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._take_delta(choice.get("delta") or {})
                if reason := choice.get("finish_reason"):
                    self.reason = reason.lower()

    def take_whole(self, body: dict[str, Any]) -> None:
        """Read a whole completion as one chunk."""
        choice = body["choices"][0]
        calls = [{**call, "index": n} for n, call in enumerate(choice["message"].get("tool_calls") or ())]
        delta = {**choice["message"], "tool_calls": calls}
        self._details = delta.pop("reasoning_details", None) or []
        self.take_event({**body, "choices": [{**choice, "delta": delta}]})
        self.ended = True

    def conclude(self) -> tuple[list[ToolCall], JsonValue]:
        """Give the calls, and the reasoning and per-call signatures."""
        if self._refusal:
            raise InferError(f"The model refused: {join(self._refusal)[:500]}")
        calls = [self.call(call.id, call.name, join(call.arguments)) for call in self._calls]
        fields: dict[str, JsonValue] = {name: join(pieces) for name, pieces in self._reasoning.items()}
        fields |= present(reasoning_details=self._details or None)
        extras = {call.id: read.extra for call, read in zip(calls, self._calls, strict=True) if read.extra}
        return calls, present(message=fields or None, calls=extras or None)

    def _count(self, usage: dict[str, Any]) -> None:
        prompt, cost = usage.get("prompt_tokens_details") or {}, usage.get("cost")
        self.usage = Usage(
            input_tokens=usage.get("prompt_tokens"),
            output_tokens=usage.get("completion_tokens"),
            total_tokens=usage.get("total_tokens"),
            reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
            cached_input_tokens=prompt.get("cached_tokens", usage.get("prompt_cache_hit_tokens")),
            cache_write_tokens=prompt.get("cache_write_tokens") or None,
            # OpenRouter's, which is only its own fee when the user brings a key.
            cost=float(cost) if isinstance(cost, int | float) and not usage.get("is_byok") else None,
        )

    def _take_delta(self, delta: dict[str, Any]) -> None:
        content = delta.get("content")
        if len(delta) == 1 and type(content) is str:  # nearly every chunk
            return self.say(content)
        # Some servers send the same reasoning under both names.
        if field := next(filter(delta.get, _REASONING_FIELDS), None):
            self.say(delta[field], reasoning=True)
            self._reasoning.setdefault(field, []).append(delta[field])
        for detail in delta.get("reasoning_details") or ():
            self._take_detail(detail)
        self._take_content(content)
        if delta.get("refusal"):
            self._refusal.append(delta["refusal"])
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)

    def _take_content(self, content: JsonValue, *, reasoning: bool = False) -> None:
        if not isinstance(content, list):
            return self.say(content, reasoning=reasoning)
        for part in content:
            if part["type"] == "thinking":
                self._take_content(part["thinking"], reasoning=True)
            elif part["type"] in ("text", "output_text"):
                self.say(part["text"], reasoning=reasoning)

    def _take_detail(self, piece: dict[str, Any]) -> None:
        """Join OpenRouter's pieces of reasoning: a signature fits only the whole text that it is for."""
        for detail in reversed(self._details):
            same = all(detail.get(key) == piece.get(key) for key in ("type", "index"))
            another = detail.get("id") and piece.get("id") and detail["id"] != piece["id"]
            if same and not another and not ("data" in piece and piece.get("index") is None):
                for key, value in piece.items():
                    grows = key in ("text", "summary", "data") and value and detail.get(key)
                    detail[key] = detail[key] + value if grows else value or detail.get(key, value)
                return
        self._details.append(piece)

    def _take_call(self, piece: dict[str, Any]) -> None:
        self.started = True
        id, index, function = piece.get("id") or "", piece.get("index") or 0, piece.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json_text(arguments)
        call = self._at_index.get(index)
        if id and not name and (call is None or call.id != id):
            call = next((other for other in reversed(self._calls) if other.id == id), call)
        if call is None or call.is_followed_by(id, name, arguments):
            name = name or (call.name if call else "")
            self._calls.append(call := _Call(id))
        elif id != call.id and len(call.id) < _LONGEST_ID:
            call.id += id  # an id may come in pieces too
        self._at_index[index] = call
        call.named_again = not arguments and (call.named_again or bool(name))
        call.name = name or call.name
        if arguments:
            call.arguments.append(arguments)
        call.extra |= present(extra_content=piece.get("extra_content"))
