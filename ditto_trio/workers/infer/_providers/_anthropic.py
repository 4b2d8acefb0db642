"""Anthropic's Messages API."""

import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from ditto_trio._support.dialects import Dialect
from ditto_trio._support.messages import text_of
from ditto_trio._support.usage import DEFAULT_MAX_TOKENS
from ditto_trio.contracts import JsonObject, JsonValue, Message, ToolCall, Usage

from .._checks import require
from .._contracts import ActionDescriptor, SampleInput
from ._parts import File, Format, parts_of, text_parts
from ._reply import Finish, Reply, join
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
from ._schemas import closed_schema, is_recursive, with_plain_root

# A key of metadata.replay: this reply was written without the thinking blocks of the messages before it.
FORGOT_THINKING = "anthropicForgotThinking"

_SMALLEST_THINKING_BUDGET = 1024
_THINKING = ("thinking", "redacted_thinking")
_CACHED = {"type": "ephemeral"}
_NATIVE_PARTS = {"text": "text", "image": "source", "document": "source", "search_result": "source"}
_GROWING_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
_COUNTED_BESIDE = ("compaction", "advisor_message")
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _Encoded(NamedTuple):
    role: str
    blocks: bytes
    without_thinking: bytes | None = None
    forgot_thinking: bool = False


def build(call: Call) -> Request:
    """Give the HTTP request for a call."""
    generation = call.generation
    require(generation.seed is None, "Anthropic takes no generation.seed; leave it out")
    encoded = encode_messages(call.messages, _encoder(call.dialect))
    # A thinking block is signed together with all that was sent before it, so what was left out stays out.
    forgotten = max((n for n, each in enumerate(encoded) if each.forgot_thinking), default=0)
    if call.forget_thinking:
        forgotten = len(encoded)
    turns = [
        (each.role, each.without_thinking or each.blocks if n < forgotten else each.blocks)
        for n, each in enumerate(encoded)
        if each.role != "system"
    ]
    system = [each.blocks for each in encoded if each.role == "system" and each.blocks]
    if call.cache_prompt and system and b'"cache_control":' not in system[-1]:
        # Other conversations share the tools and the instructions, so those get a cache entry of their own.
        system[-1] = system[-1][:-1] + b',"cache_control":{"type":"ephemeral"}}'
    schema = call.schema and not is_recursive(call.schema) and closed_schema(call.schema)
    max_tokens = generation.max_tokens or usual_max_tokens(call.options)
    body = present(
        model=call.model,
        max_tokens=max_tokens,
        system=array(system) if system else None,
        messages=alternating(turns, "content"),
        stream=call.stream,
        tools=encode_actions(call.actions, _tool),
        tool_choice={"type": "any"} if call.must_act else None,
        output_config={"format": {"type": "json_schema", "schema": schema}} if schema else None,
        cache_control=_CACHED if call.cache_prompt else None,
        temperature=generation.temperature,
        top_p=generation.top_p,
        top_k=generation.top_k,
        stop_sequences=generation.stop or None,
    )
    # The API wants the thinking budget below max_tokens, which may be a token budget's cap and cannot rise.
    if _thinking_budget(call.options) >= max_tokens:
        shrunk = {"budget_tokens": max(max_tokens // 2, _SMALLEST_THINKING_BUDGET)}
        body["thinking"] = shrunk if max_tokens > _SMALLEST_THINKING_BUDGET else None
    return Request("/messages", body)


def usual_max_tokens(options: JsonObject) -> int:
    """Give the limit for a call that names none."""
    return int(options.get("max_tokens") or DEFAULT_MAX_TOKENS + _thinking_budget(options))


def is_stale_thinking(refusal: str) -> bool:
    """Say whether a 400 is about a thinking block that was signed for other instructions, tools or turns."""
    return "thinking" in refusal and ("signature" in refusal or "different conversation" in refusal)


def _thinking_budget(options: JsonObject) -> int:
    return int((options.get("thinking") or {}).get("budget_tokens") or 0)


def _tool(action: ActionDescriptor, schema: JsonValue) -> JsonValue:
    schema = {"type": "object"} | with_plain_root(schema)
    return present(name=action.name, description=action.description, input_schema=schema)


def _file(file: File, _: Dialect) -> JsonValue:
    inline = {"type": "base64", "media_type": file.media_type, "data": file.data}
    source = inline if file.data else {"type": "url", "url": file.url}
    if file.is_image:
        return {"type": "image", "source": source}
    return present(type="document", source=source, title=file.name)


_FORMAT = Format(
    lambda part: _NATIVE_PARTS.get(str(part.get("type"))) in part,
    lambda text: {"type": "text", "text": text},
    _file,
)


@functools.lru_cache(maxsize=64)
def _encoder(dialect: Dialect) -> Callable[[Message], _Encoded]:
    def encode(message: Message) -> _Encoded:
        if message.role == "assistant":
            return _assistant(message)
        parts = parts_of(message, _FORMAT, dialect)
        blocks = _without_blanks(parts or [_FORMAT.text(text_of(message.content))])
        if message.role != "tool":
            return _Encoded(message.role, items(blocks))
        result = present(
            type="tool_result",
            tool_use_id=_safe_id(answered_id(message)),
            content=blocks or None,
            is_error=bool(note(message, "isError")) or None,
        )
        return _Encoded("user", items([result]))

    return encode


def _without_blanks(blocks: list[JsonValue]) -> list[JsonValue]:
    # A text block that is empty or all spaces is refused.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _assistant(message: Message) -> _Encoded:
    uses = [
        {
            "type": "tool_use",
            "id": _safe_id(call["id"]),
            "name": call["name"],
            "input": call.get("arguments", {}),
        }
        for call in calls_of(message)
    ]
    replay = replay_of(message, AnthropicReply.kind) or []
    said = "".join(block["text"] for block in replay if block["type"] == "text")
    used = [
        {key: block[key] for key in ("type", "id", "name", "input")}
        for block in replay
        if block["type"] == "tool_use"
    ]
    blocks = _without_blanks(replay)
    rest = [block for block in blocks if block["type"] not in _THINKING]
    # The original blocks stand for the message only as long as nobody has edited it.
    if not (rest and said == message.content and used == uses):
        rest = [*_without_blanks(text_parts(message) or [_FORMAT.text(reply_text(message))]), *uses]
        blocks = [*(block for block in replay if block["type"] in _THINKING), *rest]
    forgot = bool(replay_of(message, FORGOT_THINKING))
    return _Encoded("assistant", items(blocks), items(rest) if rest != blocks else None, forgot)


def _safe_id(id: str) -> str:
    # Another vendor may have made the id.
    return re.sub(r"[^a-zA-Z0-9_-]", lambda match: f"_{ord(match[0]):x}", id)


class AnthropicReply(Reply):
    """Reads message events into content blocks."""

    kind = "anthropic"
    finishes: ClassVar[dict[str, Finish]] = {
        "end_turn": "stop",
        "stop_sequence": "stop",
        "tool_use": "stop",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "pause_turn": "length",
    }

    def __init__(self, request: SampleInput) -> None:
        super().__init__(request)
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._counts: dict[str, Any] = {}

    def take_event(self, event: dict[str, Any]) -> None:
        """Read one event. Kinds that are added to the API later are passed over, as it asks."""
        match event["type"]:
            case "message_start":
                self.model = event["message"].get("model")
                self._counts = present(**event["message"].get("usage") or {})
                # Its output count is only of the first few tokens.
                self._counts.pop("output_tokens", None)
                self._count({})
            case "content_block_start":
                self._open(event["index"], event["content_block"])
            case "content_block_delta":
                self._grow(event["index"], event["delta"])
            case "message_delta":
                self.reason = event["delta"].get("stop_reason") or self.reason
                self._count(event.get("usage") or {})
            case "message_stop":
                self.ended = True

    def take_whole(self, body: dict[str, Any]) -> None:
        """Read a whole message."""
        for index, block in enumerate(body["content"]):
            self._open(index, block)
        self._count(body.get("usage") or {})
        self.model, self.reason, self.ended = body.get("model"), body.get("stop_reason"), True

    def conclude(self) -> tuple[list[ToolCall], JsonValue]:
        """Give the calls, and the blocks if they hold more than text and calls."""
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + join(pieces)
        blocks = list(self._blocks.values())
        calls = []
        for block in blocks:
            written = block.pop("partial_json", "")
            if block["type"] == "tool_use":
                calls.append(call := self.call(block["id"], block["name"], written or block.get("input", {})))
                block.update(id=call.id, input=call.arguments)
            elif written:  # for a tool that the vendor runs itself
                block["input"] = self.call(None, block["name"], written).arguments
        return calls, blocks if any(block["type"] not in ("text", "tool_use") for block in blocks) else None

    def _open(self, index: int, block: dict[str, Any]) -> None:
        if index in self._blocks:
            raise ValueError("two blocks with one index")
        self.started = True
        self._blocks[index] = block
        self.say(block.get("thinking"), reasoning=True)
        self.say(block["text"] if block["type"] == "text" else None)

    def _grow(self, index: int, delta: dict[str, Any]) -> None:
        block = self._blocks[index]
        if delta["type"] == "citations_delta":
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif field := _GROWING_FIELDS.get(delta["type"]):
            self._pieces.setdefault((index, field), []).append(delta[field])
            if field in ("text", "thinking"):
                self.say(delta[field], reasoning=field == "thinking")

    def _count(self, usage: dict[str, Any]) -> None:
        counts = self._counts = self._counts | present(**usage)
        if not counts:
            return
        # The top level leaves out the iterations in which a history was compacted or an advisor was asked.
        beside = [each for each in counts.get("iterations", ()) if each.get("type") in _COUNTED_BESIDE]

        def total(*keys: str) -> int | None:
            reported = [each[key] for each in (counts, *beside) for key in keys if each.get(key) is not None]
            return sum(reported) if reported else None

        # Anthropic counts cached tokens beside the input, where the others count them in it.
        read = total(*_INPUT_COUNTS) if "input_tokens" in counts else None
        written = total("output_tokens")
        self.usage = Usage(
            input_tokens=read,
            output_tokens=written,
            total_tokens=None if read is None or written is None else read + written,
            reasoning_tokens=counts.get("output_tokens_details", {}).get("thinking_tokens"),
            cached_input_tokens=total("cache_read_input_tokens"),
            cache_write_tokens=total("cache_creation_input_tokens") or None,
        )
