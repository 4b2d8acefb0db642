"""Anthropic's Messages API."""

import re
from typing import Any, ClassVar

from ditto_trio.config import ProviderConfig
from ditto_trio.contracts import JsonValue, Message, ToolCall, Usage

from .._budget import DEFAULT_MAX_TOKENS
from .._checks import require
from .._contracts import GenerationConfig, SampleInput
from .._text import text_of
from ._reply import Finish, Reply, join
from ._request import (
    Request,
    add_turn,
    answered_id,
    calls_of,
    closed_schema,
    native_parts,
    note,
    present,
    replay_of,
)

_NATIVE_PARTS = {"text": "text", "image": "source", "document": "source", "search_result": "source"}
_GROWING_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def build(
    request: SampleInput, model: str, config: ProviderConfig, *, stream: bool, must_act: bool
) -> Request:
    """Give the HTTP request for a call."""
    generation = request.generation or GenerationConfig()
    require(generation.seed is None, "Anthropic takes no generation.seed; leave it out")
    system: list[JsonValue] = []
    turns: list[dict[str, Any]] = []
    for message in request.messages:
        if message.role == "system":
            system += _blocks(message.content)
        elif message.role == "assistant":
            add_turn(turns, "assistant", "content", _assistant_blocks(message))
        elif message.role == "tool":
            add_turn(turns, "user", "content", [_result(message)])
        else:
            add_turn(turns, "user", "content", _blocks(message.content))
    tools = [
        present(name=a.name, description=a.description, input_schema=a.input_schema)
        for a in request.actions or ()
    ]
    schema = request.output_schema and closed_schema(request.output_schema)
    body = present(
        model=model,
        max_tokens=generation.max_tokens or DEFAULT_MAX_TOKENS,
        system=system or None,
        messages=turns,
        stream=stream,
        tools=tools or None,
        tool_choice={"type": "any"} if must_act else None,
        output_config={"format": {"type": "json_schema", "schema": schema}} if schema else None,
        temperature=generation.temperature,
        top_p=generation.top_p,
        top_k=generation.top_k,
        stop_sequences=generation.stop or None,
    )
    return Request(
        "/messages", present(**{"anthropic-version": "2023-06-01", "x-api-key": config.api_key}), body
    )


def _blocks(content: JsonValue) -> list[JsonValue]:
    parts = native_parts(
        content,
        lambda part: _NATIVE_PARTS.get(str(part.get("type"))) in part,
        lambda text: {"type": "text", "text": text},
    )
    return _without_blanks(parts or [{"type": "text", "text": text_of(content)}])


def _without_blanks(blocks: list[JsonValue]) -> list[JsonValue]:
    # A text block that is empty or all spaces is refused.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _assistant_blocks(message: Message) -> list[JsonValue]:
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
    # The original blocks stand for the message only as long as nobody has edited it.
    if replay and said == message.content and used == uses:
        return _without_blanks(replay)
    thinking = [block for block in replay if block["type"] in ("thinking", "redacted_thinking")]
    return [*thinking, *_blocks(message.content), *uses]


def _result(message: Message) -> JsonValue:
    return present(
        type="tool_result",
        tool_use_id=_safe_id(answered_id(message)),
        content=_blocks(message.content) or None,
        is_error=bool(note(message, "isError")) or None,
    )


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

    def __init__(self) -> None:
        super().__init__()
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
        for block in blocks:
            if "partial_json" in block or block["type"] == "tool_use":
                block["input"] = self.arguments(
                    block["name"], block.pop("partial_json", "") or block.get("input", {})
                )
        calls = [
            ToolCall(id=b["id"], name=b["name"], arguments=b["input"])
            for b in blocks
            if b["type"] == "tool_use"
        ]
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
        read, written = counts.get("input_tokens"), counts.get("output_tokens")
        if read is not None:
            # Anthropic counts cached tokens beside the input, where the others count them in it.
            read += counts.get("cache_read_input_tokens", 0) + counts.get("cache_creation_input_tokens", 0)
        if counts:
            self.usage = Usage(
                input_tokens=read,
                output_tokens=written,
                total_tokens=None if read is None or written is None else read + written,
                reasoning_tokens=counts.get("output_tokens_details", {}).get("thinking_tokens"),
                cached_input_tokens=counts.get("cache_read_input_tokens"),
            )
